"""Give `default_rng()`, `RandomState()` and the like repeatable seeds in place of the system's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy.random import bit_generator

from rewriter.patching.patcher import require

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    # Every unseeded generator, old style or new, gets its entropy from this one private name.
    require(bit_generator, "randbits")
    process.patcher.set(bit_generator, "randbits", lambda bits: process.entropy.draw() % 2**bits)

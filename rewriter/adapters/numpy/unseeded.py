"""Give `default_rng()`, `RandomState()` and the like repeatable seeds in place of the system's."""

from __future__ import annotations

from numpy.random import bit_generator

from rewriter.plugin import Host, require


def install(host: Host) -> None:
    # Every unseeded generator, old style or new, gets its entropy from this one private name.
    require(bit_generator, "randbits")
    host.patch(bit_generator, "randbits", lambda bits: host.entropy() % 2**bits)

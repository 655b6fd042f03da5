"""NumPy: its arrays, and its generators."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rewriter.adapters.numpy import arrays
from rewriter.determinism.pools import streams_of

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    arrays.install(process)
    process.install_features(__name__, uninitialised="zeroing what `np.empty` makes")
    process.install_features(__name__, allocator="zeroing what `np.ndarray(shape)` makes")
    streams_of(process).lazy_modules.append("numpy.random")
    process.on_import("numpy.random", lambda _: _install_random(process))  # NumPy 2 loads it on first use.


def _install_random(process: Process) -> None:
    process.install_features(
        __name__,
        generators="seeding and saving its generators",
        unseeded="seeding the generators that are made with no seed",
        pools="giving each task in a pool a generator of its own",
    )

"""NumPy: its arrays, and its RNGs."""

from __future__ import annotations

from rewriter.adapters.numpy import arrays
from rewriter.plugin import Host


def install(host: Host) -> None:
    arrays.install(host)
    host.install_features(__name__, uninitialised="zeroing what `np.empty` makes")
    host.install_features(__name__, allocator="zeroing what `np.ndarray(shape)` makes")
    host.import_before_threads("numpy.random")
    host.on_import("numpy.random", lambda _: _install_random(host))  # NumPy 2 loads it on first use.


def _install_random(host: Host) -> None:
    host.install_features(
        __name__,
        generators="seeding and saving its generators",
        pools="giving each task in a pool a generator of its own",
    )

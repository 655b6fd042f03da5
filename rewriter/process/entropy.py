"""Repeatable seeds for the RNGs that the script makes without one, which would ask the system for theirs."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import xxhash

from rewriter.script import stack

# These only pass a request on.
_RELAYS = ("random", "numpy.random", "multiprocessing", "os")
# These make names and ids, which must go on differing between runs.
_TRULY_RANDOM = frozenset(
    {"clearml", "comet_ml", "filelock", "mlflow", "opentelemetry", "secrets", "sentry_sdk", "tempfile", "uuid", "wandb"}
)


def derive(*labels: object) -> int:
    """Return 128 bits that depend on the labels alone."""
    return xxhash.xxh3_128_intdigest(repr(labels).encode())


class Entropy:
    """Stands in for the system's entropy: each draw follows from the run's seed, the calling function and a count.

    Each function has a count of its own. So a library that makes an RNG only on first use, or only when its cache is
    cold, does not shift what the others get in a resumed run.
    """

    def __init__(self, seed: int) -> None:
        self._labels: tuple[object, ...] = (seed,)
        self._counts: dict[str, int] = {}
        self._thread = threading.local()
        self.in_each_child: list[Callable[[int], None]] = []
        """Seeders of the RNGs that their library would seed from the system again in a forked child."""

    def draw(self) -> int:
        frame = stack.caller(past=_RELAYS)
        module = stack.module_of(frame).replace("__mp_main__", "__main__") if frame else ""
        function = frame.f_code.co_name if frame else ""
        if module.partition(".")[0] in _TRULY_RANDOM:
            return int.from_bytes(os.urandom(16), "little")
        labels, counts = getattr(self._thread, "stream", None) or (self._labels, self._counts)
        site = f"{module}:{function}"
        counts[site] = counts.get(site, 0) + 1
        return derive(labels, site, counts[site])

    @contextlib.contextmanager
    def stream(self, *labels: object) -> Iterator[None]:
        """Have this thread draw from a stream of its own during the block, as a pool's task does."""
        before = getattr(self._thread, "stream", None)
        self._thread.stream = ((*self._labels[:1], *labels), {})
        try:
            yield
        finally:
            self._thread.stream = before

    def rebase(self, *labels: object) -> None:
        """Start a child process's own stream."""
        self._labels, self._counts = (*self._labels[:1], *labels), {}
        self._thread.stream = None
        for seed in self.in_each_child:
            seed(derive(self._labels))

    def read(self) -> tuple[tuple[object, ...], dict[str, int]]:
        return self._labels, dict(self._counts)

    def write(self, state: tuple[tuple[object, ...], dict[str, int]]) -> None:
        self._labels, self._counts = state[0], dict(state[1])

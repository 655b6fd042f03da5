"""The RNGs of the threads that run `prange` loops and parallel ufuncs.

OpenMP and Numba's own work queue give each thread the same share of a loop in every run. So it is enough to seed each
thread by its number, and to save its RNGs. Nothing here starts or compiles anything until such a thread has drawn.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import numba
import numpy as np
from numba.np.ufunc import parallel

from rewriter.adapters.numba.states import Pair, States, key_for

Saved = tuple[int, dict[int, Pair]]
"""The seed, and the RNGs of each thread that has drawn, by its number."""


class ParallelThreads:
    def __init__(self, states: States, seed: int) -> None:
        self._states, self._seed = states, seed
        self._started: Counter[int] = Counter()
        """How many RNGs each thread has begun to use."""

    def first_key(self) -> bytes:
        # The public function takes a lock, which the thread that waits for this one may hold.
        number = getattr(parallel, "_get_thread_id", lambda: -1)()
        self._started[number] += 1
        return key_for(self._seed, "parallel", number, self._started[number])

    def read(self) -> tuple[Saved, str | None]:
        """Also say where numbers were drawn that the saved state does not cover."""
        if not self._started:
            return (self._seed, {}), None
        if -1 in self._started:
            return (self._seed, {}), "a thread that C code has started"
        if numba.threading_layer() == "tbb" or numba.get_parallel_chunksize():
            return (self._seed, {}), "parallel threads that share out their work by the clock (TBB, or a chunk size)"
        found = {number: self._states.read(thread) for number, thread in self._locate().items()}
        pairs = {number: pair for number, pair in found.items() if any(pair)}
        is_whole = _counts(pairs) == self._started
        return (self._seed, pairs), None if is_whole else "parallel threads that have since stopped or been replaced"

    def write(self, saved: Saved) -> bool:
        """Tell whether every saved thread is there."""
        self._seed, pairs = saved
        threads = self._locate() if pairs or self._started else {}
        for number, thread in threads.items():
            self._states.write(thread, pairs.get(number, [b"", b""]))
        self._started = _counts({number: pair for number, pair in pairs.items() if number in threads})
        return pairs.keys() <= threads.keys()

    def _locate(self) -> dict[int, int]:
        """Ask each thread for its address. They are never kept, since OpenMP may end a thread at any later region."""
        addresses, own, ask = np.zeros(numba.get_num_threads(), np.intp), self._states.locate(), _compiled()
        with self._states.locating(None):
            ask(addresses)
        return {number: address for number, address in enumerate(addresses.tolist()) if address not in (0, own)}


def _counts(pairs: dict[int, Pair]) -> Counter[int]:
    return Counter({number: sum(map(bool, pair)) for number, pair in pairs.items()})


@functools.cache
def _compiled() -> Any:
    unused = numba.types.ExternalFunction("numba_get_internal_random_state", numba.intp())

    def ask(addresses: Any) -> None:
        for _ in numba.prange(len(addresses)):
            addresses[numba.get_thread_id()] = unused()

    return numba.njit("void(intp[::1])", parallel=True)(ask)

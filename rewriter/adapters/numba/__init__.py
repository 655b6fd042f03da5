"""Numba: compiled code draws `random` and `np.random` from RNGs of its own, a pair for each thread.

Numba seeds one at its first use, in a new thread or a forked child, from `os.urandom`. We answer that call, which also
tells us of each thread that really draws.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rewriter.adapters.numba.parallel import ParallelThreads
from rewriter.adapters.numba.states import SEED_BYTES, States, key_for
from rewriter.runtime.pools import PerThread, streams_of

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def install(process: Process) -> None:
    rngs = Rngs(process)
    rngs.seed(process.seed)
    process.patcher.set(os, "urandom", _Urandom(os.urandom, rngs.first_key))
    process.kinds.register_plain(_Urandom)
    process.add_ambient("numba", rngs.read, rngs.write, rngs.seed)
    process.entropy.in_each_child.append(rngs.start_child)
    streams_of(process).add(PerThread("numba", rngs.seed))


class Rngs:
    """Those of the calling thread, and for the main thread those of its parallel regions too."""

    def __init__(self, process: Process) -> None:
        self._process, self._states = process, States()
        self._parallel = ParallelThreads(self._states, process.seed)
        self._other_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def seed(self, seed: int) -> None:
        self._states.seed(seed)
        if _is_main():
            self._parallel.write((seed, {}))

    def start_child(self, seed: int) -> None:
        self._parallel = ParallelThreads(self._states, seed)  # A fork leaves the parent's threads behind.
        self._other_threads.clear()
        self._states.seed(seed)

    def first_key(self, has_caller: bool) -> bytes:
        """Return the seed for an RNG that the calling thread is about to use. An error here would end the process."""
        if self._states.is_locating():
            return bytes(SEED_BYTES)
        if not has_caller:
            return self._parallel.first_key()
        if not _is_main():
            self._other_threads.add(threading.current_thread())
        return key_for(self._process.entropy.draw())

    def read(self) -> dict[str, Any]:
        own = self._states.read(self._states.locate())
        if not _is_main():
            return {"own": own}
        parallel, problem = self._parallel.read()
        if living := [thread.name for thread in tuple(self._other_threads) if thread.is_alive()]:
            problem = f"the thread {min(living)}"
        if problem:
            self._process.warn(
                "library-random",
                f"code compiled by Numba draws random numbers in {problem}, which we cannot save; "
                "a resume may not be exact",
            )
        return {"own": own, "parallel": parallel}

    def write(self, saved: dict[str, Any]) -> None:
        self._states.write(self._states.locate(), saved["own"])
        if "parallel" in saved and _is_main() and not self._parallel.write(saved["parallel"]):
            self._process.warn(
                "library-random", "Numba has other threads than the checkpoint had, so this resume is not exact"
            )


def _is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class _Urandom:
    """Stands in for `os.urandom`. Like a built-in function, it does not become a method inside a class."""

    def __init__(self, original: Callable[[int], bytes], first_key: Callable[[bool], bytes]) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self._original, self._first_key = "os", original, first_key

    def __call__(self, size: int, /) -> bytes:
        if size != SEED_BYTES:
            return self._original(size)
        return self._first_key(sys._getframe().f_back is not None)

    def __reduce__(self) -> str:
        return "urandom"

"""Numba: compiled code draws `random` and `np.random` from RNGs of its own, a pair for each thread.

Numba seeds one at its first use, in a new thread or a forked child, from `os.urandom`. We answer that call, which also
tells us of each thread that really draws.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rewriter.adapters.numba.parallel import ParallelThreads
from rewriter.adapters.numba.states import SEED_BYTES, States, key_for
from rewriter.determinism.pools import PerThread, streams_of
from rewriter.patching.lookalike import Lookalike

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    rngs = Rngs(process)
    rngs.seed(process.seed)
    urandom = Lookalike(os, "urandom", rngs.urandom)
    urandom.__module__ = "os"  # Where pickle finds it. The original says `posix`.
    process.patcher.set(os, "urandom", urandom)
    process.handlers.register_plain(Lookalike)
    process.add_global_state("numba", rngs.read, rngs.write, rngs.seed)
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

    def urandom(self, original: Callable[[int], bytes], size: int, /) -> bytes:
        """Give the seed for an RNG that the calling thread is about to use. Numba ends the process at any error."""
        if size != SEED_BYTES:
            return original(size)
        if self._states.is_locating():
            return bytes(SEED_BYTES)
        if not _runs_python():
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


def _runs_python() -> bool:
    """A thread that Numba has started runs no Python code but ours."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(not str(frame.f_globals.get("__name__")).startswith("rewriter.") for frame in frames)

"""Numba: compiled code draws `random` and `np.random` from RNGs of its own, a pair for each thread.

Numba seeds one at its first use, in a new thread or a forked child, from `os.urandom`. We answer that call, which also
tells us of each thread that really draws.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from rewriter.adapters.numba.parallel import ParallelThreads
from rewriter.adapters.numba.states import SEED_BYTES, States, key_for
from rewriter.plugin import Host, PerThreadRng, frames


def install(host: Host) -> None:
    rngs = Rngs(host)
    rngs.seed(host.seed)
    host.stand_in(os, "urandom", rngs.urandom)
    host.add_global_state("numba", rngs.read, rngs.write, rngs.seed)
    host.observe(forked=rngs.start_child)
    host.add_task_rng(PerThreadRng("numba", rngs.seed))


class Rngs:
    """Those of the calling thread, and for the main thread those of its parallel regions too."""

    def __init__(self, host: Host) -> None:
        self._host, self._states = host, States()
        self._parallel = ParallelThreads(self._states, host.seed)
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
        return key_for(self._host.entropy())

    def read(self) -> dict[str, Any]:
        own = self._states.read(self._states.locate())
        if not _is_main():
            return {"own": own}
        parallel, problem = self._parallel.read()
        if living := [thread.name for thread in tuple(self._other_threads) if thread.is_alive()]:
            problem = f"the thread {min(living)}"
        if problem:
            self._host.warn(
                "library-random",
                f"code compiled by Numba draws random numbers in {problem}, which we cannot save; "
                "a resume may not be exact",
            )
        return {"own": own, "parallel": parallel}

    def write(self, saved: dict[str, Any]) -> None:
        self._states.write(self._states.locate(), saved["own"])
        if "parallel" in saved and _is_main() and not self._parallel.write(saved["parallel"]):
            self._host.warn(
                "library-random", "Numba has other threads than the checkpoint had, so this resume is not exact"
            )


def _is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _runs_python() -> bool:
    """A thread that Numba has started runs no Python code but ours."""
    return any(not str(frame.f_globals.get("__name__")).startswith("rewriter.") for frame in frames())

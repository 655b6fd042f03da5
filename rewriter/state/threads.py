"""Copy and hash on several threads. One core cannot fill the memory bus, and training is paused anyway."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from rewriter import debug
from rewriter.state.handler import Memory

Piece = tuple[int, int, int]
"""A target's address, a source's, and a size."""

_BYTES_PER_THREAD = 8 << 20
_MOST_THREADS = 4
_SWITCH_SECONDS = 1e-6


class CopyThreads:
    """Begins at once to call `work` on each job. The caller may do something else before it joins in by `finish`."""

    def __init__(self, work: Callable[..., object], jobs: list[Any], size: int) -> None:
        self._work, self._jobs = work, jobs
        self._errors: list[Exception] = []
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = min(_MOST_THREADS, cores, len(jobs), size // _BYTES_PER_THREAD)
        self._threads = [threading.Thread(target=self._run, name="detrain-crew") for _ in range(count - 1)]
        self._interval = sys.getswitchinterval()
        if self._threads:
            # After each job a thread needs the interpreter's lock, and by default would wait 5 ms for it.
            sys.setswitchinterval(_SWITCH_SECONDS)
        for thread in self._threads:
            thread.start()

    def _run(self) -> None:
        while self._jobs:
            try:
                job = self._jobs.pop()
            except IndexError:
                debug.swallowed()
                return
            try:
                self._work(*job)
            except Exception as error:
                self._errors.append(error)

    def finish(self) -> None:
        try:
            self._run()
        finally:
            self._jobs.clear()
            if self._threads:
                while self._threads:
                    self._threads.pop().join()
                sys.setswitchinterval(self._interval)
        if self._errors:
            raise self._errors.pop()


def move(pieces: list[Piece]) -> None:
    CopyThreads(ctypes.memmove, pieces, sum(piece[2] for piece in pieces)).finish()


def digest_all(memories: list[tuple[Any, Memory]]) -> list[str]:
    digests = [""] * len(memories)

    def digest(index: int) -> None:
        obj, handler = memories[index]
        digests[index] = handler.digest(obj)

    sizes = {
        index: handler.size(obj) for index, (obj, handler) in enumerate(memories) if handler.address(obj) is not None
    }
    CopyThreads(digest, [(index,) for index in sorted(sizes, key=sizes.__getitem__)], sum(sizes.values())).finish()
    for index in range(len(memories)):
        if index not in sizes:  # A device's memory is fetched by the script's own thread.
            digest(index)
    return digests

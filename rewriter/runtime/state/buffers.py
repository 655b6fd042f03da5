"""Reused memory for snapshots, and the copy into it."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rewriter.runtime.state.kind import Memory

Allocator = Callable[[int], memoryview]
_MAPPED_FROM = 1 << 17
_PIECE = 8 << 20
_MOST_THREADS = 4


def _allocate(size: int) -> memoryview:
    if size < _MAPPED_FROM or not hasattr(mmap, "MAP_PRIVATE"):
        return memoryview(bytearray(size))
    mapped = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # A loader's workers have no use for these pages, and after each fork every write to them would fault.
    for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
        with contextlib.suppress(AttributeError, OSError):
            mapped.madvise(getattr(mmap, advice))
    return memoryview(mapped)


Lent = list[tuple[Allocator, memoryview]]


class Buffers:
    """Fresh pages cost several times the copy into them, so buffers go round: a state's sizes seldom change."""

    def __init__(self) -> None:
        self._free: defaultdict[tuple[Allocator, int], list[memoryview]] = defaultdict(list)

    def copy(self, sources: list[tuple[Memory, Any, int]]) -> Lent:
        """Return a copy of each object's bytes. Buffers that this did not need are let go."""
        free, self._free = self._free, defaultdict(list)
        wanted = [(kind.allocator(obj) or _allocate, size) for kind, obj, size in sources]
        found = [free[key].pop() if free[key] else None for key in wanted]
        del free
        lent = [(key[0], key[0](key[1]) if old is None else old) for key, old in zip(wanted, found, strict=True)]
        pieces: list[tuple[int, int, int]] = []
        fetching = set()
        for (kind, obj, size), (_, buffer) in zip(sources, lent, strict=True):
            address = kind.address(obj)
            if address is None:
                kind.fetch(obj, buffer)
                fetching.add(kind)
            else:
                target = address_of(buffer)
                pieces += ((target + at, address + at, min(_PIECE, size - at)) for at in range(0, size, _PIECE))
        move(pieces)
        for kind in fetching:
            kind.settle()
        return lent

    def give_back(self, lent: Lent) -> None:
        for allocator, buffer in lent:
            self._free[allocator, len(buffer)].append(buffer)
        lent.clear()


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def move(pieces: list[tuple[int, int, int]]) -> None:
    """Copy (target, source, size) pieces. One core cannot fill the memory bus, and training is paused anyway."""

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                ctypes.memmove(*pieces.pop())

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(_MOST_THREADS, cores, sum(piece[2] for piece in pieces) // _PIECE)
    threads = [threading.Thread(target=work, name="detrain-copy") for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    try:
        work()
    finally:
        pieces.clear()
        for thread in threads:
            thread.join()

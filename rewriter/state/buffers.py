"""Reused memory for snapshots, and the copy into it."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from rewriter import debug
from rewriter.state.handler import Memory
from rewriter.state.threads import CopyThreads, Piece, move

Allocator = Callable[[int], memoryview]
_MAPPED_FROM = 1 << 17
_PIECE = 8 << 20


def allocate(size: int) -> memoryview:
    if size < _MAPPED_FROM or not hasattr(mmap, "MAP_PRIVATE"):
        return memoryview(bytearray(size))
    mapped = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # A loader's workers have no use for these pages, and after each fork every write to them would fault.
    for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
        with debug.suppress(AttributeError, OSError):
            mapped.madvise(getattr(mmap, advice))
    return memoryview(mapped)


Lent = list[tuple[Allocator, memoryview]]
Free = defaultdict[tuple[Allocator, int], list[memoryview]]
Source = tuple[Memory, Any, int]


class Buffers:
    """Fresh pages cost several times the copy into them, so buffers go round: a state's sizes seldom change."""

    def __init__(self) -> None:
        self._free: Free = defaultdict(list)
        self._last: list[tuple[Memory, weakref.ref[Any]]] = []

    @contextlib.contextmanager
    def copying(self) -> Iterator[Copying]:
        """Begin a snapshot. What the last one copied is copied again at once, while the caller walks the state."""
        free, self._free = self._free, defaultdict(list)
        copying = Copying(free, [(handler, obj) for handler, ref in self._last if (obj := ref()) is not None])
        try:
            yield copying
        finally:
            copying.finish()
            self._last = copying.copied

    def give_back(self, lent: Lent) -> None:
        for allocator, buffer in lent:
            self._free[allocator, len(buffer)].append(buffer)
        lent.clear()


class Copying:
    def __init__(self, free: Free, likely: list[tuple[Memory, Any]]) -> None:
        self._free = free
        self._early: dict[int, tuple[Any, memoryview]] = {}
        self.copied: list[tuple[Memory, weakref.ref[Any]]] = []
        self._held: object = None
        pieces: list[Piece] = []
        for handler, obj in likely:
            if (address := handler.address(obj)) and (spare := free[allocate, handler.size(obj)]):
                self._early[id(obj)] = (obj, buffer := spare.pop())
                pieces += _pieces(buffer, address)
        self._crew = CopyThreads(ctypes.memmove, pieces, sum(piece[2] for piece in pieces))
        self._late: list[Piece] = []
        self._fetching: set[Memory] = set()

    def copy(self, sources: list[Source]) -> Lent:
        """Return a buffer for each object's bytes, which `finish` fills. Buffers that this did not need are let go."""
        wanted = [(handler.allocator(obj) or allocate, size) for handler, obj, size in sources]
        early = [self._early.get(id(obj), (None, None))[1] for _, obj, _ in sources]
        found = [
            done or (self._free[key].pop() if self._free[key] else None)
            for key, done in zip(wanted, early, strict=True)
        ]
        self._free.clear()
        lent = [(key[0], old or key[0](key[1])) for key, old in zip(wanted, found, strict=True)]
        self._held = (sources, lent)  # The pieces are bare addresses, and an error may unwind the caller first.
        for (handler, obj, size), (_, buffer), done in zip(sources, lent, early, strict=True):
            address = handler.address(obj)
            if address is None:
                handler.fetch(obj, buffer)
                self._fetching.add(handler)
            elif done is None:
                self._late += _pieces(buffer, address)
            if address and size >= _MAPPED_FROM and handler.weak:
                self.copied.append((handler, weakref.ref(obj)))
        return lent

    def finish(self) -> None:
        self._crew.finish()
        move(self._late)
        for handler in self._fetching:
            handler.settle()


def _pieces(buffer: memoryview, source: int) -> list[Piece]:
    target, size = address_of(buffer), len(buffer)
    return [(target + at, source + at, min(_PIECE, size - at)) for at in range(0, size, _PIECE)]


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))

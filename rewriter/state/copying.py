"""Copy and hash the bytes of arrays while training is paused, on several threads and into buffers that are reused.

One core cannot fill the memory bus, and fresh pages cost several times the copy into them.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from rewriter import debug
from rewriter.state.handler import Memory
from rewriter.workspace.computer import usable_cores

Piece = tuple[int, int, int]
"""A target's address, a source's, and a size."""

_BYTES_PER_THREAD = 8 << 20
_MOST_THREADS = 4
_SWITCH_SECONDS = 1e-6

Allocator = Callable[[int], memoryview]


Lent = list[tuple[Allocator, memoryview]]
Free = defaultdict[tuple[Allocator, int], list[memoryview]]
Source = tuple[Memory, Any, int]
_MAPPED_FROM = 1 << 17
_PIECE = 8 << 20
_REPORTED = 64 << 20


class CopyThreads:
    """Begins at once to call `work` on each job. The caller may do something else before it joins in by `finish`."""

    def __init__(self, work: Callable[..., object], jobs: list[Any], size: int) -> None:
        self._work, self._jobs = work, jobs
        self._errors: list[Exception] = []
        count = min(_MOST_THREADS, usable_cores(), len(jobs), size // _BYTES_PER_THREAD)
        self._threads = [threading.Thread(target=self._run, name="detrain-copy") for _ in range(count - 1)]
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

    def cancel(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        self._jobs.clear()
        self.finish()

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


def move(pieces: list[Piece], advance: Callable[[int], None] | None = None) -> None:
    """Copy the pieces, and empty their list. `advance` is told the size of each that is done, on any thread."""

    def reporting(target: int, source: int, size: int) -> None:
        for start in range(0, size, _REPORTED):
            ctypes.memmove(target + start, source + start, count := min(_REPORTED, size - start))
            if advance:
                advance(count)

    CopyThreads(reporting if advance else ctypes.memmove, pieces, sum(piece[2] for piece in pieces)).finish()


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


def allocate(size: int) -> memoryview:
    if size < _MAPPED_FROM or not hasattr(mmap, "MAP_PRIVATE"):
        return memoryview(bytearray(size))
    mapped = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # A loader's workers have no use for these pages, and after each fork every write to them would fault.
    for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
        with debug.suppress(AttributeError, OSError):
            mapped.madvise(getattr(mmap, advice))
    return memoryview(mapped)


class Buffers:
    """Keeps buffers from one snapshot for the next, since a state's sizes seldom change."""

    def __init__(self) -> None:
        self._free: Free = defaultdict(list)
        self._last: list[tuple[Memory, weakref.ref[Any]]] = []

    @contextlib.contextmanager
    def copying(self, early: Callable[[], bool]) -> Iterator[Copying]:
        """Begin a snapshot. If `early()`, what the last one copied is copied again during the caller's walk."""
        free, self._free = self._free, defaultdict(list)
        likely = [(handler, obj) for handler, ref in self._last if (obj := ref()) is not None]
        copying = Copying(free, likely if likely and early() else [])
        try:
            yield copying
        finally:
            copying.finish()
            self._last = copying.copied

    def give_back(self, lent: Lent) -> None:
        """Take back a snapshot's buffers once it has been written."""
        for allocator, buffer in lent:
            self._free[allocator, len(buffer)].append(buffer)
        lent.clear()


class Copying:
    """The copies of one snapshot. Threads work from bare addresses, so no array may change or move until `finish`."""

    def __init__(self, free: Free, likely: list[tuple[Memory, Any]]) -> None:
        self._free = free
        self._early: dict[tuple[int, int | None, int], memoryview] = {}
        """The copies begun before the walk, by the source's id, address and size."""
        self.copied: list[tuple[Memory, weakref.ref[Any]]] = []
        self._held: list[object] = [likely]  # An error may unwind the caller while the threads still copy.
        pieces: list[Piece] = []
        for handler, obj in likely:
            if (address := handler.address(obj)) and (spare := free[allocate, handler.size(obj)]):
                buffer = spare.pop()
                self._early[id(obj), address, len(buffer)] = buffer
                pieces += _pieces(buffer, address)
        self._threads = CopyThreads(ctypes.memmove, pieces, sum(piece[2] for piece in pieces))
        self._late: list[Piece] = []
        self._has_lent = False
        self._fetching: set[Memory] = set()

    @property
    def began_early(self) -> bool:
        return bool(self._early)

    def discard_early(self) -> None:
        """Stop reading, and forget what was read. Call this before any code runs that might change or free an array."""
        self._threads.cancel()
        for buffer in self._early.values():
            self._free[allocate, len(buffer)].append(buffer)
        self._early.clear()

    def let_go(self, size: int) -> None:
        """Give up a buffer of this size, whose array needs none any more. An old snapshot may still refer to it."""
        if self._has_lent:
            return
        self.discard_early()
        if spare := self._free[allocate, size]:
            with debug.suppress(AttributeError, OSError):
                spare.pop().obj.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]

    def copy(self, sources: list[Source]) -> Lent:
        """Return a buffer for each object's bytes, which `finish` fills. Buffers that this did not need are let go."""
        wanted = [(handler.allocator(obj) or allocate, size) for handler, obj, size in sources]
        addresses = [handler.address(obj) for handler, obj, _ in sources]
        early = [self._early.get((id(obj), at, size)) for (_, obj, size), at in zip(sources, addresses, strict=True)]
        found = [
            done or (self._free[key].pop() if self._free[key] else None)
            for key, done in zip(wanted, early, strict=True)
        ]
        self._free.clear()
        lent = [(key[0], old or key[0](key[1])) for key, old in zip(wanted, found, strict=True)]
        self._held += (sources, lent)
        self._has_lent = True
        for (handler, obj, size), address, (_, buffer), done in zip(sources, addresses, lent, early, strict=True):
            if address is None:
                handler.fetch(obj, buffer)
                self._fetching.add(handler)
            elif done is None:
                self._late += _pieces(buffer, address)
            if address and size >= _MAPPED_FROM and handler.weak:
                self.copied.append((handler, weakref.ref(obj)))
        return lent

    def finish(self) -> None:
        self._threads.finish()
        move(self._late)
        while self._fetching:
            self._fetching.pop().settle()


def _pieces(buffer: memoryview, source: int) -> list[Piece]:
    target, size = address_of(buffer), len(buffer)
    return [(target + at, source + at, min(_PIECE, size - at)) for at in range(0, size, _PIECE)]


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))

"""Save a large array that changes in few places, such as a replay buffer, by the chunks that changed.

Every chunk is hashed at every snapshot. One that is as it was at the loop's entry is left to set-up, and one that an
earlier snapshot has is shared with it. Only the others are copied. For an array that changes all over, hashing would
only add to the pause, so `Habit` picks the arrays that are worth it. A wrong pick costs time, and never exactness.
"""

from __future__ import annotations

import functools
import itertools
import struct
import weakref
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

import xxhash

from rewriter import debug
from rewriter.state.copying import CopyThreads
from rewriter.store import sealed
from rewriter.store.chunks import Chunk, ChunkedTensor
from rewriter.store.extents import ChunkLayout

LARGE = 2 << 20
_SMALLEST_CHUNK, _MOST_CHUNKS = 64 << 10, 8192
_THREADED_CHUNK = 1 << 20
"""With smaller chunks, threads would spend their time on handing over the interpreter's lock."""
_WINDOWS, _WINDOW_BYTES = 16, 256
_MOST_PATIENCE = 64
_ENTRIES = 3
"""An array is hashed on entry to so many loops in a row, unless a snapshot meanwhile has a use for that."""


def chunk_size(size: int) -> int:
    """A power of two, so that an array which grows or shrinks mostly keeps its chunks."""
    return max(_SMALLEST_CHUNK, 1 << ((size - 1) // _MOST_CHUNKS).bit_length())


def chunk_digests(data: memoryview, step: int) -> list[str]:
    starts = range(0, len(data), step)
    if step < _THREADED_CHUNK:
        return [xxhash.xxh3_128_hexdigest(data[start : start + step]) for start in starts]
    digests = [""] * len(starts)

    def digest(index: int, start: int) -> None:
        digests[index] = sealed.digest(data[start : start + step])

    CopyThreads(digest, list(enumerate(starts)), len(data)).finish()
    return digests


def joint_digest(digests: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())


def _starts(size: int) -> list[int]:
    """Return where the windows lie: spread evenly, but by the golden ratio, so as not to be in step with any rows."""
    return sorted(int(index * 0.6180339887 % 1 * size) & ~63 for index in range(1, _WINDOWS + 1))


@functools.lru_cache(256)
def _windows(size: int) -> struct.Struct:
    """Return what reads all the windows in one call, which dense weights pay for at every snapshot."""
    pairs = itertools.pairwise([-_WINDOW_BYTES, *_starts(size)])
    return struct.Struct("".join(f"{start - last - _WINDOW_BYTES}x{_WINDOW_BYTES}s" for last, start in pairs))


class AtEntry(NamedTuple):
    """An array's chunks on entry to a loop. One whose digest is empty may not be left to set-up."""

    size: int
    digests: list[str]


class Habit:
    """How the array of one name has changed so far, judged by a few small windows on it."""

    def __init__(self, data: memoryview) -> None:
        self.is_sparse = self.has_given_up = False
        self.entries_left = 0
        self.digests: Container[str] | None = None
        """Those of its chunks, when they were last hashed."""
        self._quiet, self._patience = 0, 2
        self._whole: str | None = None
        self.look(data)

    def look(self, data: memoryview) -> None:
        self._size, self._windows = len(data), _windows(len(data)).unpack_from(data)

    @property
    def is_mostly_blank(self) -> bool:
        return len(set(self._windows)) <= _WINDOWS // 2

    def wants_chunks(self, data: memoryview) -> bool:
        """Tell whether the array seems to have changed in only a few places since the last look."""
        size, before = self._size, self._windows
        self.look(data)
        now = self._windows
        if size != len(data):  # It has grown or shrunk, so look where the windows were.
            now = tuple(data[start : start + _WINDOW_BYTES].tobytes() for start in _starts(size))
        changed = sum(map(bytes.__ne__, now, before))
        if changed > _WINDOWS // 2:
            self._start_over()
            return False
        self._quiet += 1
        if changed and not self.has_given_up:
            return True
        if self.is_sparse or self._quiet < self._patience:
            return self.is_sparse
        if changed:
            return True
        # It may not have changed at all, as weights between two updates. The store shares those whole.
        was, self._whole = self._whole, sealed.digest(data)
        if was == self._whole:
            self.give_up()
        return was is not None and self._whole is not None

    def give_up(self) -> None:
        """Hashing was in vain, so wait longer before the next try."""
        self.has_given_up, self._patience = True, min(2 * self._patience, _MOST_PATIENCE)
        self._start_over()

    def _start_over(self) -> None:
        self.is_sparse, self.entries_left, self.digests, self._quiet, self._whole = False, 0, None, 0, None


class Chunker:
    """A process has one, so that all its snapshots share their chunks."""

    def __init__(self) -> None:
        self._habits: dict[str, Habit] = {}
        self._chunks: weakref.WeakValueDictionary[str, Chunk] = weakref.WeakValueDictionary()

    def wants_entry(self, name: str, data: memoryview) -> bool:
        """Tell whether an array may change only in part in the loop that begins, as any may that is new to us."""
        if (habit := self._habits.get(name)) is None:
            habit = self._habits[name] = Habit(data)
            habit.is_sparse, habit.entries_left = True, _ENTRIES
        habit.entries_left, had = max(0, habit.entries_left - 1), habit.entries_left
        return had > 0

    def at_entry(self, name: str, data: memoryview) -> AtEntry:
        """Hash the chunks of such an array. Digests from before the loop may be out of date."""
        found, habit = AtEntry(len(data), chunk_digests(data, chunk_size(len(data)))), self._habits[name]
        habit.look(data)
        habit.digests = set(found.digests)
        return found

    def note_restored(self, tensor: ChunkedTensor, data: memoryview) -> None:
        """The next snapshot need not copy these chunks either."""
        habit = self._habits[tensor.name] = Habit(data)
        habit.is_sparse, habit.entries_left = True, _ENTRIES
        self._chunks.update({chunk.digest: chunk for chunk in tensor.chunks.values()})

    def split(
        self, name: str, data: memoryview, entry: AtEntry | None, *, is_weight: bool, let_go: Callable[[int], None]
    ) -> tuple[ChunkLayout, dict[int, Chunk]] | None:
        """Return the chunks to store of a large array, or None if it had better be copied whole.

        Nothing of a weight is left to set-up, since `export` and other ranks need all of it, and find it by its digest.
        `let_go` is called with the size of an array that was copied whole until now, before its chunks are.
        """
        if (habit := self._habits.get(name)) is None:
            habit = self._habits[name] = Habit(data)
            if not habit.is_mostly_blank:
                return None
        elif not habit.wants_chunks(data):
            return None
        size, step = len(data), chunk_size(len(data))
        digests = chunk_digests(data, step)
        known, distinct = habit.digests, set(digests)
        if known is None and habit.has_given_up:  # This time, see first how many chunks change.
            habit.digests = distinct
            return None
        if known is not None and sum(digest not in known for digest in distinct) > 0.75 * len(digests):
            debug.log(f"nearly every chunk of `{name}` has changed, so it is copied whole")
            habit.give_up()
            return None
        if not habit.is_sparse:
            let_go(size)
        habit.is_sparse, habit.entries_left, habit.digests = True, 0 if is_weight else _ENTRIES, distinct
        at_entry = entry.digests if entry and entry.size == size and not is_weight else ()
        left = {index for index, (now, was) in enumerate(zip(digests, at_entry, strict=False)) if now == was}
        # Depend on set-up only where that spares much. Equal chunks, as of a blank buffer, are stored once anyway.
        if len({digests[index] for index in left}) < len(digests) // 8:
            left = set()
        chunks = {}
        for index in range(len(digests)):
            if index not in left:
                chunks[index] = self._chunk(digests[index], data[index * step : (index + 1) * step])
                digests[index] = chunks[index].digest
        rest = joint_digest(digests[index] for index in sorted(left)) if left else None
        debug.log(f"`{name}` is stored in chunks: {len(chunks)} of its {len(digests)}")
        return ChunkLayout(size, step, sealed.digest(data) if is_weight else joint_digest(digests), rest), chunks

    def _chunk(self, digest: str, data: memoryview) -> Chunk:
        chunk = self._chunks.get(digest)
        if chunk is None or chunk.is_lost:
            copy = data.tobytes()
            digest = xxhash.xxh3_128_hexdigest(copy)  # Another thread may have written to the array since.
            chunk = self._chunks[digest] = Chunk(digest, len(copy), copy)
        return chunk

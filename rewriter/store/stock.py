"""The chunks that a writer has on disk, and which of them a new snapshot refers to instead of writing them again.

A snapshot builds on its loop's snapshot before last, and on no file of the last one. So each loop has two sets of
files, used in turn, and damage to one leaves a checkpoint on the other. A manifest names each chunk's place itself, so
there is no chain of differences to follow.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from rewriter import debug
from rewriter.store import disk
from rewriter.store.chunks import Chunk, ChunkFile
from rewriter.store.extents import DataFile, Extent
from rewriter.store.problems import Damaged
from rewriter.store.snapshot import LoopSnapshot, StoredSnapshot
from rewriter.store.tensorfile import is_stub

MOST_FILES = 12
"""A snapshot refers to at most so many older files, beside those of its chain."""
_WORTH_KEEPING = 0.5
"""What is still wanted of a file moves on once it is less than this share, so that the file can go."""
_CHECKED_AGAIN = 64
"""Each save reads back so many of the chunks that it builds on: those that have gone unread the longest."""


def loops_of(chain: Sequence[LoopSnapshot | StoredSnapshot]) -> dict[str, object]:
    """Tell by id which loop each snapshot is of. A function that is called again has another loop at the same line."""
    loops: dict[str, object] = {}
    calls: Counter[object] = Counter()
    for snapshot in chain:
        line = snapshot.meta.get("loop")
        calls[line] += 1
        loops[snapshot.id] = line, calls[line]
    return loops


class Stock:
    """A writer has one for its whole life. `on_damage` hears of a file that is no longer built on."""

    def __init__(self, folder: Path, on_damage: Callable[[Damaged], None], *, in_bucket: bool) -> None:
        self._folder, self._on_damage, self._in_bucket = folder, on_damage, in_bucket
        self._recent: dict[object, list[StoredSnapshot]] = {}
        """For each loop, its last two snapshots that have chunks."""
        self._sound: dict[Extent, None] = {}
        """The chunks that this process has written or read back, in the order in which it did."""
        self._damaged: set[str] = set()
        self._in_memory: weakref.WeakSet[Chunk] = weakref.WeakSet()
        """The chunks that the last commit stored, and that have kept their bytes until the next."""
        self._open: weakref.WeakValueDictionary[str, ChunkFile] = weakref.WeakValueDictionary()

    def remember(self, chain: list[StoredSnapshot]) -> None:
        """Note the snapshots of a checkpoint, which is newer than those noted so far."""
        loops = loops_of(chain)
        self._recent = {loop: self._recent[loop] for loop in loops.values() if loop in self._recent}
        known = {snapshot.id for recent in self._recent.values() for snapshot in recent}
        for snapshot in chain:
            if snapshot.chunked and snapshot.id not in known:
                loop = loops[snapshot.id]
                self._recent[loop] = [*self._recent.get(loop, ())[-1:], snapshot]

    def note_loaded(self, snapshots: Iterable[LoopSnapshot]) -> None:
        """Before the first commit, a chunk that lies in a file is one that the resume has read and checked."""
        sources = (chunk.source for snapshot in snapshots for chunk in snapshot.chunks().values())
        self.wrote(source[1] for source in sources if not isinstance(source, bytes))

    def files(self) -> set[str]:
        """Return the files that the next save may build on."""
        return {name for recent in self._recent.values() for snapshot in recent for name in snapshot.chunk_files}

    def reusable(self, loop: object, wanted: Mapping[str, Chunk]) -> tuple[list[Extent], dict[str, DataFile]]:
        """Return the places of those of the `wanted` chunks that need not be written, and their files."""
        if len(recent := self._recent.get(loop, [])) < 2:
            return [], {}
        base, last = recent
        found: dict[str, set[Extent]] = defaultdict(set)
        for extent in base.chunk_extents():
            if extent.digest in wanted and extent.file not in last.chunk_files:
                found[extent.file].add(extent)
        used = Counter({name: sum(extent.size for extent in extents) for name, extents in found.items()})
        kept = [name for name, size in used.most_common() if size >= _WORTH_KEEPING * base.files[name].size]
        if len(kept) > MOST_FILES:
            # The smallest files are merged. One joins in only if that at least doubles it, so a chunk seldom moves.
            moved = sum(chunk.size for chunk in wanted.values()) - sum(used[name] for name in kept)
            while kept and (len(kept) > MOST_FILES or used[kept[-1]] <= moved):
                moved += used[kept.pop()]
        candidates = {extent for name in kept for extent in found[name]}
        due = set(itertools.islice(filter(candidates.__contains__, self._sound), _CHECKED_AGAIN))
        kept = [name for name in kept if self._is_sound(name, base.files[name], found[name], due)]
        return [extent for name in kept for extent in found[name]], {name: base.files[name] for name in kept}

    def _is_sound(self, name: str, file: DataFile, extents: set[Extent], due: set[Extent]) -> bool:
        """Read the chunks that are `due`, and those that an earlier process wrote."""
        path, unknown = self._folder / name, extents - self._sound.keys()
        size = disk.size_of(path)
        if name in self._damaged or not size:  # It has been pruned, as for want of space.
            return False
        if self._in_bucket and size == file.size and is_stub(path):  # Only the bucket has it.
            return not unknown
        try:
            for extent, _ in ChunkFile(path, file).read({file.header(name), *unknown, *(extents & due)}):
                self._sound.pop(extent, None)
                self._sound[extent] = None
        except Damaged as error:
            self._damaged.add(name)
            if opened := self._open.get(name):
                opened.is_damaged = True
            self._on_damage(error)
            return False
        return True

    def wrote(self, extents: Iterable[Extent]) -> None:
        self._sound.update(dict.fromkeys(extents))

    def committed(self, snapshots: list[LoopSnapshot], chain: list[StoredSnapshot]) -> None:
        """Let each chunk be read from its newest file, and so free its memory.

        That waits for its second commit, so that the second copy on disk does not depend on the first.
        """
        self.remember(chain)
        files = self.files()
        self._sound = {extent: None for extent in self._sound if extent.file in files}
        fresh: weakref.WeakSet[Chunk] = weakref.WeakSet()
        for snapshot, stored in zip(snapshots, chain, strict=True):
            opened = {name: self._opened(name, stored.files[name]) for name in stored.chunk_files}
            places = {extent.digest: extent for extent in stored.chunk_extents()}
            for chunk in snapshot.chunks().values():
                if isinstance(chunk.source, bytes) and chunk not in self._in_memory:
                    fresh.add(chunk)
                elif (extent := places.get(chunk.digest)) and (file := opened[extent.file]):
                    chunk.source = file, extent
        self._in_memory = fresh

    def _opened(self, name: str, file: DataFile) -> ChunkFile | None:
        opened = self._open.get(name)
        with debug.suppress(Damaged, OSError):  # Its chunks then stay where they are.
            if opened is None and not is_stub(self._folder / name):
                opened = self._open[name] = ChunkFile(self._folder / name, file)
        return None if opened is None or opened.is_damaged else opened

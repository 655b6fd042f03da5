"""Large arrays as chunks, each known by the checksum of its bytes, and reading those from data files."""

from __future__ import annotations

import errno
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash

from rewriter.store import sealed
from rewriter.store.extents import ChunkLayout, DataFile, Extent
from rewriter.store.problems import Damaged, read_failure

_READ_BYTES = 4 << 20


class ChunkFile:
    """An open data file, which can still be read after it has been pruned.

    It is not mapped, since every page that was touched would then count as the process's memory.
    """

    def __init__(self, path: Path, expected: DataFile) -> None:
        self.path, self.is_damaged, self._lock = path, False, threading.Lock()
        try:
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close).atexit = False  # The last save may come after exit handlers.
            size = os.fstat(self._file.fileno()).st_size
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise  # Our trouble and not the file's: it must not be set aside for this.
            raise read_failure(path, error) from error
        if size != expected.size:
            raise Damaged(f"{path} has {size} bytes where {expected.size} were written")

    def read(self, extents: Iterable[Extent]) -> Iterator[tuple[Extent, memoryview]]:
        """Yield each extent with its bytes, which last until the next is asked for. Raise `Damaged` at a wrong one."""
        waiting, buffer = sorted(extents, reverse=True), memoryview(bytearray())
        while waiting:
            near = [waiting.pop()]
            start = near[0].offset
            while waiting and waiting[-1].offset + waiting[-1].size - start <= _READ_BYTES:
                near.append(waiting.pop())
            size = near[-1].offset + near[-1].size - start
            buffer = buffer if size <= len(buffer) else memoryview(bytearray(size))
            self._fill(buffer[:size], start)
            for extent in near:
                data = buffer[extent.offset - start :][: extent.size]
                if sealed.digest(data) != extent.digest:
                    self.is_damaged = True
                    raise Damaged(f"{self.path} does not match its checksum")
                yield extent, data

    def _fill(self, rest: memoryview, offset: int) -> None:
        try:
            with self._lock:
                self._file.seek(offset)
                while rest and (count := self._file.readinto(rest)):
                    rest = rest[count:]
        except OSError as error:
            self.is_damaged = True
            raise read_failure(self.path, error) from error


class Chunk:
    """Some bytes, in memory or in an open file. Snapshots that have the same bytes share one of these."""

    __slots__ = ("__weakref__", "digest", "size", "source")

    def __init__(self, digest: str, size: int, source: bytes | tuple[ChunkFile, Extent]) -> None:
        self.digest, self.size, self.source = digest, size, source

    @property
    def is_lost(self) -> bool:
        """Its file has failed a read, so the bytes must be taken from the array again."""
        return not isinstance(self.source, bytes) and self.source[0].is_damaged


def read_chunks(chunks: Iterable[Chunk]) -> Iterator[tuple[str, memoryview]]:
    """Yield each chunk's digest and bytes, in the order that is quickest. The bytes last until the next are read."""
    by_file: dict[ChunkFile, list[Extent]] = defaultdict(list)
    for chunk in chunks:
        if isinstance(source := chunk.source, bytes):
            yield chunk.digest, memoryview(source)
        else:
            by_file[source[0]].append(source[1])
    for file, extents in by_file.items():
        for extent, data in file.read(extents):
            yield extent.digest, data


@dataclass
class ChunkedTensor:
    """A `Tensor` whose bytes are in `chunks`, by their index. A chunk that is not there is left to set-up."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    layout: ChunkLayout
    chunks: dict[int, Chunk]

    @property
    def data(self) -> memoryview:
        """A copy of all the bytes, in one piece."""
        if self.layout.rest is not None:
            raise ValueError(f"part of the tensor {self.name!r} is left to set-up")
        whole = memoryview(bytearray(self.layout.size))
        for _ in self.write(whole, self.chunks):
            pass
        return whole

    @cached_property
    def whole_digest(self) -> str | None:
        """The checksum of all the bytes, which the layout has only for a weight. None if some are left to set-up."""
        if self.layout.rest is not None:
            return None
        hasher = xxhash.xxh3_128()
        for index in sorted(self.chunks):
            for _, data in read_chunks([self.chunks[index]]):
                hasher.update(data)
        return hasher.hexdigest()

    def write(self, into: memoryview, indexes: Iterable[int]) -> Iterator[int]:
        """Put these chunks in their places in the array's bytes, and yield the size of each as it is done."""
        starts: dict[str, list[int]] = defaultdict(list)
        for index in indexes:
            starts[self.chunks[index].digest].append(index * self.layout.chunk_size)
        wanted = {chunk.digest: chunk for chunk in self.chunks.values() if chunk.digest in starts}
        for digest, data in read_chunks(wanted.values()):
            for start in starts[digest]:
                into[start : start + len(data)] = data
                yield len(data)

"""Mapping data files into memory, and checking them against their manifests."""

import errno
import mmap
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

from rewriter import debug
from rewriter.store.chunks import Chunk, ChunkedTensor, ChunkFile
from rewriter.store.extents import DataFile, Extent
from rewriter.store.problems import Damaged, read_failure
from rewriter.store.snapshot import StoredChunks, StoredSnapshot
from rewriter.workspace.computer import usable_cores

Progress = Callable[[int, int], None]

_CHUNK = 64 << 20
_BYTES_PER_THREAD = 16 << 20
_MOST_THREADS = 8


class MappedFiles:
    """The data of some snapshots. The mappings last as long as any view of them. Chunks are read, and not mapped."""

    def __init__(self, folder: Path, snapshots: Iterable[StoredSnapshot]) -> None:
        self._folder = folder
        self._views: dict[str, memoryview] = {}
        self._extents: set[Extent] = set()
        self._chunk_files: dict[str, tuple[DataFile, set[Extent]]] = {}
        self._opened: dict[str, ChunkFile] = {}
        self._chunks: dict[str, Chunk] = {}
        for snapshot in snapshots:
            self._extents.update(snapshot.whole_extents())
            for name, file in snapshot.files.items():
                if name in snapshot.chunk_files:
                    self._chunk_files.setdefault(name, (file, {file.header(name)}))
                elif name not in self._views:
                    self._views[name] = _map(folder / name, file)
                    self._extents.add(file.header(name))
            for extent in snapshot.chunk_extents():
                self._chunk_files[extent.file][1].add(extent)

    def view(self, extent: Extent) -> memoryview:
        return self._views[extent.file][extent.offset : extent.offset + extent.size]

    def chunked(self, stored: StoredChunks) -> ChunkedTensor:
        chunks = {index: self._chunk(extent) for index, extent in stored.extents.items()}
        return ChunkedTensor(stored.name, stored.dtype, stored.shape, stored.layout, chunks)

    def _chunk(self, extent: Extent) -> Chunk:
        if extent.digest not in self._chunks:
            if extent.file not in self._opened:
                self._opened[extent.file] = ChunkFile(self._folder / extent.file, self._chunk_files[extent.file][0])
            self._chunks[extent.digest] = Chunk(extent.digest, extent.size, (self._opened[extent.file], extent))
        return self._chunks[extent.digest]

    def check(self, progress: Progress | None = None) -> None:
        """Raise `Damaged` unless every checksum holds. `progress(done, total)` is called on this thread, in bytes."""
        todo = sorted(self._extents, reverse=True)
        total = sum(extent.size for extent in todo)
        count = max(1, min(total // _BYTES_PER_THREAD, usable_cores(), _MOST_THREADS))
        done = [0] * count
        unproven = set(todo)
        total += sum(extent.size for _, extents in self._chunk_files.values() for extent in extents)
        for name, (file, extents) in self._chunk_files.items():
            for extent, _ in ChunkFile(self._folder / name, file).read(extents):
                done[0] += extent.size
                if progress:
                    progress(done[0], total)

        def work(slot: int) -> None:
            while True:
                try:
                    extent = todo.pop()
                except IndexError:
                    debug.swallowed()
                    return
                view, hasher = self.view(extent), xxhash.xxh3_128()
                for start in range(0, extent.size, _CHUNK):
                    hasher.update(view[start : start + _CHUNK])
                    done[slot] += min(_CHUNK, extent.size - start)
                    if progress and slot == 0:
                        progress(sum(done), total)
                if hasher.hexdigest() == extent.digest:
                    unproven.remove(extent)

        threads = [threading.Thread(target=work, args=(slot,), name="detrain-check") for slot in range(1, count)]
        for thread in threads:
            thread.start()
        try:
            work(0)
        finally:
            todo.clear()
            for thread in threads:
                thread.join()
        if unproven:
            raise Damaged(f"{self._folder / min(unproven).file} does not match its checksum")
        if progress:
            progress(total, total)


def _map(path: Path, expected: DataFile) -> memoryview:
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size != expected.size:
                raise Damaged(f"{path} has {size} bytes where {expected.size} were written")
            # A private mapping is writable, which frameworks ask for, and still shares the page cache. The system may
            # refuse one that is larger than memory, and some FUSE filesystems refuse any.
            for access in (mmap.ACCESS_COPY, mmap.ACCESS_READ):
                with debug.suppress(OSError):
                    return memoryview(mmap.mmap(file.fileno(), 0, access=access))
            return memoryview(bytearray(file.readall()))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise  # Our trouble and not the file's: it must not be set aside for this.
        raise read_failure(path, error) from error

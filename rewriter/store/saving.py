"""Writing and committing one rank's part of one checkpoint."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.store import disk, names, replicas, sealed
from rewriter.store.chunks import Chunk, read_chunks
from rewriter.store.extents import DataFile, Extent
from rewriter.store.manifests import Part
from rewriter.store.snapshot import LoopSnapshot, StoredChunks, StoredSnapshot, StoredTensor, Tensor
from rewriter.store.stock import Stock, loops_of
from rewriter.store.tensorfile import TensorFile, aligned_order, flat

OBJECTS = "__objects__"

# Smaller tensors are always written: sharing them would tie checkpoints together and save nothing.
_SMALLEST_SHARED = 1024
# Below this, waiting for rank 0 costs more than writing.
_SMALLEST_REPLICA = 64 << 10
# A reference keeps a whole file alive. Where less than this share of an older file is still wanted, that much moves
# to a file of its own, which later checkpoints then refer to.
_WORTH_KEEPING = 0.25


class Save:
    """Writes a part's data files and then its manifest, and fills in `part.snapshots` with where the data went.

    Bytes that the `earlier` snapshots hold are referred to, and not written again. This process wrote or checked those.
    """

    def __init__(
        self, folder: Path, part: Part, earlier: Iterable[StoredSnapshot], peers: replicas.Peers, stock: Stock
    ) -> None:
        self._peers, self._stock = peers, stock
        self._folder = folder
        self._part = part
        self._pending = folder / names.manifest(part.number, part.rank, "pending")
        self._earlier = {snapshot.id: snapshot for snapshot in earlier}
        self._created: list[Path] = []
        self._files: dict[str, DataFile] = {}
        self._known: dict[str, Extent] = {}
        self._needed: set[str] = set()
        self._digests: dict[tuple[str, str], str] = {}
        self._leader: replicas.Leader | None = None
        self._offered: set[str] = set()
        self._chunks: dict[str, Extent] = {}
        """The chunks in the files that this checkpoint needs in any case."""
        self.done = self.total = 0
        """The bytes that are written or found to be stored, and all that there are, for a display of progress."""

    def commit(self, snapshots: list[LoopSnapshot]) -> None:
        """Return once the part is durable. On failure nothing of it is left, which matters most on a full disk."""
        try:
            disk.write(self._pending, b"", durable=False)
            self._part.snapshots = self._write_snapshots(snapshots)
            self._part.time = time.time()
            if self._part.ranks > 1:
                self._part.reserved = sorted(self._stock.files() - self._part.files.keys())
            disk.write(self._pending, self._part.encode())
        except BaseException:
            self._clear()
            raise
        try:
            os.replace(self._pending, self._folder / names.manifest(self._part.number, self._part.rank))
        except OSError:
            # Over a network a rename can report failure after it took place, and then the data must stay.
            if self._pending.exists():
                self._clear()
            raise
        disk.sync_folder(self._folder)
        debug.log(f"wrote checkpoint {self._part.number}, with {len(self._created)} new data files")

    def _clear(self) -> None:
        with debug.suppress(OSError):
            for path in (*self._created, self._pending):
                disk.remove(path)
        if self._part.rank == 0:
            self._peers.offer(self._part.number, self._part.ranks, self._part.attempt, None)

    def _write_snapshots(self, snapshots: list[LoopSnapshot]) -> list[StoredSnapshot]:
        for earlier in self._earlier.values():
            if self._is_present(earlier):
                self._learn(earlier, needed=False)
        done: dict[str, StoredSnapshot] = {}
        new: dict[str, tuple[LoopSnapshot, list[Tensor]]] = {}
        for snapshot in snapshots:
            stored = self._earlier.get(snapshot.id) or snapshot.stored
            if stored and self._is_present(stored):
                debug.log(f"snapshot {snapshot.id} is stored already")
                done[snapshot.id] = stored
                self._learn(stored, needed=True)
            else:
                new[snapshot.id] = snapshot, self._contents(snapshot, stored)
        contents = [(snapshot, tensor) for snapshot, tensors in new.values() for tensor in tensors]
        chunks = [chunk for snapshot, _ in new.values() for chunk in snapshot.chunks().values()]
        self.total = sum(tensor.data.nbytes for _, tensor in contents) + sum(chunk.size for chunk in chunks)
        if self._part.ranks > 1:
            self._meet_ranks(contents, chunks)
        loops = loops_of(snapshots)
        for snapshot, tensors in new.values():
            done[snapshot.id] = self._write_snapshot(snapshot, tensors, loops[snapshot.id])
        return [done[snapshot.id] for snapshot in snapshots]

    def _is_present(self, snapshot: StoredSnapshot) -> bool:
        return all(disk.size_of(self._folder / name) == file.size for name, file in snapshot.files.items())

    def _learn(self, snapshot: StoredSnapshot, *, needed: bool) -> None:
        """Note where a stored snapshot's bytes lie. `needed` says that this checkpoint keeps its files in any case."""
        self._files.update(snapshot.files)
        self._known.update((extent.digest, extent) for extent in snapshot.whole_extents())
        if needed:
            self._chunks.update((extent.digest, extent) for extent in snapshot.chunk_extents())
            self._needed.update(snapshot.files)

    def _contents(self, snapshot: LoopSnapshot, stored: StoredSnapshot | None) -> list[Tensor]:
        tensors = [
            *(flat(tensor) for tensor in snapshot.tensors if isinstance(tensor, Tensor)),
            Tensor(OBJECTS, "U8", (len(snapshot.objects),), memoryview(snapshot.objects)),
        ]
        if len({"__metadata__", OBJECTS, *(tensor.name for tensor in snapshot.tensors)}) < 2 + len(snapshot.tensors):
            raise ValueError(f"snapshot {snapshot.id} has a tensor whose name is repeated or reserved")
        # Once a snapshot is committed its buffers may be reused, so they count only if they still hold the same bytes.
        was = [extent.digest for extent in stored.whole_extents()] if stored else None
        if was and [self._digest(snapshot, each) for each in tensors] != was:
            raise DetrainError(
                f"files that this checkpoint builds on have gone from {self._folder}; "
                "saving works again when the enclosing loop starts its next iteration"
            )
        return tensors

    def _digest(self, snapshot: LoopSnapshot, tensor: Tensor) -> str:
        key = snapshot.id, tensor.name
        if key not in self._digests:
            self._digests[key] = sealed.digest(tensor.data)
        return self._digests[key]

    def _meet_ranks(self, contents: list[tuple[LoopSnapshot, Tensor]], chunks: list[Chunk]) -> None:
        """Rank 0 lists the tensors that it is about to write, and the others read that list. See `replicas`."""
        large = [(snapshot, tensor) for snapshot, tensor in contents if tensor.data.nbytes >= _SMALLEST_SHARED]
        digests = {self._digest(snapshot, tensor) for snapshot, tensor in large} | {chunk.digest for chunk in chunks}
        size = sum(tensor.data.nbytes for _, tensor in large) + sum(chunk.size for chunk in chunks)
        if self._part.rank == 0:
            disk.write(self._pending, replicas.encode_offer(self._part.attempt, digests), durable=False)
            self._peers.offer(self._part.number, self._part.ranks, self._part.attempt, digests)
        elif size >= _SMALLEST_REPLICA:
            self._leader = self._peers.leader(self._folder, self._part.number, self._part.attempt, size)
            self._offered = self._leader.await_offer()
            debug.log(f"rank 0 stores {len(digests & self._offered)} of this rank's {len(digests)} tensors")

    def _write_snapshot(self, snapshot: LoopSnapshot, tensors: list[Tensor], loop: object) -> StoredSnapshot:
        places: dict[str, Extent] = {}
        held_back = self._write_file(snapshot, aligned_order(tensors), places, elsewhere={*self._known, *self._offered})
        chunks = snapshot.chunks()
        if self._leader and not self._offered.isdisjoint([*chunks, *(self._digest(snapshot, t) for t in held_back)]):
            for theirs in self._leader.await_snapshots():
                if self._is_present(theirs):
                    self._learn(theirs, needed=True)
            self._leader, self._offered = None, set()
        found = {self._known.get(self._digest(snapshot, tensor)) for tensor in held_back}
        wanted: Counter[str] = Counter()
        for extent in filter(None, found):
            wanted[extent.file] += extent.size
        self._needed.update(name for name, size in wanted.items() if size >= _WORTH_KEEPING * self._files[name].size)
        usable = {extent.digest for extent in found if extent and extent.file in self._needed}
        for tensor in self._write_file(snapshot, held_back, places, elsewhere=usable):
            places[tensor.name] = self._known[self._digest(snapshot, tensor)]
            self._advance(tensor.data.nbytes)
        described = [StoredTensor(each.name, each.dtype, each.shape, places[each.name]) for each in tensors[:-1]]
        stored = StoredSnapshot(snapshot.id, snapshot.meta, places[OBJECTS], described, {})
        self._store_chunks(snapshot, chunks, loop)
        for each in snapshot.chunked():
            extents = {index: self._chunks[chunk.digest] for index, chunk in each.chunks.items()}
            stored.chunked.append(StoredChunks(each.name, each.dtype, each.shape, each.layout, extents))
        stored.files = {extent.file: self._files[extent.file] for extent in stored.extents()}
        return stored

    def _store_chunks(self, snapshot: LoopSnapshot, chunks: dict[str, Chunk], loop: object) -> None:
        """Find a place for each chunk. Those that have none go into a file of their own, under their digests."""
        wanted = {digest: chunk for digest, chunk in chunks.items() if digest not in self._chunks}
        found, files = self._stock.reusable(loop, wanted)
        self._files.update(files)
        self._chunks.update((extent.digest, extent) for extent in found)
        new = [chunk for digest, chunk in wanted.items() if digest not in self._chunks]
        self._advance(sum(chunk.size for chunk in chunks.values()) - sum(chunk.size for chunk in new))
        if not new:
            return
        name, blank = (
            names.new_data_file(self._part.number, self._part.rank),
            memoryview(bytes(max(c.size for c in new))),
        )
        candidates = [Tensor(chunk.digest, "U8", (chunk.size,), blank[: chunk.size]) for chunk in new]
        self._created.append(self._folder / name)
        with TensorFile(self._folder / name, candidates, {"link": snapshot.id}, self._advance) as file:
            for digest, data in read_chunks(new):
                lasting = data if data.readonly else memoryview(data.tobytes())
                self._chunks[digest] = Extent(
                    name, file.add(Tensor(digest, "U8", (len(data),), lasting)), len(data), digest
                )
            self._files[name] = file.finish()
        self._stock.wrote(self._chunks[chunk.digest] for chunk in new)

    def _advance(self, size: int) -> None:
        self.done += size

    def _write_file(
        self, snapshot: LoopSnapshot, tensors: list[Tensor], places: dict[str, Extent], *, elsewhere: set[str]
    ) -> list[Tensor]:
        """Hash and write the tensors in turn, noting their places. Return those whose bytes are stored already."""
        name = names.new_data_file(self._part.number, self._part.rank)
        skipped = []
        with contextlib.ExitStack() as stack:
            file = None
            for tensor in tensors:
                digest = self._digest(snapshot, tensor)
                if digest in elsewhere and tensor.data.nbytes >= _SMALLEST_SHARED:
                    skipped.append(tensor)
                    continue
                if file is None:
                    self._created.append(self._folder / name)
                    file = stack.enter_context(
                        TensorFile(self._folder / name, tensors, {"link": snapshot.id}, self._advance)
                    )
                places[tensor.name] = self._known[digest] = Extent(name, file.add(tensor), tensor.data.nbytes, digest)
                elsewhere.add(digest)
            if file:
                self._files[name] = file.finish()
                self._needed.add(name)
        return skipped

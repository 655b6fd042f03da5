"""Manifests: the one that describes a rank's part of a checkpoint, and what all those in a folder add up to."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rewriter import debug
from rewriter.store import names, sealed
from rewriter.store.extents import ChunkLayout, DataFile, Extent
from rewriter.store.problems import Damaged, read_failure
from rewriter.store.snapshot import StoredChunks, StoredSnapshot, StoredTensor


@dataclass
class Part:
    """What one rank saved of one checkpoint."""

    number: int
    rank: int
    ranks: int
    # The first number that the process submitted. It tells the parts of one start from those of an earlier one.
    attempt: int
    time: float
    meta: dict[str, Any]
    snapshots: list[StoredSnapshot]
    # The files of earlier checkpoints that this rank's next save may build on, so that no other rank prunes them.
    reserved: list[str] = field(default_factory=list)

    @cached_property
    def files(self) -> dict[str, DataFile]:
        return {name: file for snapshot in self.snapshots for name, file in snapshot.files.items()}

    @property
    def chunk_files(self) -> set[str]:
        return {name for snapshot in self.snapshots for name in snapshot.chunk_files}

    def encode(self) -> bytes:
        return sealed.seal(
            {
                "number": self.number,
                "rank": self.rank,
                "ranks": self.ranks,
                "attempt": self.attempt,
                "time": self.time,
                "meta": self.meta,
                "files": self.files,
                "reserved": self.reserved,
                "links": [_encode_snapshot(snapshot, list(self.files)) for snapshot in self.snapshots],
            }
        )


def _encode_snapshot(snapshot: StoredSnapshot, files: list[str]) -> dict[str, Any]:
    body = {"id": snapshot.id, "meta": snapshot.meta, "objects": snapshot.objects, "tensors": snapshot.tensors}
    numbers = {name: number for number, name in enumerate(files)}
    chunked = [
        [*described, [[index, numbers[each.file], each.offset, each.digest] for index, each in extents.items()]]
        for *described, extents in snapshot.chunked
    ]
    return body | {"chunked": chunked} if chunked else body


def read_part(path: Path) -> Part:
    """Raise `Damaged`, `NewerFormat`, or `FileNotFoundError` if the manifest has been pruned meanwhile."""
    try:
        body = sealed.unseal(path.read_bytes(), path)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise read_failure(path, error) from error
    try:
        files = {name: DataFile(*file) for name, file in body["files"].items() if names.parse(name)}
        snapshots = [_decode_snapshot(snapshot, files) for snapshot in body["links"]]
        part = Part(body["number"], body["rank"], body["ranks"], body["attempt"], body["time"], body["meta"], snapshots)
        part.reserved = list(body.get("reserved", ()))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is not a checkpoint's manifest") from error
    entry = names.parse(path.name)
    if entry is None or (entry.number, entry.rank) != (part.number, part.rank):
        raise Damaged(f"{path} was renamed: it holds rank {part.rank} of checkpoint {part.number}")
    return part


def _decode_snapshot(body: dict[str, Any], files: dict[str, DataFile]) -> StoredSnapshot:
    tensors = [StoredTensor(name, dtype, tuple(shape), Extent(*place)) for name, dtype, shape, place in body["tensors"]]
    snapshot = StoredSnapshot(body["id"], body["meta"], Extent(*body["objects"]), tensors, {})
    listed = list(files)
    for name, dtype, shape, cut, places in body.get("chunked", ()):
        layout = size, step, *_ = ChunkLayout(*cut)
        extents = {
            index: Extent(listed[file], offset, min(step, size - index * step), digest)
            for index, file, offset, digest in places
        }
        snapshot.chunked.append(StoredChunks(name, dtype, tuple(shape), layout, extents))
    snapshot.files = {extent.file: files[extent.file] for extent in snapshot.extents()}
    return snapshot


@dataclass
class Group:
    """The ranks' manifests of one checkpoint, which may be incomplete or damaged."""

    number: int
    entries: list[names.Entry] = field(default_factory=list)
    parts: dict[int, Part] = field(default_factory=dict)
    problem: str | None = None

    @property
    def complete(self) -> bool:
        """Whether every rank's part is here, sound, and from the same start of the job."""
        starts = {(part.ranks, part.attempt) for part in self.parts.values()}
        if self.problem or len(starts) != 1:
            return False
        return sorted(self.parts) == list(range(starts.pop()[0]))

    @property
    def files(self) -> set[str]:
        return {name for part in self.parts.values() for name in part.files}


@dataclass
class Survey:
    """What a run's `checkpoints` folder holds at one moment. Groups are newest first."""

    folder: Path
    entries: list[names.Entry]
    groups: list[Group]
    aside: list[Group]

    @property
    def complete(self) -> list[Group]:
        return [group for group in self.groups if group.complete]


def survey(folder: Path, cache: dict[str, Part] | None = None) -> Survey:
    """Read every manifest. They never change, so a writer passes a `cache` that is kept up to date here."""
    cache = {} if cache is None else cache
    entries = names.scan(folder)
    groups: dict[int, Group] = {}
    aside: dict[int, Group] = {}
    for entry in entries:
        if entry.kind not in ("json", "aside"):
            continue
        problem = None
        try:
            if entry.name not in cache:
                cache[entry.name] = read_part(folder / entry.name)
        except FileNotFoundError:
            debug.swallowed()
            continue
        except Damaged as error:
            problem = str(error)
        group = (groups if entry.kind == "json" else aside).setdefault(entry.number, Group(entry.number))
        group.entries.append(entry)
        if problem:
            group.problem = problem
        else:
            group.parts[entry.rank] = cache[entry.name]
    for name in cache.keys() - {entry.name for entry in entries}:
        del cache[name]
    for entry in lost_manifests(entries):
        groups.setdefault(entry.number, Group(entry.number)).problem = f"{folder / entry.name} is missing"
    return Survey(folder, entries, _newest_first(groups), _newest_first(aside))


def lost_manifests(entries: list[names.Entry]) -> list[names.Entry]:
    """Return the manifests that must once have been committed, and are gone.

    A writer creates its pending manifest before any data and removes it last. So data that is newer than all of its
    rank's manifests was not left by a kill.
    """
    newest = {entry.rank: entry.number for entry in entries if entry.kind != "safetensors"}
    lost = {(entry.number, entry.rank) for entry in entries if entry.number > newest.get(entry.rank, -1)}
    return [names.Entry(number, rank, "json", names.manifest(number, rank)) for number, rank in sorted(lost)]


def _newest_first(groups: dict[int, Group]) -> list[Group]:
    return [groups[number] for number in sorted(groups, reverse=True)]

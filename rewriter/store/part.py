"""One rank's part of a checkpoint, as its manifest describes it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rewriter.store import names, sealed
from rewriter.store.problems import Damaged, read_failure
from rewriter.store.snapshot import DataFile, Extent, StoredSnapshot, StoredTensor


@dataclass
class Part:
    number: int
    rank: int
    ranks: int
    # The first number that the process submitted. It tells the parts of one start from those of an earlier one.
    attempt: int
    time: float
    meta: dict[str, Any]
    snapshots: list[StoredSnapshot]

    @cached_property
    def files(self) -> dict[str, DataFile]:
        return {name: file for snapshot in self.snapshots for name, file in snapshot.files.items()}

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
                "links": [
                    {"id": snapshot.id, "meta": snapshot.meta, "objects": snapshot.objects, "tensors": snapshot.tensors}
                    for snapshot in self.snapshots
                ],
            }
        )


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
        snapshots = [_decode_link(snapshot, files) for snapshot in body["links"]]
        part = Part(body["number"], body["rank"], body["ranks"], body["attempt"], body["time"], body["meta"], snapshots)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is not a checkpoint's manifest") from error
    entry = names.parse(path.name)
    if entry is None or (entry.number, entry.rank) != (part.number, part.rank):
        raise Damaged(f"{path} was renamed: it holds rank {part.rank} of checkpoint {part.number}")
    return part


def _decode_link(body: dict[str, Any], files: dict[str, DataFile]) -> StoredSnapshot:
    tensors = [StoredTensor(name, dtype, tuple(shape), Extent(*place)) for name, dtype, shape, place in body["tensors"]]
    snapshot = StoredSnapshot(body["id"], body["meta"], Extent(*body["objects"]), tensors, {})
    snapshot.files = {extent.file: files[extent.file] for extent in snapshot.extents()}
    return snapshot

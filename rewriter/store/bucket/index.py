"""A run's index: the one object of a run that changes. It lists the run's files, and says who holds the run.

Only rank 0 writes it. Another rank posts what it has uploaded as numbered changes, which every reader applies and
rank 0 folds in. They count only while the index has their epoch, so all ranks of a job that lost the run are fenced.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from rewriter.store import sealed
from rewriter.store.bucket.client import Bucket, Stored, Version
from rewriter.store.problems import Damaged, NewerFormat

VERSION = 1
NAME = "index.json"
CHANGES = "changes"
_CHANGE = re.compile(r"([0-9a-f]+)\.rank(\d+)\.(\d+)\.json")


class Entry(NamedTuple):
    """One file. `key` names its object, below the run's prefix, and `time` is when it was modified, in nanoseconds."""

    key: str
    size: int
    time: int
    text: str | None = None
    """The contents, for a file that is kept in the index itself."""


class Holder(NamedTuple):
    host: str
    machine: str
    """The same for processes that can see one another."""
    process: int
    seconds: float
    """How long the lease lasts without being renewed."""


Delta = Mapping[str, Entry | None]
"""By path in the run's folder. None deletes."""


@dataclass(frozen=True)
class Index:
    epoch: str = ""
    """Drawn anew by each process that takes the lease."""
    serial: int = 0
    """Rises with each write, so that no two have the same ETag."""
    holder: Holder | None = None
    files: Mapping[str, Entry] = field(default_factory=dict)
    applied: Mapping[str, int] = field(default_factory=dict)
    """For each rank, the number of its last change that `files` reflects."""
    version: Version | None = None
    """Of the object that this was read from or written to. None if there is none."""
    time: float = 0.0
    """When that was written, by the bucket's clock."""

    def encode(self) -> bytes:
        body = {name: getattr(self, name) for name in ("epoch", "serial", "holder", "files", "applied")}
        return sealed.seal({"version": VERSION, **body})

    def changed(self, delta: Delta) -> Index:
        return replace(self, files={path: entry for path, entry in {**self.files, **delta}.items() if entry})


def decode(stored: Stored | None, where: str) -> Index:
    if stored is None:
        return Index()
    body = _unseal(stored.data, where)
    holder = body["holder"] and Holder(*body["holder"])
    index = Index(body["epoch"], body["serial"], holder, {}, body["applied"], stored.version, stored.time)
    return index.changed(body["files"])


def read(bucket: Bucket, prefix: str) -> Index:
    """Return what the bucket has of the run at `prefix` now, the other ranks' changes included."""
    index = decode(bucket.get(f"{prefix}/{NAME}"), f"{bucket.url}/{prefix}/{NAME}")
    return with_changes(bucket, prefix, index)[0]


def with_changes(bucket: Bucket, prefix: str, index: Index) -> tuple[Index, list[str]]:
    """Apply the changes that the index lacks. Also return the keys of all that are needless once it is written."""
    spent, fresh = [], {}
    for key, _, _ in bucket.objects(f"{prefix}/{CHANGES}") if index.applied else ():
        if match := _CHANGE.fullmatch(key.rpartition("/")[2]):
            if match[1] == index.epoch and int(match[3]) > index.applied.get(match[2], 0):
                fresh[match[2], int(match[3])] = key
            else:
                spent.append(key)
    order = sorted(fresh)
    for (rank, number), stored in zip(order, bucket.get_all(fresh[each] for each in order), strict=True):
        if stored and number == index.applied.get(rank, 0) + 1:
            delta = _unseal(stored.data, f"{bucket.url}/{fresh[rank, number]}")["files"]
            index = replace(index.changed(delta), applied={**index.applied, rank: number})
            spent.append(fresh[rank, number])
    return index, spent


def post(bucket: Bucket, prefix: str, epoch: str, rank: int, number: int, delta: Delta) -> None:
    key = f"{prefix}/{CHANGES}/{epoch}.rank{rank}.{number}.json"
    bucket.put(key, sealed.seal({"version": VERSION, "files": delta}))


def _unseal(data: bytes, where: str) -> dict[str, Any]:
    try:
        body = sealed.unseal(data, Path(where))
    except Damaged:
        raise Damaged(f"{where} does not match its checksum") from None
    if body["version"] > VERSION:
        raise NewerFormat(f"{where} has version {body['version']}, from a later release; upgrade detrain-rewrite")
    for path in body["files"]:
        if PurePosixPath(path).is_absolute() or ".." in re.split(r"[/\\]", path):
            raise Damaged(f"{where} names a file outside its run")
    return body | {"files": {path: entry and Entry(*entry) for path, entry in body["files"].items()}}

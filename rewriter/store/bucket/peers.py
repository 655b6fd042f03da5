"""Writing once what the ranks replicate, for ranks that have only the bucket between them. See `store.replicas`."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from rewriter import debug
from rewriter.store import names, replicas, sealed
from rewriter.store.bucket import index as indexes
from rewriter.store.bucket.client import BucketError
from rewriter.store.bucket.folder import in_checkpoints, rank_of
from rewriter.store.bucket.lease import is_held
from rewriter.store.bucket.mirror import OFFER, Mirror
from rewriter.store.problems import Damaged
from rewriter.store.snapshot import StoredSnapshot


class BucketPeers(replicas.Peers):
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def offer(self, number: int, ranks: int, attempt: int, digests: Iterable[str] | None) -> None:
        mirror = self._mirror
        if not mirror.is_in_trouble() and any(map(mirror.is_far_from, range(1, ranks))):
            body = {"number": number, "attempt": attempt, "offer": None if digests is None else sorted(digests)}
            with debug.suppress(BucketError):
                mirror.bucket.put(f"{mirror.folder.prefix}/{OFFER}", sealed.seal(body))

    def leader(self, folder: Path, number: int, attempt: int, size: int) -> replicas.Leader:
        if self._mirror.is_far_from(0):
            return _FarLeader(self._mirror, number, attempt, size)
        return super().leader(folder, number, attempt, size)


class _FarLeader(replicas.Leader):
    """Any failure only means that this rank writes everything itself."""

    def __init__(self, mirror: Mirror, number: int, attempt: int, size: int) -> None:
        super().__init__(mirror.folder.path / names.FOLDER, number, attempt, size)
        self._mirror, self._number = mirror, number

    def await_offer(self) -> set[str]:
        with debug.suppress(BucketError, Damaged):
            for _ in self._polls(self._hashing_seconds):
                number, digests = self._read_offer()
                if number == self._number:
                    return set(digests or ())
                if number > self._number:
                    return {extent.digest for snapshot in self.await_snapshots() for extent in snapshot.extents()}
        return set()

    def await_snapshots(self) -> list[StoredSnapshot]:
        bucket, folder = self._mirror.bucket, self._mirror.folder
        with debug.suppress(BucketError, Damaged):
            for _ in self._polls(self._writing_seconds):
                number, digests = self._read_offer()
                index = indexes.decode(bucket.get(f"{folder.prefix}/{indexes.NAME}"), self._mirror.url)
                if f"{names.FOLDER}/{self._committed.name}" in index.files:
                    theirs = [path for path in index.files if in_checkpoints(path) and rank_of(path) == 0]
                    folder.bring({path: index.files[path] for path in theirs if not (folder.path / path).exists()})
                    return self._committed_snapshots()
                if number != self._number or digests is None or not is_held(index, bucket.now()):
                    break
        return []

    def _read_offer(self) -> tuple[int, list[str] | None]:
        stored = self._mirror.bucket.get(f"{self._mirror.folder.prefix}/{OFFER}")
        body = sealed.unseal(stored.data, Path(OFFER)) if stored else {}
        return (body["number"], body["offer"]) if body.get("attempt") == self._attempt else (0, None)

    def _polls(self, seconds: float) -> Iterator[None]:
        deadline, pause = time.monotonic() + seconds, 0.02
        while time.monotonic() < deadline and not self._mirror.is_in_trouble():
            yield
            time.sleep(pause)
            pause = min(pause * 1.5, 1.0)

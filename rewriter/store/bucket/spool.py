"""A bucket's URL and the local folder that stands for it: all its runs, and the notices by which ranks meet."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rewriter import debug, messages
from rewriter.store import names
from rewriter.store.bucket import index as indexes
from rewriter.store.bucket.client import Bucket, BucketError
from rewriter.store.bucket.folder import RECORD, describes, is_finished
from rewriter.store.bucket.mirror import Mirror
from rewriter.store.problems import Damaged, NewerFormat

NOTICES = "notices"
_NOTICE_SECONDS = 86400


class Notice:
    """Rank 0's address, for the other ranks of its launch."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key

    def post(self, data: bytes) -> None:
        self._bucket.patiently(lambda: self._bucket.put(self._key, data))

    def read(self) -> bytes:
        stored = self._bucket.patiently(lambda: self._bucket.get(self._key))
        return stored.data if stored else b""

    def remove(self) -> None:
        with debug.suppress(BucketError):
            self._bucket.delete([self._key])


class Spool:
    """A `view` is a command's temporary copy. It uploads nothing, and does not wait out an outage unless told to."""

    def __init__(self, url: str, folder: Path, *, lease_seconds: float, patience: float, view: bool) -> None:
        self.url, self.folder, self.view = url, folder, view
        self.bucket = Bucket(url, timeout=min(max(lease_seconds / 3, 2.0), 20.0), patience=patience)
        self.lease_seconds = lease_seconds
        self._mirrors: dict[str, Mirror] = {}
        self._unreadable: set[str] = set()

    def mirror(self, name: str) -> Mirror:
        if name not in self._mirrors:
            path = self.folder / names.RUNS / name
            self._mirrors[name] = Mirror(self.bucket, path, lease_seconds=self.lease_seconds, view=self.view)
        return self._mirrors[name]

    def notice(self, name: str) -> Notice:
        return Notice(self.bucket, f"{NOTICES}/{name}")

    def refresh(self, only: str | None = None) -> None:
        """Make the folder list the bucket's runs, or one of them. No tensor is downloaded."""
        self.bucket.patiently(lambda: self._refresh(only))

    def _refresh(self, only: str | None) -> None:
        here = [path.name for path in (self.folder / names.RUNS).glob("*")]
        found = [only] if only else sorted({*filter(names.RUN.fullmatch, self.bucket.folders(names.RUNS)), *here})
        mirrors = [mirror for mirror in map(self.mirror, found) if not mirror.is_open]
        if len(mirrors) < 2:
            list(map(self._update, mirrors))
            return
        with ThreadPoolExecutor(8, "detrain-list") as pool:
            list(pool.map(self._update, mirrors))

    def _update(self, mirror: Mirror) -> None:
        try:
            index = indexes.read(self.bucket, mirror.folder.prefix)
        except (Damaged, NewerFormat) as error:
            debug.swallowed()
            if mirror.folder.path.name not in self._unreadable:
                self._unreadable.add(mirror.folder.path.name)
                messages.say(f"warning: {error}; that run is left alone [damaged]")
            return
        if index.version is None:
            mirror.discard()
            return
        text = index.files[RECORD].text if RECORD in index.files else None
        # Of the finished runs, which may be hundreds, a start needs only the records.
        wanted: Callable[[str], bool] = describes
        if text and is_finished(text.encode()) and not (self.view or mirror.folder.path.exists()):
            wanted = RECORD.__eq__
        mirror.update(wanted, index)

    def sweep(self, *, really: bool) -> int:
        """Delete what belongs to no run that can be listed, and return its size."""
        old = [each for each in self.bucket.objects(NOTICES) if each.time < self.bucket.now() - _NOTICE_SECONDS]
        size = sum(each.size for each in old)
        if really:
            self.bucket.delete(each.key for each in old)
        for mirror in self._mirrors.values():
            if mirror.index.version and not mirror.index.files and (not really or mirror.hold()):
                debug.log(f"{mirror.url} has no record: its start, or its removal, was cut short")
                size += 0 if mirror.is_live() else mirror.clear_abandoned(really=really)[1]
                mirror.close()
        return size

    def close(self) -> None:
        for mirror in self._mirrors.values():
            mirror.close()
        self.bucket.close()

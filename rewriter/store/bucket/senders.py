"""Uploading what is new in a run's folder, and committing it: data first, and the list of it last."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from rewriter import debug
from rewriter.store import disk, locks, names
from rewriter.store.bucket import index as indexes
from rewriter.store.bucket.client import BucketError, Transfer
from rewriter.store.bucket.folder import (
    RECORD,
    Folder,
    in_checkpoints,
    is_finished,
    is_users,
    rank_of,
)
from rewriter.store.bucket.index import Entry, Index
from rewriter.store.bucket.lease import Fenced, Lease

OBJECTS = "objects"


class Sender:
    """What uploading is for any rank. Each has the files that bear its number, and rank 0 has the rest."""

    def __init__(self, folder: Folder, rank: int, stored: Mapping[str, Entry]) -> None:
        self.folder, self.rank, self.stored = folder, rank, stored
        self.doomed: set[str] = set()
        self._uploaded: dict[str, Entry] = {}
        """Objects that await their commit. After a failure they are not sent again."""
        self._sentinel = folder.path / f"rank{rank}.spool.tmp"

    def push(self) -> None:
        raise NotImplementedError

    def renew(self) -> None:
        raise NotImplementedError

    def leave(self) -> None:
        disk.remove(self._sentinel)

    def is_ours(self, path: str) -> bool:
        return rank_of(path) == self.rank

    def mark_folder(self) -> None:
        """Leave a file whose absence tells that the folder was deleted, rather than its files one by one."""
        disk.make_folder(self.folder.path)
        disk.write(self._sentinel, b"", durable=False)

    def _upload_news(self, stored: Mapping[str, Entry]) -> dict[str, Entry | None]:
        """Upload what is new in the folder, and return the change that would commit it."""
        folder = self.folder
        gone = [path for path in stored if self.is_ours(path) and not (in_checkpoints(path) or is_users(path))]
        gone = [path for path in gone if not (folder.path / path).exists()]
        if not self._sentinel.exists():
            debug.log(f"{folder.path} has been deleted under us, so its files are fetched again")
            folder.bring({path: stored[path] for path in gone})
            self.mark_folder()
            gone = []
        with_users = self.rank == 0 and is_finished((folder.path / RECORD).read_bytes())
        news = folder.news(stored, lambda path: self.is_ours(path) and (with_users or not is_users(path)))
        self._uploaded = {
            path: entry
            for path, entry in self._uploaded.items()
            if path in news and (entry.size, entry.time) == (news[path].st_size, news[path].st_mtime_ns)
        }
        waiting = {}
        for path in news.keys() - self._uploaded.keys():
            entry = Entry(_key_for(path), news[path].st_size, news[path].st_mtime_ns)
            if path == RECORD:
                self._uploaded[path] = entry._replace(text=(folder.path / path).read_bytes().decode())
            else:
                waiting[Transfer(f"{folder.prefix}/{entry.key}", folder.path / path, entry.size)] = {path: entry}
        folder.bucket.upload(list(waiting), lambda transfer: self._uploaded.update(waiting[transfer]))
        # Retention takes a manifest before its data. So if the manifest is still here, all of that was uploaded.
        delta = {path: entry for path, entry in self._uploaded.items() if (folder.path / path).exists()}
        if delta:
            self._note(stored, delta)
        return {**dict.fromkeys(gone), **delta}

    def _note(self, stored: Mapping[str, Entry], uploaded: Mapping[str, Entry]) -> None:
        here = {path: entry for path, entry in stored.items() if self.is_ours(path) or in_checkpoints(path)}
        self.folder.note(self.rank, here, uploaded)


class LeadSender(Sender):
    """Rank 0. It alone writes the index, and deletes an object only after a write that no longer lists it."""

    def __init__(self, folder: Folder, lease: Lease, *, uploads: bool) -> None:
        super().__init__(folder, 0, lease.index.files)
        self.lease, self._uploads = lease, uploads
        self._keys = {entry.key for entry in self.stored.values()}
        """Of all the objects that may exist."""

    def is_ours(self, path: str) -> bool:
        return str(rank_of(path)) not in self.lease.index.applied

    def admit(self, ranks: int) -> None:
        others = {str(rank): 0 for rank in range(1, ranks)}
        self.lease.write(lambda index: replace(index, applied={**others, **index.applied}))

    def renew(self) -> None:
        self.lease.write()

    def push(self) -> None:
        folder, before = self.folder, self.lease.index
        merged, spent = indexes.with_changes(folder.bucket, folder.prefix, before)
        self._keys.update(entry.key for entry in merged.files.values())
        absent = {path for path in merged.files if in_checkpoints(path) and not (folder.path / path).exists()}
        doomed = set(self.doomed)  # Only now: a file is named here before it goes.
        doomed.update(
            path for path in absent if (folder.path / path).with_suffix(".aside").exists() and ".json" in path
        )
        folder.bring({path: merged.files[path] for path in absent - doomed})
        if self._uploads:
            delta = self._upload_news(merged.files)
        else:
            delta = dict.fromkeys(path for path in merged.files if not (folder.path / path).exists())
        self._keys.update(entry.key for entry in delta.values() if entry)
        files = merged.changed(delta | dict.fromkeys(doomed)).files
        if files != before.files or merged.applied != before.applied:
            self.lease.write(lambda index: replace(index, files=files, applied={**index.applied, **merged.applied}))
            debug.log(f"committed {len(delta)} changed files of {folder.prefix}, and dropped {len(doomed)}")
        if files != self.stored:
            self.stored = files
            self._note(files, {})
        self.doomed -= doomed
        self._uploaded = {}
        surplus = self._keys - {entry.key for entry in files.values()}
        with debug.suppress(*([BucketError] if self._uploads else [])):  # The next push tries again.
            folder.bucket.delete([*(f"{folder.prefix}/{key}" for key in surplus), *spent])
            self._keys -= surplus

    def leave(self) -> None:
        super().leave()
        if self._uploads or self.stored:
            self.lease.release()
        else:
            self.folder.bucket.delete([f"{self.folder.prefix}/{indexes.NAME}"])


class RankSender(Sender):
    """Any other rank. It posts changes, and follows what rank 0 prunes."""

    def __init__(self, folder: Folder, index: Index, rank: int) -> None:
        super().__init__(folder, rank, index.files)
        self._epoch = index.epoch
        self._own = {path: entry for path, entry in index.files.items() if self.is_ours(path)}
        self._number = index.applied.get(str(rank), 0)
        self._posted_in: dict[str, int] = {}
        self._unsent: indexes.Delta = {}

    def renew(self) -> None:
        self._read_index()

    def push(self) -> None:
        self._post()  # It may have arrived although it failed, so it must be sent again as it was.
        doomed = set(self.doomed)
        self._unsent = self._upload_news(self._own) | dict.fromkeys(doomed & self._own.keys())
        self.doomed -= doomed
        self._post()
        self._follow(self._read_index())

    def _post(self) -> None:
        if not self._unsent:
            return
        indexes.post(self.folder.bucket, self.folder.prefix, self._epoch, self.rank, self._number + 1, self._unsent)
        self._number += 1
        self._posted_in.update(dict.fromkeys(self._unsent, self._number))
        self._own = {path: entry for path, entry in {**self._own, **self._unsent}.items() if entry}
        self._unsent, self._uploaded = {}, {}
        self._note(self._own, {})

    def _follow(self, index: Index) -> None:
        applied = index.applied.get(str(self.rank), 0)
        pruned = {path for path in self._own if path not in index.files and self._posted_in.get(path, 0) <= applied}
        self._own = {path: entry for path, entry in self._own.items() if path not in pruned}
        self._posted_in = {path: number for path, number in self._posted_in.items() if number > applied}
        self.stored = {**index.files, **self._own}
        home = self.folder.path
        if locks.is_held(home, 0):
            return
        # Another rank here may have seen a later index than this one.
        listed = (names.parse(path.rpartition("/")[2]) for path in index.files if in_checkpoints(path))
        newest = max((entry.number for entry in listed if entry and entry.rank == 0), default=0)
        for entry in sorted(names.scan(home / names.FOLDER), key=lambda entry: entry.kind == "safetensors"):
            path = f"{names.FOLDER}/{entry.name}"
            is_a_copy = entry.number < newest and not locks.is_held(home, entry.rank)
            if path in pruned or (is_a_copy and path not in index.files):
                disk.remove(home / path)

    def _read_index(self) -> Index:
        url = f"{self.folder.bucket.url}/{self.folder.prefix}"
        index = indexes.decode(self.folder.bucket.get(f"{self.folder.prefix}/{indexes.NAME}"), url)
        if index.epoch != self._epoch:
            raise Fenced(url, index)
        return index


def _key_for(path: str) -> str:
    """The script's logs and models keep their names. No other key is used twice, so a late request harms nothing."""
    if is_users(path):
        return re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", "_", path)
    return f"{OBJECTS}/{disk.token()}.{re.sub(r'[^A-Za-z0-9_.-]', '_', path.rpartition('/')[2])}"

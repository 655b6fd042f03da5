"""Keeping one run's folder and its place in the bucket alike: for a reader, for rank 0, and for the other ranks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from rewriter import debug, messages
from rewriter.store import disk, locks, names
from rewriter.store.bucket import index as indexes
from rewriter.store.bucket.client import Bucket, BucketError
from rewriter.store.bucket.folder import RECORD, Folder, describes, is_data, is_finished, is_users
from rewriter.store.bucket.index import Entry, Index
from rewriter.store.bucket.lease import RENEWALS, Fenced, Lease, is_held
from rewriter.store.bucket.senders import OBJECTS, LeadSender, RankSender, Sender
from rewriter.store.bucket.uploader import Uploader
from rewriter.store.manifests import Group, Survey
from rewriter.store.tensorfile import is_stub
from rewriter.workspace.lock import locked

OFFER = "offer.json"
_MOST_UNSENT = 2
"""How many of its checkpoints a rank keeps for a bucket that is out of reach."""


class Mirror:
    """Until `hold` or `join` it only reads. A `view` is a command's own copy, in which any file may be a stub."""

    def __init__(self, bucket: Bucket, path: Path, *, lease_seconds: float, view: bool) -> None:
        self.bucket, self.folder, self.view = bucket, Folder(bucket, path), view
        self.url = f"{bucket.url}/{self.folder.prefix}"
        self.index = Index()
        """What the bucket had when we last looked."""
        self._lease_seconds = lease_seconds
        self._process = os.getpid()
        self._sender: Sender | None = None
        self._uploader: Uploader | None = None
        self._is_described = False

    # Reading.

    def update(self, wanted: Callable[[str], bool] = describes, found: Index | None = None) -> None:
        """Copy from the bucket, unless a process of this machine is using the folder. `found` was read just now."""
        with locked(self.folder.notes):
            for _ in range(3):
                self.index = found or self._read()
                if self._is_in_use() or not self.index.version:
                    break
                if self._pull(wanted):
                    self._evict_if_finished()
                    break
                found = None
        self._is_described |= wanted is describes

    def describe(self) -> None:
        """Have the manifests and events at hand."""
        if not (self._is_described or self._sender):
            self.bucket.patiently(self.update)

    def fetch(self, files: Iterable[Path], *, again: bool = False) -> bool:
        """Download the data files that are stubs, or with `again` all. Return whether any was here before."""
        if not (self.view or self._sender):  # A branch starts from this run, and needs its other files too.
            self.bucket.patiently(lambda: self.update(_is_not_users))
        stored = self._stored()
        with locked(self.folder.notes):
            paths = [path for file in files if is_data(path := self._relative(file)) and path in stored]

            def stubs() -> dict[str, Entry]:
                return {path: stored[path] for path in paths if is_stub(self.folder.path / path)}

            were_here = len(stubs()) < len(paths)
            for path in paths if again else ():
                self.folder.stub(path, stored[path])
            debug.log(f"fetching {len(stubs())} of {len(paths)} data files from {self.url}")
            for path in self.bucket.patiently(lambda: self.folder.fetch(stubs())):
                disk.remove(self.folder.path / path)
        return were_here

    def is_live(self) -> bool:
        return not self._sender and is_held(self.index, self.bucket.now())

    def has(self, group: Group) -> bool:
        """Tell whether the index lists all of a checkpoint."""
        stored = self._stored()
        return all(f"{names.FOLDER}/{name}" in stored for name in (*group.files, *(e.name for e in group.entries)))

    def is_intact(self, group: Group) -> bool:
        """Tell whether the objects of a checkpoint are there, and of the right size. Nothing is downloaded."""
        listed = self.bucket.patiently(lambda: self.bucket.objects(f"{self.folder.prefix}/{OBJECTS}"))
        sizes = {key: size for key, size, _ in listed}
        stored = self._stored()
        return all(
            sizes.get(f"{self.folder.prefix}/{stored[path].key}") == stored[path].size
            if path in stored
            else (self.folder.path / path).exists()  # It has yet to be uploaded.
            for path in (f"{names.FOLDER}/{name}" for name in group.files)
        )

    # Taking part in the run.

    @property
    def is_open(self) -> bool:
        return self._sender is not None

    def hold(self, *, briefly: bool = False) -> bool:
        """Take the lease as rank 0, and bring the folder up to date. False if a live process has the run."""
        lease = Lease(self.bucket, self.folder.prefix, self._lease_seconds)
        if not self.bucket.patiently(lambda: lease.take(wait=not (briefly or self.view))):
            return False
        self.index = lease.index
        self._open(LeadSender(self.folder, lease, uploads=not self.view), threads=not (briefly or self.view))
        return True

    def share(self, ranks: int) -> str:
        """Let the other ranks in, once the bucket has what rank 0 did to the run. Return the epoch to `join`."""
        holder = self._sender
        assert isinstance(holder, LeadSender)
        self.bucket.patiently(lambda: self.flush(insist=True))
        self.bucket.patiently(lambda: holder.admit(ranks))
        return holder.lease.index.epoch

    def join(self, rank: int, epoch: str) -> None:
        self.index = self.bucket.patiently(self._read)
        if self.index.epoch != epoch:
            raise Fenced(self.url, self.index)
        self._open(RankSender(self.folder, self.index, rank), threads=True)

    def check(self) -> None:
        """Raise `Fenced` if it is known that the run has been taken over."""
        if self._uploader:
            self._uploader.check()

    def flush(self, *, insist: bool = False) -> None:
        """Return once the bucket has what the folder holds now. If that fails, it is tried again in the background."""
        if self._uploader:
            self._uploader.flush(insist=insist)
        elif self._sender:
            self._sender.push()

    def removing(self, entries: Iterable[names.Entry]) -> None:
        """Let these checkpoint files go from the bucket too. One that merely vanishes from the spool stays there."""
        if self._sender:
            self._sender.doomed.update([f"{names.FOLDER}/{entry.name}" for entry in entries])

    def shrink(self, found: Survey) -> None:
        """Bound the spool: only the newest checkpoint's data stays, and what has yet to be uploaded."""
        assert self._sender
        rank, stored = self._sender.rank, self._stored()
        newest = {each: part for group in reversed(found.groups) for each, part in group.parts.items()}
        needed = {name for part in newest.values() for name in part.files}
        self.folder.evict(stored, needed)
        if self.is_far_from(0):  # Else rank 0 prunes this folder.
            unsent = [each for each in found.entries if f"{names.FOLDER}/{each.name}" not in stored]
            _drop_oldest(found, [each for each in unsent if each.rank == rank])

    def is_far_from(self, rank: int) -> bool:
        """Tell whether a rank of this job writes to another spool."""
        return not locks.is_held(self.folder.path, rank)

    def is_in_trouble(self) -> bool:
        return bool(self._uploader and self._uploader.trouble)

    def close(self) -> None:
        """Upload what is left, waiting out an outage for a while, and give up the lease. Only a view raises."""
        if self._sender is None or os.getpid() != self._process:
            return
        try:
            self.bucket.patiently(lambda: self.flush(insist=True))
            if self._uploader:
                self._uploader.stop()
            self._sender.leave()
            self._evict_if_finished()
        except (BucketError, OSError) as error:
            if self.view:
                raise
            stays = "" if isinstance(error, Fenced) else f"; what it lacks stays in {self.folder.path}"
            messages.say(f"warning: {error}{stays} [save-failed]")
        finally:
            if self._uploader:
                self._uploader.stop()
            self.index = replace(self.index, holder=None, files=self._stored())
            self._sender = self._uploader = None

    # Pruning.

    def clear_abandoned(self, *, really: bool) -> tuple[int, int]:
        """Delete the uploads that were never completed or committed. Return their number, and their known size."""
        prefix, listed = f"{self.folder.prefix}/", {entry.key for entry in self._stored().values()}
        ours = (f"{OBJECTS}/", f"{indexes.CHANGES}/", OFFER)
        found = {each.key.removeprefix(prefix): each for each in self.bucket.objects(self.folder.prefix)}
        strays = [each for key, each in found.items() if key.startswith(ours) and key not in listed]
        if really:
            self.bucket.delete(each.key for each in strays)
        count = sum(f"/{OBJECTS}/" in each.key for each in strays)
        try:
            count += self.bucket.abort_uploads(self.folder.prefix, really=really)
        except BucketError as error:
            messages.say(f"warning: incomplete multipart uploads may remain: {error}")
        return count, sum(each.size for each in strays)

    def discard(self) -> None:
        """The bucket does not have the run. If it once had, the folder goes too."""
        if self.folder.was_synced():
            with locked(self.folder.notes):
                if not self._is_in_use():
                    self.folder.discard()

    def _evict_if_finished(self) -> None:
        with debug.suppress(FileNotFoundError):
            if is_finished((self.folder.path / RECORD).read_bytes()):
                self.folder.evict(self._stored())

    def _open(self, sender: Sender, *, threads: bool) -> None:
        self._sender = sender
        if threads:
            self._uploader = Uploader(sender.push, sender.renew, self._lease_seconds / RENEWALS, self.url)
            self._uploader.start_renewing()
        try:
            with locked(self.folder.notes):
                # The ranks of one machine share the folder, and only the first brings it up to date.
                marker = self.folder.notes / "epoch"
                if not (marker.exists() and marker.read_text() == self.index.epoch):
                    wanted = describes if self.view else _is_not_users
                    self.bucket.patiently(lambda: self._pull(wanted, exact=sender.rank > 0))
                    disk.replace(marker, self.index.epoch.encode())
            if not self.view:
                sender.mark_folder()
        except BaseException:
            if self._uploader:
                self._uploader.stop()
            self._sender = self._uploader = None
            raise
        if self._uploader:
            self._uploader.start_pushing()

    def _pull(self, wanted: Callable[[str], bool], *, exact: bool = False) -> bool:
        is_whole = self.folder.pull(self.index, wanted, exact=exact)
        for path, entry in self.index.files.items() if self.view else ():
            if not (wanted(path) or (self.folder.path / path).exists()):
                self.folder.stub(path, entry)
        return is_whole

    def _read(self) -> Index:
        return indexes.read(self.bucket, self.folder.prefix)

    def _stored(self) -> Mapping[str, Entry]:
        return self._sender.stored if self._sender else self.index.files

    def _is_in_use(self) -> bool:
        return any(locks.is_held(self.folder.path, rank) for rank in locks.ranks_seen(self.folder.path))

    def _relative(self, file: Path) -> str:
        return file.relative_to(self.folder.path).as_posix()


def _is_not_users(path: str) -> bool:
    """The script's logs and models come back with its other outputs, as of the checkpoint."""
    return not is_users(path)


def _drop_oldest(found: Survey, unsent: list[names.Entry]) -> None:
    old = [entry for entry in unsent if entry.kind == "json"][:-_MOST_UNSENT]
    gone = {(entry.number, entry.rank) for entry in old}
    parts = [part for group in found.groups for part in group.parts.values() if (part.number, part.rank) not in gone]
    needed = {name for part in parts for name in part.files}
    for entry in (*old, *(each for each in unsent if each.kind == "safetensors" and each.name not in needed)):
        disk.remove(found.folder / entry.name)

"""A run's folder in the spool, as a copy of what the bucket has: bringing it up to date, and finding what is new in it.

A data file that only the bucket has is a *stub* here: a sparse file of the right size. So listing, retention and the
sharing of unchanged tensors work on the folder as on any other, and only loading has to fetch.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path

from rewriter import debug
from rewriter.store import disk, locks, names, sealed
from rewriter.store.bucket.client import Bucket, Transfer
from rewriter.store.bucket.index import Entry, Index
from rewriter.store.manifests import survey
from rewriter.store.names import JOURNAL, RECORD_NAMES, USERS_FOLDERS
from rewriter.store.tensorfile import is_stub

RECORD = RECORD_NAMES[0]
_CHECKPOINTS = f"{names.FOLDER}/"
_USERS = tuple(f"{name}/" for name in USERS_FOLDERS)
_RANK = re.compile(r"(?:^|[/.])rank(\d+)(?=$|[/.-])")


def in_checkpoints(path: str) -> bool:
    return path.startswith(_CHECKPOINTS)


def is_data(path: str) -> bool:
    return in_checkpoints(path) and path.endswith(".safetensors")


def is_users(path: str) -> bool:
    return path.startswith(_USERS)


def describes(path: str) -> bool:
    """Tell whether listing runs, or choosing among them, needs the file."""
    return in_checkpoints(path) or path == "events.jsonl" or (path.endswith(".json") and not is_users(path))


def is_finished(record: bytes) -> bool:
    return bool(sealed.loose(record).get("record", {}).get("state") == "finished")


def rank_of(path: str) -> int:
    match = None if is_users(path) else _RANK.search(path)
    return int(match[1]) if match else 0


class Folder:
    """Beside it, in `notes`, we remember the objects that came from this copy or went into it.

    By them a file that has moved on here since its upload is told from one that another machine has replaced.
    """

    def __init__(self, bucket: Bucket, path: Path) -> None:
        self.bucket, self.path = bucket, path
        self.prefix = f"{path.parent.name}/{path.name}"
        self.notes = path.parent.parent / "synced" / path.name

    def pull(self, index: Index, wanted: Callable[[str], bool], *, exact: bool = False) -> bool:
        """Bring the wanted files up to date. Return False if an object had gone, as happens while a run is live.

        Checkpoints that were never uploaded stay, unless another machine has gone on with the run, or `exact`.
        """
        known = self._read_notes()
        foreign = {
            path for path, entry in index.files.items() if all(entry.key != was.key for was, _ in known.get(path, ()))
        }
        exact = exact or any(path == RECORD or in_checkpoints(path) for path in foreign)
        for path, status in sorted(self._walk(), key=lambda each: is_data(each[0])):
            if path in index.files:
                continue
            was_removed = any(
                is_committed and (in_checkpoints(path) or _is_like(was, status))
                for was, is_committed in known.pop(path, ())
            )
            if was_removed or (exact and path.startswith((_CHECKPOINTS, "outputs/"))):
                debug.log(f"removing {path} from the spool: the bucket's {self.prefix} has gone on without it")
                self._remove(path)
        stale = {
            path: entry
            for path, entry in index.files.items()
            if wanted(path) and (path in foreign or not (self.path / path).exists())
        }
        missing = self.bring(stale)
        for path, entry in index.files.items():
            if path not in missing and (path in stale or path not in foreign):
                known[path] = [(entry, True)]
        self._replace_notes({path: each for path, each in known.items() if (self.path / path).exists()})
        return not missing

    def bring(self, files: Mapping[str, Entry]) -> set[str]:
        """Put the files in place, with stubs for data. Return those whose objects have gone."""
        missing = self.fetch({path: entry for path, entry in files.items() if not is_data(path)})
        for path in filter(is_data, files):
            if disk.size_of(self.path / path) != files[path].size:
                self.stub(path, files[path])
        return missing

    def fetch(self, files: Mapping[str, Entry]) -> set[str]:
        """Download the files, each all or nothing. Return those whose objects have gone."""
        waiting: dict[Transfer, str] = {}

        def arrived(transfer: Transfer) -> None:
            path = waiting.pop(transfer)
            with open(transfer.path, "r+b") as file:  # Half a file would later pass for one that has changed here.
                disk.sync(file.fileno())
            _put_in_place(transfer.path, self.path / path, files[path])

        try:
            for path, entry in files.items():
                if entry.text is None:
                    waiting[Transfer(f"{self.prefix}/{entry.key}", self._beside(path), entry.size)] = path
                    continue
                for name in reversed(RECORD_NAMES):
                    disk.write(partial := self._beside(name), entry.text.encode())
                    _put_in_place(partial, self.path / name, entry)
            self.bucket.download(list(waiting), arrived)
        finally:
            for transfer in waiting:
                disk.remove(transfer.path)
        return set(waiting.values())

    def stub(self, path: str, entry: Entry) -> None:
        os.truncate(partial := self._beside(path), entry.size)
        _put_in_place(partial, self.path / path, entry)

    def evict(self, stored: Mapping[str, Entry], needed: Container[str] = ()) -> None:
        """Make stubs of the data files that the bucket has, but for those with the `needed` names."""
        for entry in names.scan(self.path / names.FOLDER):
            path = _CHECKPOINTS + entry.name
            if is_data(path) and path in stored and entry.name not in needed and not is_stub(self.path / path):
                with debug.suppress(OSError):  # Windows refuses while it is mapped.
                    self.stub(path, stored[path])

    def news(self, stored: Mapping[str, Entry], is_ours: Callable[[str], bool]) -> dict[str, os.stat_result]:
        """Return our files that are not as `stored` has them. Of data, only what a manifest needs counts."""
        # Manifests first: all that one needs was written before it.
        found = survey(self.path / names.FOLDER)
        needed = {
            _CHECKPOINTS + name
            for group in (*found.groups, *found.aside)
            for name in (*group.files, *(entry.name for entry in group.entries))
        }
        return {
            path: status
            for path, status in self._walk()
            if is_ours(path)
            and (
                path in needed and path not in stored and not (is_data(path) and is_stub(self.path / path))
                if in_checkpoints(path)
                else not _is_like(stored.get(path), status)
            )
        }

    def note(self, rank: int, committed: Mapping[str, Entry], uploaded: Mapping[str, Entry]) -> None:
        """Call this before a commit too, since a kill may hide whether that arrived."""
        rows = [[path, entry[:3], True] for path, entry in committed.items()]
        rows += [[path, entry[:3], False] for path, entry in uploaded.items()]
        self._write_notes(f"rank{rank}.json", rows)

    def was_synced(self) -> bool:
        return bool(self._read_notes())

    def discard(self) -> None:
        """The bucket no longer has the run. What may be the only copy of a user's file is set aside."""
        self.pull(Index(), describes)
        if (self.path / RECORD).exists():  # It was changed here and never uploaded, so this copy is all there is.
            for path in [path for path, _ in self._walk() if is_data(path) and is_stub(self.path / path)]:
                self._remove(path)
        elif any(any(self.path.glob(each)) for each in (f"{JOURNAL}/*/aside/*", *(f"{name}*" for name in _USERS))):
            self.path.rename(self.path.parent.parent / f"set-aside-{self.path.name}-{disk.token()}")
        else:
            shutil.rmtree(self.path, ignore_errors=True)
        for file in (*self.notes.glob("*.json"), self.notes / "epoch"):
            disk.remove(file)

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the files that may travel. The journal does not: it tells of one machine's disk."""
        for home, folders, files in os.walk(self.path):
            if home == str(self.path):
                folders[:] = [name for name in folders if not name.startswith(JOURNAL)]
                files = [name for name in files if name != RECORD_NAMES[1] and not locks.LOCK_NAME.fullmatch(name)]
            for name in files:
                with debug.suppress(FileNotFoundError):
                    status = os.lstat(os.path.join(home, name))
                    if stat.S_ISREG(status.st_mode) and not name.endswith(".tmp"):
                        yield Path(home, name).relative_to(self.path).as_posix(), status

    def _remove(self, path: str) -> None:
        for name in RECORD_NAMES if path == RECORD else [path]:
            disk.remove(self.path / name)

    def _beside(self, path: str) -> Path:
        """Make an empty file that can be renamed to `path`. The next `pull` clears any that a kill leaves."""
        disk.make_folder((self.path / path).parent)
        disk.make_folder(self.notes)
        os.close(disk.create(partial := self.notes / f"{disk.token()}.tmp"))
        return partial

    def _read_notes(self) -> dict[str, list[tuple[Entry, bool]]]:
        known: dict[str, list[tuple[Entry, bool]]] = {}
        for file in self.notes.glob("*.json"):
            with debug.suppress(OSError, ValueError, TypeError):
                for path, entry, is_committed in json.loads(file.read_bytes()):
                    known.setdefault(path, []).append((Entry(*entry), is_committed))
        return known

    def _replace_notes(self, known: Mapping[str, Iterable[tuple[Entry, bool]]]) -> None:
        rows = [[path, entry[:3], is_committed] for path, each in known.items() for entry, is_committed in each]
        self._write_notes("pulled.json", rows)
        for file in (*self.notes.glob("rank*.json"), *self.notes.glob("*.tmp")):
            disk.remove(file)

    def _write_notes(self, name: str, rows: object) -> None:
        disk.make_folder(self.notes)
        disk.replace(self.notes / name, json.dumps(rows).encode())


def _is_like(entry: Entry | None, status: os.stat_result) -> bool:
    return entry is not None and (entry.size, entry.time) == (status.st_size, status.st_mtime_ns)


def _put_in_place(partial: Path, path: Path, entry: Entry) -> None:
    os.utime(partial, ns=(entry.time, entry.time))
    os.replace(partial, path)

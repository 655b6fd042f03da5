"""What one process has done to the script's files: tables in memory, and a log that outlasts a kill."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.outputs import migration
from rewriter.outputs.contents import Content
from rewriter.store import disk

FORMAT = 2
JOURNAL = "journal"
LOG = "log.jsonl"
AWAY = "away"
"""An empty file which tells other processes, without their reading the log, that files may be out of their places."""
REPLAYED = "replayed"
"""A note in the copy of a journal that a replay uses. What others have written since is not at stake there."""
ORIGIN = 0
"""The mark that stands for the files as they were before the run."""

# How a file may have changed since it was last looked at.
GROWING, ANYHOW = "growing", "anyhow"
# Why a backup that no mark needs is kept.
REDONE = "redone"
"""The run wrote it after its checkpoint, and a resume took it back."""
OWED = "owed"
"""A resume took it back, but it may not be the run's. It returns unless the run writes that path again."""
THEIRS = "theirs"
"""Somebody else wrote it."""
PASSING = "passing"
"""Another process wrote it while this one ran. It goes once no checkpoint of any rank or run can need it."""

_SLACK = 1 << 20


class Record(NamedTuple):
    """The history of one path. Times are in nanoseconds."""

    origin: Content | None
    """What it held when the run first touched it."""
    last: Content | None
    """What it held when the run last looked."""
    coming: Content | None = None
    """What a rename, or a roll-back, is about to put there."""
    busy: str = ""
    limit: int | None = None
    """For a growing file, the size that the run's own writes account for, if they are counted."""
    tail: int | None = None
    """The CRC of those writes."""
    site: str = ""
    """The stage, functions and kind of call that first touched it."""
    entered: int = 0
    changed: int = 0
    settled: int = 0
    """Up to when the changes of other runs have been dealt with."""
    foreign: int = -1
    """Somebody else changed it after this mark, so it is not rolled back to this one or to any before."""
    updated: bool = False
    """The run has built on what somebody else wrote there, by reading it first or by adding to it."""
    appended: bool = False
    unseen: bool = False
    """No call of ours announced it. It turned up in an output folder, so it is only probably the run's."""
    cached: bool = False
    """It is a download, or is named as a cache."""
    in_steps: bool = False
    """Training has changed it, or held it open."""
    linked: int = 0
    """Its inode, if it had other names before the run."""


class Change(NamedTuple):
    content: Content | None
    time: int
    """Orders the changes that several ranks have made to one path."""


class Mark(NamedTuple):
    """The files at one snapshot of a checkpoint, as a difference from an earlier mark."""

    parent: int
    time: int
    changes: dict[str, Change]


class Kept(NamedTuple):
    path: str
    content: Content
    why: str
    time: int
    written_again: bool = False


def journal_folder(run: Path, rank: int) -> Path:
    return run / JOURNAL / f"rank{rank}"


def notes_in(lines: list[list[Any]]) -> dict[str, Any]:
    return {key: value for table, key, value in lines if table == "note"}


def write_log(folder: Path, lines: list[list[Any]]) -> int:
    """Replace a journal's log, durably. Return its size."""
    disk.replace(folder / LOG, data := b"".join(map(_line, lines)))
    disk.sync_folder(folder)
    return len(data)


class Journal:
    """Paths inside the project are written relative to it, so that a copy of it never touches the original's files.

    A write to the log that fails raises nothing. The tables go on in memory, and `check` writes them all again.
    """

    def __init__(self, folder: Path, root: Path) -> None:
        self.folder, self.run, self.rank = folder, folder.parent.parent, int(folder.name.removeprefix("rank"))
        self.root = os.path.join(os.path.realpath(root), "")
        self.records: dict[str, Record] = {}
        self.marks: dict[int, Mark] = {}
        self.found: dict[str, Content | None] = {}
        """While a resume has files out of their places, what each path held before it began."""
        self.kept: dict[str, Kept] = {}
        self.folders: dict[str, tuple[str, list[str]]] = {}
        """The folders that the run uses, each with how it does, and the names that it held at first."""
        self.notes: dict[str, Any] = {}
        self.last_mark = ORIGIN
        self.is_stale = False
        self._descriptor: int | None = None
        self._size = self._compact_size = 0
        self._load()
        self.is_copy = bool(self.records) and self.notes.get("inode") != folder.stat().st_ino
        """The project has been copied since, so the times of its files may have changed."""

    def put(self, table: str, key: Any, value: Any) -> None:
        """Set one row of a table, or with None delete it."""
        line = [table, self.shorten(key) if table in _BY_PATH else key, value]
        if not self.is_stale and (self._descriptor is None or self._size > 2 * self._compact_size + _SLACK):
            with debug.suppress(OSError):
                self._rewrite()
        if not self.is_stale and self._descriptor is not None:
            try:
                if table == "found" and not self.found:
                    disk.write(self.folder / AWAY, b"")
                disk.write_all(self._descriptor, data := _line(line))
                self._size += len(data)
            except OSError:
                debug.swallowed()
                self.is_stale = True
        self._apply(*line)

    def change(self, path: str, **fields: Any) -> None:
        if (record := self.records[path]._replace(**fields)) != self.records[path]:
            self.put("record", path, record)

    def note(self, name: str, value: Any) -> None:
        if self.notes.get(name) != value:
            self.put("note", name, value)

    def add_mark(self, parent: int, time: int, changes: dict[str, Change]) -> int:
        self.put("mark", self.last_mark + 1, [parent, time, {self.shorten(p): each for p, each in changes.items()}])
        return self.last_mark

    def manifest(self, mark: int) -> dict[str, Change]:
        """Return the paths that had changed by a mark, with what they held."""
        chain = []
        while mark != ORIGIN:
            chain.append(self.marks[mark].changes)
            mark = self.marks[mark].parent
        return {path: change for changes in reversed(chain) for path, change in changes.items()}

    def keep_marks(self, wanted: Collection[int]) -> None:
        """Forget the other marks, except where two that stay have grown from one."""
        children = Counter(mark.parent for mark in self.marks.values())
        for number in sorted(self.marks, reverse=True):
            if number not in wanted and children[number] < 2:
                if not children[number]:
                    children[self.marks[number].parent] -= 1
                self.put("fold", number, None)

    def lasting_names(self) -> set[str]:
        """Name the contents that are needed beyond the present resume."""
        names = {record.origin.name for record in self.records.values() if record.origin}
        names.update(
            each.content.name for mark in self.marks.values() for each in mark.changes.values() if each.content
        )
        return names.union(self.kept)

    def shorten(self, path: str) -> str:
        return path[len(self.root) :] if path.startswith(self.root) else path

    def expand(self, path: str) -> str:
        return os.path.join(self.root, path)

    def come_back(self) -> None:
        """No file is out of its place any more."""
        if self.found or self._descriptor is not None:
            self.put("back", None, None)
        self.notes.pop(AWAY, None)
        with debug.suppress(OSError):
            self.check(durable=True)
            disk.remove(self.folder / AWAY)

    def check(self, *, durable: bool = False) -> None:
        """Raise OSError unless the log holds all that the tables do."""
        if self.is_stale:
            self._rewrite()
        elif durable and self._descriptor is not None:
            disk.sync(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def lines(self) -> list[list[Any]]:
        """Return the shortest log that says what the tables do."""
        lines: list[list[Any]] = [["format", FORMAT, self.last_mark]]
        lines += (["record", self.shorten(path), record] for path, record in self.records.items())
        lines += (["found", self.shorten(path), [content]] for path, content in self.found.items())
        lines += (["folder", self.shorten(path), use] for path, use in self.folders.items())
        lines += (["kept", *item] for item in self.kept.items())
        lines += (["note", *item] for item in self.notes.items())
        for number, (parent, time, changes) in self.marks.items():
            lines.append(["mark", number, [parent, time, {self.shorten(p): each for p, each in changes.items()}]])
        return lines

    def _rewrite(self) -> None:
        """Write the tables afresh. This also drops the half line that a full disk or a power cut may have left."""
        self.is_stale = True
        self.close()
        disk.make_folder(self.folder)
        self.notes.update(root=self.root, inode=self.folder.stat().st_ino)
        if self.found:
            disk.write(self.folder / AWAY, b"")
        size = write_log(self.folder, self.lines())
        self._descriptor = os.open(self.folder / LOG, os.O_WRONLY | os.O_APPEND | disk.BINARY)
        self._size = self._compact_size = size
        self.is_stale = False

    def _load(self) -> None:
        try:
            with open(os.open(self.folder / LOG, os.O_RDONLY | disk.BINARY), "rb") as log:
                *whole, _unfinished = log.read().split(b"\n")
        except (FileNotFoundError, NotADirectoryError):
            debug.swallowed()
            return
        try:
            lines = json.loads(b"[" + b",".join(whole) + b"]")
            version = lines[0][1] if lines else FORMAT
            if version > FORMAT:
                raise NewerJournal(
                    f"{self.folder / LOG} has format {version}, from a newer release; upgrade detrain-rewrite"
                )
            for line in migration.from_format_1(lines) if version == 1 else lines:
                self._apply(*line)
        except (ValueError, TypeError, LookupError) as error:
            raise DetrainError(f"{self.folder / LOG} is damaged") from error

    def _apply(self, table: str, key: Any, value: Any) -> None:
        if table == "wrote":
            path = self.expand(key)
            self.records[path] = self.records[path]._replace(limit=value[0], tail=value[1])
        elif table == "record":
            if isinstance(value, list):
                value = Record(_content(value[0]), _content(value[1]), _content(value[2]), *value[3:])
            _put(self.records, self.expand(key), value)
        elif table == "mark":
            changes = {self.expand(path): Change(_content(each[0]), each[1]) for path, each in value[2].items()}
            self.marks[key], self.last_mark = Mark(value[0], value[1], changes), max(self.last_mark, key)
        elif table == "fold":
            gone = self.marks.pop(key)
            for number, mark in list(self.marks.items()):
                if mark.parent == key:
                    gone.changes.update(mark.changes)
                    self.marks[number] = Mark(gone.parent, mark.time, gone.changes)
        elif table == "found":
            _put(self.found, self.expand(key), value)
            if value:
                self.found[self.expand(key)] = _content(value[0])
        elif table == "back":
            self.found.clear()
            self.notes.pop(AWAY, None)
        elif table == "kept":
            _put(self.kept, key, value and Kept(value[0], Content(*value[1]), *value[2:]))
        elif table == "folder":
            _put(self.folders, self.expand(key), value and tuple(value))
        elif table == "note":
            _put(self.notes, key, value)
        elif table == "format":
            self.last_mark = value
        else:
            raise ValueError(table)


class NewerJournal(DetrainError):
    """A later release wrote the journal."""


_BY_PATH = ("record", "wrote", "found", "folder")


def _content(fields: Any) -> Content | None:
    return Content(*fields) if fields else None


def _put(table: dict[str, Any], key: str, value: Any) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value


def _line(fields: list[Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"

"""The journal's tables, and the log from which they are read again after a kill.

A *version* is a run of bytes that only grows. It lies at its path or among the files that are set aside. A *cut* is
its first so many bytes, and a *mark* says which cut each path held at one link.
"""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from rewriter.errors import DetrainError
from rewriter.store import disk

FORMAT = 1
LOG = "log.jsonl"
ORIGIN = 0
"""The mark that stands for the files as they were before the run."""
FOLDER = "/"
SYMLINK = "/->"
"""Stand where a version's name would, the second followed by the link's target."""
UNSETTLED = -1
"""The size of a cut whose file a library held open, so that its bytes meant nothing without the library's memory."""

_SLACK = 1 << 20


class Cut(NamedTuple):
    version: str
    size: int = 0
    digest: str = ""


class Version(NamedTuple):
    size: int = 0
    digest: str = ""
    """Of the first `size` bytes."""
    limit: int | None = None
    """The most bytes that our own writes account for, if they are counted."""
    appended: bool = False
    inherited: int = 0
    """How much was copied from the version that this one was cut from."""
    kept: bool = False
    """Never deleted by a run."""
    modified: int = 0


class Entry(NamedTuple):
    origin: Cut | None
    now: str | None
    was: str | None = None
    """What the path still holds if we were killed between this record and the change that it announces."""
    site: str = ""
    pin: Cut | None = None
    pinned_until: int = -1
    """Somebody else changed the file. `pin` stands in for what the marks up to this one say."""
    shared: bool = False


class Mark(NamedTuple):
    parent: int
    changes: dict[str, Cut | None]


def is_file(version: str | None) -> bool:
    return version is not None and not version.startswith(FOLDER)


def _cut(fields: list[Any] | None) -> Cut | None:
    return Cut(*fields) if fields else None


class Ledger:
    """Paths inside the project are written relative to it, so that a copy of it never touches the original's files."""

    def __init__(self, folder: Path, root: Path) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        self.versions: dict[str, Version] = {}
        self.marks: dict[int, Mark] = {}
        self.notes: dict[str, Any] = {}
        self.uses: Counter[str] = Counter()
        """How many marks, origins and pins name each version."""
        self.last_mark = ORIGIN
        self._root = os.path.join(os.path.realpath(root), "")
        self._descriptor: int | None = None
        self._size = self._compact_size = 0
        self._opened = time.time()
        self._load()

    def set_entry(self, path: str, entry: Entry | None) -> None:
        self._record(["entry", self.shorten(path), entry])

    def change_entry(self, path: str, **fields: Any) -> None:
        self.set_entry(path, self.entries[path]._replace(**fields))

    def set_version(self, name: str, version: Version | None) -> None:
        self._record(["version", name, version])

    def change_version(self, name: str, **fields: Any) -> None:
        self.set_version(name, self.versions[name]._replace(**fields))

    def note(self, name: str, value: Any) -> None:
        self._record(["note", name, value])

    def add_mark(self, parent: int, changes: dict[str, Cut | None]) -> int:
        self._record(["mark", self.last_mark + 1, [parent, {self.shorten(path): cut for path, cut in changes.items()}]])
        return self.last_mark

    def manifest(self, mark: int) -> dict[str, Cut | None]:
        """Return what every path held at a mark."""
        chain, step = [], mark
        while step != ORIGIN:
            chain.append(self.marks[step].changes)
            step = self.marks[step].parent
        held = {path: entry.origin for path, entry in self.entries.items()}
        for changes in reversed(chain):
            held.update((path, cut) for path, cut in changes.items() if path in held)
        held.update((path, entry.pin) for path, entry in self.entries.items() if mark <= entry.pinned_until)
        return held

    def keep_marks(self, wanted: Collection[int]) -> None:
        """Forget the other marks, except where two that stay have grown from one."""
        children = Counter(mark.parent for mark in self.marks.values())
        for number in sorted(self.marks, reverse=True):
            if number not in wanted and children[number] < 2:
                if not children[number]:
                    children[self.marks[number].parent] -= 1
                self._record(["fold", number, None])

    def shorten(self, path: str) -> str:
        return path[len(self._root) :] if path.startswith(self._root) else path

    def expand(self, path: str) -> str:
        return os.path.join(self._root, path)

    def sync(self) -> None:
        if self._descriptor is not None:
            disk.sync(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _record(self, record: list[Any]) -> None:
        if self._descriptor is None or self._size > 2 * self._compact_size + _SLACK:
            self._compact()
        assert self._descriptor is not None
        line = _line(record)
        disk.write_all(self._descriptor, line)
        self._size += len(line)
        self._apply(*record)

    def _compact(self) -> None:
        """Write the tables afresh. This also drops the half line that a full disk or a power cut may have left."""
        self.notes.update(root=self._root, began=self._opened)
        records: list[list[Any]] = [["format", FORMAT, self.last_mark]]
        records += (["version", *item] for item in self.versions.items())
        records += (["entry", self.shorten(path), entry] for path, entry in self.entries.items())
        records += (["note", *item] for item in self.notes.items())
        for number, mark in self.marks.items():
            records.append(["mark", number, [mark.parent, {self.shorten(p): cut for p, cut in mark.changes.items()}]])
        data = b"".join(map(_line, records))
        self.close()
        disk.make_folder(self.folder)
        disk.replace(self.folder / LOG, data)
        disk.sync_folder(self.folder)
        self._descriptor = os.open(self.folder / LOG, os.O_WRONLY | os.O_APPEND | disk.BINARY)
        self._size = self._compact_size = len(data)

    def _load(self) -> None:
        try:
            *lines, _unfinished = (self.folder / LOG).read_bytes().split(b"\n")
        except (FileNotFoundError, NotADirectoryError):
            return
        for number, line in enumerate(lines, 1):
            try:
                self._apply(*json.loads(line))
            except (ValueError, TypeError, LookupError) as error:
                raise DetrainError(f"line {number} of {self.folder / LOG} is damaged") from error

    def _apply(self, table: str, key: Any, value: Any) -> None:
        if table == "version":
            _put(self.versions, key, value and Version(*value))
        elif table == "entry":
            self._apply_entry(self.expand(key), value and Entry(*value))
        elif table == "note":
            _put(self.notes, key, value)
        elif table == "mark":
            self.marks[key] = Mark(value[0], {self.expand(path): _cut(cut) for path, cut in value[1].items()})
            self._count(self.marks[key].changes.values(), 1)
            self.last_mark = max(self.last_mark, key)
        elif table == "fold":
            self._fold(key)
        elif table != "format":
            raise ValueError(table)
        elif key > FORMAT:
            raise DetrainError(f"{self.folder / LOG} has format {key}, from a newer release; upgrade detrain-rewrite")
        else:
            self.last_mark = value

    def _apply_entry(self, path: str, entry: Any) -> None:
        if before := self.entries.get(path):
            self._count((before.origin, before.pin), -1)
        if entry:
            entry = entry._replace(origin=_cut(entry.origin), pin=_cut(entry.pin))
            self._count((entry.origin, entry.pin), 1)
        _put(self.entries, path, entry)

    def _fold(self, number: int) -> None:
        parent, changes = self.marks.pop(number)
        for heir, mark in self.marks.items():
            if mark.parent == number:
                self._count((changes.get(path) for path in mark.changes), -1)
                changes.update(mark.changes)
                self.marks[heir] = Mark(parent, changes)
                return
        self._count(changes.values(), -1)

    def _count(self, cuts: Iterable[Cut | None], by: int) -> None:
        for cut in filter(None, cuts):
            self.uses[cut.version] += by
            if not self.uses[cut.version]:
                del self.uses[cut.version]


def _put(table: dict[str, Any], key: str, value: Any) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value


def _line(record: list[Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"

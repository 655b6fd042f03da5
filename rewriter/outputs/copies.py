"""Copies of the script's files in the run's folder, so that a machine which lacks them can resume.

Each rank has a folder, `outputs/rankN/`, whose files never change once they are there. A *piece* is a stretch of some
output file, named by its checksum. An *index* belongs to one checkpoint: it lists the pieces of each file that the
checkpoint needs, and holds the rank's journal. docs/new-machine.md has the format.
"""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rewriter import debug
from rewriter.outputs import backups, contents, notices
from rewriter.outputs.contents import Content, status_of
from rewriter.outputs.hooks import Hooks
from rewriter.outputs.journal import ANYHOW, AWAY, Journal
from rewriter.outputs.rollback import Finder
from rewriter.outputs.tracker import Tracker
from rewriter.process import Process
from rewriter.script.project import read_bytes
from rewriter.store import Damaged, NewerFormat, disk, sealed
from rewriter.store import names as stored

FORMAT = 1
FOLDER = "outputs"
DEFAULT_LIMIT = 5 * 10**9

_PIECE = 16 << 20
# A log gains a piece at each save. Once so many small ones stand at its end, they are stored again as one.
_SMALL_PIECE, _MOST_SMALL_PIECES = 1 << 20, 32
_ATTEMPTS = 3
_INDEX_NAME = re.compile(r"(\d{8,})\.[0-9a-f]+\.json")
_PIECE_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{12}\.tmp)?|\d{8,}\.[0-9a-f]+\.json\.[0-9a-f]{12}\.tmp")


def size_limit(process: Process) -> int:
    """Return how many bytes of outputs a checkpoint may hold. By default, none if it is lost with the project."""
    if process.settings.max_outputs is not None:
        return process.settings.max_outputs
    with debug.suppress(OSError):
        if os.environ.get("CKPT_DIR") or os.stat(process.root / ".detrain").st_dev != os.stat(process.root).st_dev:
            return DEFAULT_LIMIT
    return 0


class Piece(NamedTuple):
    checksum: str
    size: int


class Copy(NamedTuple):
    """One file. It also serves for the shorter versions that a growing file had under the same name."""

    path: str
    content: Content
    pieces: list[Piece]


@dataclass
class Index:
    """What one rank stored of the script's files for one checkpoint."""

    file: Path
    marks: list[int]
    copies: dict[str, Copy]
    """By the name of the content."""
    journal: list[list[Any]]

    def write(self) -> None:
        body = {"marks": self.marks, "copies": list(self.copies.values()), "journal": self.journal}
        disk.replace(self.file, sealed.seal({"outputs": FORMAT, **body}))
        disk.sync_folder(self.file.parent)

    @classmethod
    def read(cls, file: Path) -> Index:
        body = sealed.unseal(read_bytes(str(file)), file)
        if body["outputs"] > FORMAT:
            raise NewerFormat(f"{file} has format {body['outputs']}, from a newer release; upgrade detrain-rewrite")
        copies = (
            Copy(path, Content(*what), [Piece(*each) for each in pieces]) for path, what, pieces in body["copies"]
        )
        return cls(file, body["marks"], {each.content.name: each for each in copies}, body["journal"])

    def has(self, content: Content) -> bool:
        return content.name in self.copies and self.copies[content.name].content.size >= content.size

    def data(self, content: Content) -> Iterator[bytes]:
        """Yield a content's bytes, piece by piece. Raises `Damaged` where a piece is not what it was."""
        left = content.size
        for checksum, size in self.copies[content.name].pieces:
            if left <= 0:
                return
            try:
                data = read_bytes(str(self.file.with_name(checksum)))
            except (FileNotFoundError, PermissionError) as error:
                raise Damaged(f"cannot read {error.filename}: {error.strerror}") from error
            if sealed.digest(data) != checksum:
                raise Damaged(f"{self.file.with_name(checksum)} does not match its checksum")
            yield data[:left]
            left -= size


def index_files(run: Path, number: int) -> dict[int, Path]:
    """Return each rank's index of a checkpoint. Where a killed save has left a second one, the later counts."""
    found = {}
    for rank, folder in _rank_folders(run).items():
        if files := sorted(folder.glob(f"{number:08d}.*.json")):
            found[rank] = files[-1]
    return found


def fetcher(indexes: Collection[Index], tracker: Tracker) -> Callable[[str, Content], str | None] | None:
    return functools.partial(_fetch, indexes, tracker) if indexes else None


def _fetch(indexes: Collection[Index], tracker: Tracker, path: str, content: Content) -> str | None:
    """Put a content among the tracker's backups, and return its place. None if no index has a sound copy."""
    for index in (index for index in indexes if index.has(content)):
        name = contents.new_name(path) if content.name in tracker.backups.places else content.name
        partial = Path(backups.partial_of(place := tracker.backups.place_for(name)))
        try:
            _write(partial, index.data(content), content.mode)
            if contents.digest(str(partial), content.size) == content.digest:
                os.utime(partial, ns=(content.modified, content.modified))
                os.replace(partial, place)
                tracker.backups.places[name] = place
                debug.log(f"{path} is brought back from {index.file.parent}")
                return place
        except Damaged:
            debug.swallowed()  # The caller reports the file as missing.
        finally:
            disk.remove(partial)
    return None


def prune(run: Path) -> None:
    """Delete the copies that no checkpoint needs any more. No rank may be saving."""
    for rank, folder in _rank_folders(run).items():
        _prune(folder, _checkpoints_of(run, rank), {})


class Copier:
    """Stores one rank's files with each checkpoint, on the writer's thread and while training goes on.

    The tracker backs a file up before the script destroys it, so the bytes that a mark refers to are always somewhere.
    If they move while we read them, we read them again from there.
    """

    def __init__(self, hooks: Hooks, limit: int, warn: Callable[[str], None], resumed: Index | None) -> None:
        assert hooks.tracker
        self._hooks, self._tracker, self._limit, self._warn = hooks, hooks.tracker, limit, warn
        self._run, self._rank = hooks.tracker.journal.run, hooks.tracker.journal.rank
        self._folder = self._run / FOLDER / f"rank{self._rank}"
        self._last = resumed.copies if resumed else {}
        """The last checkpoint's copies."""
        self._checked: set[str] = set()
        """Those of them that this process has read. Only these are known to be the start of a file with that name."""
        self._finder = Finder(self._tracker)
        self._present: set[str] = set()
        self._pieces_of: dict[str, set[str]] = {}
        self._gone: set[Content] = set()
        self._has_warned = False
        self._unclosed: dict[int, str] = {}

    def job(self, number: int, marks: Collection[int]) -> Callable[[], None]:
        """Choose the files of a checkpoint that has these marks, and return the work of storing them. Hold the lock."""
        chosen, left_out, room = [], [], self._limit
        for path, content in sorted(self._wanted(marks), key=lambda each: (each[1].size, -each[1].modified)):
            room -= content.size
            chosen.append((path, content)) if room >= 0 else left_out.append(self._tracker.journal.shorten(path))
        if left_out:
            debug.log(f"checkpoint {number} has no room for {left_out}")
        if left_out and not self._has_warned:
            self._has_warned = True
            self._warn(notices.of_limit(list(dict.fromkeys(reversed(left_out))), self._limit - room, self._limit))
        return lambda: self._store(number, sorted(marks), chosen)

    def prune(self, saving: int | None = None) -> None:
        numbers = _checkpoints_of(self._run, self._rank)
        _prune(self._folder, numbers - {saving}, self._pieces_of, _checksums(self._last.values()))

    def _wanted(self, marks: Collection[int]) -> Collection[tuple[str, Content]]:
        """Return the longest version of each file at these marks, but for caches and downloads, which set-up makes."""
        journal, longest = self._tracker.journal, dict[str, tuple[str, Content]]()
        for mark in journal.marks.keys() & marks:
            for path, (content, _) in journal.manifest(mark).items():
                record = journal.records.get(path)
                if content and content.is_file and record and (record.in_steps or not record.cached):
                    is_longer = content.name not in longest or longest[content.name][1].size < content.size
                    longest.update({content.name: (path, content)} if is_longer and content.size else {})
        return longest.values()

    def _store(self, number: int, marks: list[int], files: list[tuple[str, Content]]) -> None:
        disk.make_folder(self._folder)
        self._present = set(os.listdir(self._folder))
        by_path = {copy.path: copy for copy in self._last.values()}
        copies, failures = dict[str, Copy](), dict[str, OSError]()
        with self._hooks.own_work():
            self._finder = Finder(self._tracker)
        for path, content in files:
            name = self._tracker.journal.shorten(path)
            try:
                pieces = self._pieces(path, content, self._last.get(content.name) or by_path.get(name))
            except OSError as error:  # The checkpoint is worth having without this file.
                failures[name] = error
                continue
            copies.update({content.name: Copy(name, content, pieces)} if pieces else {})
        self._last = copies
        self._checked.intersection_update(copies)
        self.prune(saving=number)
        with self._hooks.own_work():
            lines = _portable(self._tracker.journal)
        disk.sync_folder(self._folder)
        index = Index(self._folder / f"{number:08d}.{time.time_ns():016x}.json", marks, copies, lines)
        index.write()
        self._pieces_of[index.file.name] = _checksums(copies.values())
        if failures:
            self._warn(notices.of_copy_failure(failures, self._folder))

    def _pieces(self, path: str, content: Content, earlier: Copy | None) -> list[Piece] | None:
        """Make sure that a file's pieces are stored, and return them. None if its bytes are nowhere to be had."""
        if earlier and earlier.content == content and self._present.issuperset(_checksums([earlier])):
            return earlier.pieces
        for _ in range(0 if content in self._gone else _ATTEMPTS):
            with self._hooks.own_work():
                source = self._locate(path, content)
                if source is None:
                    break
                descriptor = os.open(source, os.O_RDONLY | disk.BINARY)
            try:
                pieces = self._split(descriptor, content, earlier)
                with self._hooks.own_work():
                    if pieces and self._is_intact(descriptor, path, content):
                        self._checked.add(content.name)
                        return pieces
            finally:
                self._close(descriptor, source)
        debug.log(f"what {path} held at a snapshot is gone, so it is not copied")
        self._gone.add(content)
        return None

    def _locate(self, path: str, content: Content) -> str | None:
        tracker = self._tracker
        is_mapped = path in tracker.raw and path in tracker.records and tracker.records[path].busy == ANYHOW
        if content.name not in tracker.backups.places and (is_mapped or tracker.is_held(path)):
            return None  # It is too large for a backup, and may change under our hands with no sign.
        if (source := self._finder.find(path, content)) is None:
            self._finder = Finder(tracker)  # The script may have renamed it.
        return source or self._finder.find(path, content)

    def _is_intact(self, descriptor: int, path: str, content: Content) -> bool:
        """Tell whether the file that we have read still holds the content, and so did throughout."""
        source, read = self._locate(path, content), os.fstat(descriptor)
        if not (source and (status := status_of(source)) and os.path.samestat(status, read)):
            return False
        is_backup = source == self._tracker.backups.places.get(content.name)
        now = content._replace(modified=read.st_mtime_ns)
        return is_backup or read.st_size > content.size or contents.same(now, content)

    def _close(self, descriptor: int, source: str) -> None:
        """Closing a database would drop the locks of a connection that has been opened meanwhile, so that waits."""
        with self._hooks.own_work():
            self._unclosed[descriptor] = source
            for each in [each for each, path in self._unclosed.items() if not self._tracker.is_held(path)]:
                del self._unclosed[each]
                os.close(each)

    def _split(self, descriptor: int, content: Content, earlier: Copy | None) -> list[Piece] | None:
        """Store what follows the pieces that an earlier version has in common. None if the file has been cut short."""
        pieces, done = list[Piece](), 0
        has_grown = earlier is not None and earlier.content.name == content.name and content.name in self._checked
        for piece in earlier.pieces if earlier else ():
            if piece.checksum not in self._present or done + piece.size > content.size:
                break
            if not has_grown and sealed.digest(_read(descriptor, done, piece.size)) != piece.checksum:
                break
            pieces.append(piece)
            done += piece.size
        if sum(piece.size < _SMALL_PIECE for piece in pieces[-_MOST_SMALL_PIECES:]) == _MOST_SMALL_PIECES:
            done -= sum(piece.size for piece in pieces[-_MOST_SMALL_PIECES:])
            del pieces[-_MOST_SMALL_PIECES:]
        while done < content.size:
            if not (data := _read(descriptor, done, min(_PIECE, content.size - done))):
                return None
            pieces.append(Piece(checksum := sealed.digest(data), len(data)))
            if checksum not in self._present:
                partial = self._folder / f"{checksum}.{disk.token()}.tmp"
                _write(partial, [data], content.mode)
                os.replace(partial, self._folder / checksum)
                self._present.add(checksum)
            done += len(data)
        return pieces


def _portable(journal: Journal) -> list[list[Any]]:
    """Return a journal's lines, without those about backups, which stay on this machine."""
    local = (["note", AWAY], ["note", "elsewhere"], ["note", "children"])
    return [line for line in journal.lines() if line[0] not in ("found", "kept") and line[:2] not in local]


def _read(descriptor: int, start: int, size: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, size)


def _write(file: Path, data: Iterable[bytes], mode: int) -> None:
    """Write durably. The copy of a private file is private too."""
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | disk.BINARY, disk.FILE_MODE & (mode | 0o600))
    try:
        for each in data:
            disk.write_all(descriptor, each)
        disk.sync(descriptor)
    finally:
        os.close(descriptor)


def _checksums(copies: Iterable[Copy]) -> set[str]:
    return {piece.checksum for copy in copies for piece in copy.pieces}


def _rank_folders(run: Path) -> dict[int, Path]:
    folders = (folder for folder in (run / FOLDER).glob("rank*") if folder.name[4:].isdigit())
    return dict(sorted((int(folder.name[4:]), folder) for folder in folders))


def _checkpoints_of(run: Path, rank: int) -> set[int]:
    entries = stored.scan(run / stored.FOLDER)
    return {entry.number for entry in entries if entry.rank == rank and entry.kind in ("json", "aside")}


def _prune(folder: Path, numbers: Collection[int], pieces_of: dict[str, set[str]], wanted: Iterable[str] = ()) -> None:
    """Keep the indexes of these checkpoints, their pieces, and the `wanted` ones. `pieces_of` caches the indexes."""
    names, needed, is_known = os.listdir(folder) if folder.is_dir() else [], set(wanted), True
    for name in names:
        if not (match := _INDEX_NAME.fullmatch(name)):
            continue
        if int(match[1]) not in numbers:
            disk.remove(folder / name)
            pieces_of.pop(name, None)
            continue
        try:
            if name not in pieces_of:
                pieces_of[name] = _checksums(Index.read(folder / name).copies.values())
            needed |= pieces_of[name]
        except (OSError, Damaged, NewerFormat):
            debug.swallowed()
            is_known = False  # Any piece may be one of its own.
    for name in filter(_PIECE_NAME.fullmatch, names) if is_known else ():
        if name not in needed:
            disk.remove(folder / name)

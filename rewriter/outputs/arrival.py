"""Preparing a resume on a machine other than the one that saved the checkpoint.

The journal is made to fit this machine: it is taken from the checkpoint's index if the one here is missing or older,
its absolute paths are translated, and files that this disk happens to have are entered in it. The ordinary resume
does the rest, and fetches from `copies` whatever it cannot find here. Nothing here moves a file of the user's.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.outputs import contents, copies, notices
from rewriter.outputs.contents import Content, is_under, same
from rewriter.outputs.copies import Index
from rewriter.outputs.journal import ANYHOW, LOG, THEIRS, Journal, NewerJournal, journal_folder, notes_in, write_log
from rewriter.outputs.others import CHECKOUTS, is_trusted
from rewriter.outputs.plans import Planner
from rewriter.outputs.rollback import come_back
from rewriter.outputs.tracker import Tracker, explains
from rewriter.process import Process
from rewriter.process.observer import Observer
from rewriter.script.project import read_bytes
from rewriter.script.relocation import Places, Relocation, places
from rewriter.store import Checkpoint, Damaged, Run, disk, sealed
from rewriter.workspace import computer

_PLACES, _DISK = "places", "disk"
_MOST_TO_SEARCH = 1 << 20
_MOST_CHECKOUTS = 3


def present_places(process: Process, run: Run) -> Places:
    """Return the folders that paths move with. Without copies, files in the home stay where they are."""
    return places(process.root, run.folder.parent, of_user=copies.size_limit(process) > 0)


def relocation(
    process: Process, run: Run, checkpoint: Checkpoint, earlier: Iterable[Places] | None = None
) -> Relocation:
    """Return how paths have moved since `earlier`, by default since any start that led to the checkpoint."""
    read = checkpoint.run.record.get("identity") or {}

    @functools.cache
    def texts() -> str:
        found = [*sys.argv[1:], *(os.environ.get(name, "") for name in read.get("environment", ()))]
        for name in (*read.get("code", ()), *read.get("files", ())):
            with debug.suppress(OSError):
                if os.path.getsize(path := process.root / name) <= _MOST_TO_SEARCH:
                    found.append(os.fsdecode(read_bytes(str(path))))
        return "\n".join(found)

    def is_literal(folder: str) -> bool:
        found = re.search(rf"(?<![\w.~}}-]){re.escape(folder)}(?![\w.-])", texts()) is not None
        return found and not any(is_under(each, folder) and each in texts() for each in now.values())

    now = present_places(process, run)
    return Relocation(read.get(_PLACES, ()) if earlier is None else earlier, now, is_literal)


class Relocator(Observer):
    """Tells the restore how to translate the paths that the script's variables hold."""

    def __init__(self, process: Process) -> None:
        self._process = process

    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        self._process.project.relocation = relocation(self._process, run, checkpoint) if checkpoint else Relocation()


def left_behind(process: Process, checkpoint: Checkpoint, written: list[str]) -> str | None:
    """Return a file that set-up has written in a folder whose files we bring back to another place."""
    moved, root = process.project.relocation, os.path.realpath(process.root)
    roots = {each["real root"] for each in (checkpoint.run.record.get("identity") or {}).get(_PLACES, ())}
    for path in reversed(written):
        is_in_old_root = not is_under(path, root) and any(is_under(path, each) for each in roots)
        if is_in_old_root or moved.forward(path) != path:
            return path
    return None


def note_machine(journal: Journal, process: Process, run: Run) -> None:
    """Note where a journal is being written. One that is empty stays off the disk."""
    for name, value in _machine(process, run).items():
        journal.notes.setdefault(name, value)
    with debug.suppress(OSError):
        script = os.stat(process.project.script)
        here = [computer.host(), journal.root, script.st_mtime_ns, script.st_ctime_ns]
        checkouts = [*(each for each in journal.notes.get(CHECKOUTS, ()) if each != here), here][-_MOST_CHECKOUTS:]
        journal.note(CHECKOUTS, checkouts) if journal.records else journal.notes.update({CHECKOUTS: checkouts})


def _machine(process: Process, run: Run) -> dict[str, Any]:
    """The root's inode only tells a fresh checkout from the folder that the run has been working in."""
    return {_PLACES: present_places(process, run), _DISK: [os.path.realpath(process.root), process.root.stat().st_ino]}


def indexes_of(process: Process, run: Run, checkpoint: Checkpoint | None) -> dict[int, Index]:
    """Read each rank's index of the checkpoint. One from another `CKPT_DIR` is not about our files."""
    found = {}
    is_ours = checkpoint is not None and checkpoint.run.folder.parent == run.folder.parent
    for rank, file in (
        copies.index_files(checkpoint.run.folder, checkpoint.number).items() if checkpoint and is_ours else ()
    ):
        try:
            if not (process.settings.trust or is_trusted(file)):
                raise Damaged(f"{file} is another user's, or anyone may write it")
            found[rank] = Index.read(file)
        except Damaged as error:
            process.warn("outputs", f"{error}, so files that this machine lacks are not brought back")
    return found


def arrive(process: Process, run: Run, checkpoint: Checkpoint, rank: int, index: Index, *, is_first: bool) -> None:
    """Fit a rank's journal to this machine. Unless this `is_first`, rank 0 has begun the resume on its own disk."""
    folder = journal_folder(run.folder, rank)
    if not (process.settings.trust or is_trusted(folder / LOG)):
        return
    local = _read_journal(folder, process.root)
    is_installed = local is None or not _leads_to(local, index)
    lines = index.journal if local is None or is_installed else local.lines()
    notes, here = notes_in(lines), _machine(process, run)
    is_elsewhere = is_installed or notes.get(_DISK) != here[_DISK]
    if not (is_first or is_elsewhere):
        return
    if is_elsewhere or notes.get(_PLACES) != here[_PLACES]:
        debug.log(f"the journal of rank {rank} comes from {notes.get(_PLACES)}; taken from the index: {is_installed}")
        disk.make_folder(folder)
        moved = relocation(process, run, checkpoint, [notes.get(_PLACES, {})])
        lines = _translated(lines, moved)
        if is_installed:
            lines += [["note", "inode", folder.stat().st_ino], *_retire(local, folder)]
        # Until the files are entered, a start that follows a kill must still see another disk.
        write_log(
            folder, [*lines, ["note", _PLACES, here[_PLACES]], ["note", _DISK, None if is_elsewhere else here[_DISK]]]
        )
    with contextlib.closing(Journal(folder, process.root)) as journal:
        tracker = Tracker(journal)
        if is_elsewhere and is_first and journal.found:
            come_back(tracker)  # A resume was killed on its way, and what it had found was on that disk.
        then, now = notes.get(_PLACES, {}), here[_PLACES]
        own = [journal.root.rstrip(os.sep), *(now[role] for role in now if then.get(role, now[role]) != now[role])]
        differing = _enter_files(tracker, index, own if is_elsewhere else [], knows_all=not is_installed)
        journal.note(_DISK, here[_DISK])
        journal.check(durable=True)
        if differing:
            process.say(notices.of_differing(differing, tracker))


def _read_journal(folder: Path, root: Path) -> Journal | None:
    try:
        return Journal(folder, root)
    except NewerJournal:
        raise
    except DetrainError:
        debug.swallowed()
        return None


def _leads_to(journal: Journal, index: Index) -> bool:
    """Tell whether a journal has the checkpoint's marks. Two machines may have given others the same numbers."""
    times = {line[1]: line[2][1] for line in index.journal if line[0] == "mark"}
    has_marks = all(
        mark in journal.marks and journal.marks[mark].time == times[mark] for mark in times.keys() & index.marks
    )
    return has_marks and bool(journal.records or journal.marks)


def _translated(value: Any, moved: Relocation) -> Any:
    """Translate the paths in a journal's lines. The target of a symbolic link stands inside its content's name."""
    if isinstance(value, str):
        target = Content(value).link_target
        return moved.forward(value) if target is None else contents.symlink_to(moved.forward(target)).name
    if isinstance(value, dict):
        return {moved.forward(key): _translated(each, moved) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_translated(each, moved) for each in value]
    return value


def _retire(old: Journal | None, folder: Path) -> list[list[Any]]:
    """Return the lines by which a new journal takes over the backups that an outdated or damaged one has left.

    They get new names, since a file may have grown otherwise under the same name on another machine.
    """
    lines: list[list[Any]] = [["note", "elsewhere", old.notes.get("elsewhere") if old else None]]
    paths = {record.origin.name: path for path, record in old.records.items() if record.origin} if old else {}
    paths |= {content.name: path for path, content in old.found.items() if content} if old else {}
    paths |= {name: kept.path for name, kept in old.kept.items()} if old else {}
    for_marks = old.lasting_names() - paths.keys() if old else set()
    places = Tracker(old).backups.places if old else {each.name: str(each) for each in folder.glob("aside/[!.]*")}
    for name, place in places.items():
        os.rename(place, renamed := os.path.join(os.path.dirname(place), contents.new_name(name[13:])))
        if name not in for_marks and (content := contents.look(renamed)):
            content = content._replace(name=os.path.basename(renamed))
            lines.append(["kept", content.name, [paths.get(name, name[13:]), content, THEIRS, 0]])
    return lines


def _enter_files(tracker: Tracker, index: Index, own_folders: list[str], *, knows_all: bool) -> list[str]:
    """Take the files that are here, but that are not later versions of the run's, as files to set aside and replace.

    `own_folders` are those that are known to be on another disk than before. Unless the journal `knows_all` that the
    run wrote after its checkpoint, it cannot tell those writes from anybody else's. Return the paths that differ.
    """
    journal, ranks, differing = tracker.journal, tracker.others.ranks(), []
    manifests = [journal.manifest(mark) for mark in index.marks if mark in journal.marks]
    strange = {}
    for path, record in list(journal.records.items()):
        now, is_own = tracker.look(path), any(is_under(path, folder) for folder in own_folders)
        if now is None and own_folders:
            journal.change(path, foreign=-1)  # Nobody's changes are at stake.
        elif now and not now.is_folder:
            records = (each.records[path] for each in (journal, *ranks) if path in each.records)
            if not any(explains(each, path, now) and not (is_own and each.busy == ANYHOW) for each in records):
                strange[path] = (record, now, is_own)
    rivals = tracker.others.runs() if strange else []
    busy = Planner(tracker).in_use(strange)
    for path, (record, now, is_own) in strange.items():
        if path in busy or any(path in rival.records and rival.records[path].changed for rival in rivals):
            continue
        versions = [record.last, *(each[path].content for each in manifests if path in each), record.origin]
        twin = next((each for each in versions if each and _holds(path, now, each, index)), None)
        status = os.lstat(path)
        is_older = record.last is not None and max(status.st_mtime_ns, status.st_ctime_ns) < record.last.modified
        is_shared = record.foreign >= 0 or record.updated
        if not (twin or is_own or is_older or not (knows_all or is_shared)):
            continue
        journal.change(path, busy="", coming=None, limit=None, tail=None, foreign=-1 if is_own else record.foreign)
        if twin and twin.is_file and twin.modified:
            with debug.suppress(OSError):
                os.utime(path, ns=(status.st_atime_ns, twin.modified))
        journal.change(path, last=twin._replace(modified=os.lstat(path).st_mtime_ns) if twin and twin.is_file else now)
        if twin is None or twin is record.origin:
            tracker.keep(path, tracker.records[path].last or now, THEIRS)
            differing += [] if twin else [path]
    return differing


def _holds(path: str, now: Content, content: Content, index: Index) -> bool:
    """Tell whether a file has the bytes of a content, whatever its time. All are compared if there is a copy."""
    if not same(now, content, times=False):
        return False
    if not index.has(content) or index.copies[content.name].content.size != content.size:
        return True
    with open(os.open(path, os.O_RDONLY | disk.BINARY), "rb") as file:
        return all(sealed.digest(file.read(size)) == checksum for checksum, size in index.copies[content.name].pieces)

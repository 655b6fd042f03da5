"""The user's files that lie among a run's backups while it is not running: listing them, and giving them back."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.outputs import backups, names
from rewriter.outputs.backups import ASIDE, Backups
from rewriter.outputs.contents import look, same
from rewriter.outputs.journal import AWAY, LOG, OWED, PASSING, REDONE, Journal
from rewriter.outputs.others import are_apart, is_of_this_project, is_trusted, journal_folders
from rewriter.outputs.rollback import put_back
from rewriter.outputs.tracker import Tracker, explains
from rewriter.store import locks


class SetAside(NamedTuple):
    path: str
    """Where it was. This is empty if the journal no longer tells."""
    place: str
    why: str
    """`away`, `taken back`, or `replaced` for what the script itself overwrote or deleted."""


def is_away(run: Path) -> bool:
    return any((folder / AWAY).exists() for folder in journal_folders(run))


@contextlib.contextmanager
def opened(run: Path, root: Path, *, trust: bool = False) -> Iterator[list[Tracker]]:
    """Lock a run, and give a tracker for each rank. There are none if it is live, or is not ours to act on."""
    folders, taken, trackers = journal_folders(run), [], []
    try:
        ranks = {0, *locks.ranks_seen(run)}
        taken = [rank for rank in ranks if not locks.is_held(run, rank) and locks.acquire(run, rank)]
        if len(taken) == len(ranks) and (trust or all(is_trusted(folder / LOG) for folder in folders)):
            with debug.suppress(DetrainError):
                trackers = [Tracker(Journal(folder, root)) for folder in folders]
        yield [tracker for tracker in on_this_disk(trackers) if is_of_this_project(tracker.journal)]
    finally:
        for tracker in trackers:
            tracker.journal.close()
        for rank in taken:
            locks.release(run, rank)


def on_this_disk(trackers: list[Tracker]) -> list[Tracker]:
    """Leave out the ranks that work in another project folder than rank 0. They see to their own files."""
    first = [tracker.journal.notes for tracker in trackers if tracker.journal.rank == 0]
    return [tracker for tracker in trackers if not (first and are_apart(first[0], tracker.journal.notes))]


def end_resume(trackers: list[Tracker]) -> bool:
    """Put back the files of a resume that was killed on its way. Tell whether there was one."""
    away = [tracker for tracker in trackers if tracker.journal.found or (tracker.journal.folder / AWAY).exists()]
    for tracker in trackers:
        names.unlink(tracker.journal)
    put_back(away)
    return bool(away)


def give_back(tracker: Tracker, reasons: Collection[str]) -> list[str]:
    """Return to their paths the files that a resume took back and that the run has not written again."""
    journal, returned = tracker.journal, []
    for name, kept in sorted(journal.kept.items(), key=lambda item: -item[1].time):
        path = journal.expand(kept.path)
        if kept.why not in reasons or kept.written_again or name not in tracker.backups.places or path in returned:
            continue
        if tracker.handles_of(path) or tracker.is_held(path) or path in tracker.raw or path not in tracker.records:
            continue
        record, now = tracker.records[path], look(path)
        if now and not (now.is_file and same(now, record.last) and explains(record, path, now)):
            continue
        with debug.suppress(OSError):
            journal.change(path, coming=kept.content)
            if now and record.last:
                tracker.needed.add(record.last.name)
                tracker.protect(path, "remove")
                os.unlink(path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            tracker.backups.move_out(name, path)
            journal.put("kept", name, None)
            returned.append(path)
        tracker.settle(path, ours=True)
    return returned


def list_in(run: Path, root: Path, *, finished: bool) -> list[SetAside]:
    """List the backups that are the only copy of something which the run has not itself written again."""
    found: list[SetAside] = []
    for folder in journal_folders(run):
        try:
            journal = Journal(folder, root)
        except DetrainError:
            debug.swallowed()
            found += (SetAside("", str(place), "replaced") for place in sorted((folder / ASIDE).glob("[!.]*")))
            continue
        away = {content.name: path for path, content in journal.found.items() if content}
        origins = {record.origin.name: path for path, record in journal.records.items() if record.origin}
        marked = journal.lasting_names() | {record.last.name for record in journal.records.values() if record.last}
        for name, place in sorted(Backups(journal).places.items()):
            kept = journal.kept.get(name)
            path = away.get(name) or origins.get(name) or (journal.expand(kept.path) if kept else "")
            if name.startswith(".") or (not path and name in marked) or _is_twice(path, place):
                continue
            if name in away:
                found.append(SetAside(path, place, "away"))
            elif kept and kept.why in (REDONE, OWED) and not kept.written_again:
                found.append(SetAside(path, place, "taken back"))
            elif not (kept and ((kept.why == REDONE and finished) or (kept.why == PASSING and name not in origins))):
                found.append(SetAside(path, place, "replaced"))
    return found


def other_folders(run: Path, root: Path) -> list[Path]:
    """Return the folders on other filesystems that hold large backups of a run."""
    found: list[Path] = []
    for folder in journal_folders(run):
        with debug.suppress(DetrainError):
            found += filter(Path.is_dir, map(Path, Backups(Journal(folder, root)).other_folders()))
    return found


def _is_twice(path: str, place: str) -> bool:
    """Tell whether the file at the path begins with all that the backup holds."""
    with debug.suppress(OSError):
        return os.path.isfile(path) and backups.begins_with(path, place)
    return False

"""What happens to the files between the choice of a run and the script's first line.

Rank 0 does it for all ranks, while the others wait to hear which run it is.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import time
from pathlib import Path

from rewriter import debug, messages
from rewriter.errors import DetrainError
from rewriter.outputs import arrival, copies, departed, notices, set_aside
from rewriter.outputs.backups import ASIDE, LARGE, Backups
from rewriter.outputs.contents import UNKNOWN
from rewriter.outputs.discovery import TICK, Discovery
from rewriter.outputs.journal import AWAY, LOG, THEIRS, Journal, NewerJournal, journal_folder, notes_in
from rewriter.outputs.others import are_apart, is_trusted, journal_folders
from rewriter.outputs.plans import Asked, Planner
from rewriter.outputs.rollback import Rollback, carry_out, put_back
from rewriter.outputs.scope import Scope
from rewriter.outputs.tracker import Tracker
from rewriter.process import Process
from rewriter.store import Checkpoint, Run, disk


def began(run: Run, checkpoint: Checkpoint | None) -> int:
    """Return when the first set-up started, by the clock of a file's time."""
    return int(min(run.created, checkpoint.run.created if checkpoint else run.created) * 1e9) - TICK


def return_stranded(process: Process, runs: Path) -> None:
    """Put back the files of runs that were killed while they were resuming, and that may never be resumed again."""
    for run in filter(set_aside.is_away, sorted(runs.glob("*"))):
        with (
            debug.suppress(OSError),
            set_aside.opened(run, process.root, trust=process.settings.trust) as trackers,
        ):
            if set_aside.end_resume(trackers):
                process.say(f"put back the files that {notices.short(run)} had set aside")


class History:
    """What a run's journals tell of the files, for choosing among runs. They are read only if a question comes."""

    def __init__(self, run: Run, root: Path) -> None:
        self._run, self._root = run, root

    @functools.cached_property
    def _planner(self) -> Planner | None:
        with debug.suppress(DetrainError, IndexError):
            return Planner(Tracker(Journal(journal_folders(self._run.folder)[0], self._root)))
        return None

    def is_written(self, name: str) -> bool:
        return bool(self._planner and self._planner.has_written(os.path.realpath(self._root / name)))

    def is_restorable(self, name: str) -> bool:
        return bool(self._planner and self._planner.restorable(os.path.realpath(self._root / name)))

    def is_overtaken(self) -> bool:
        """Tell whether a later run has overwritten its outputs."""
        return bool(self._planner and self._planner.is_overtaken())


def roll_back(
    process: Process, run: Run, checkpoint: Checkpoint | None, asked: Asked, *, reshards: bool = False
) -> None:
    """Make the files what the first set-up found. Where that fails, leave them as they are, and stop."""
    trackers: list[Tracker] = []
    try:
        if checkpoint and checkpoint.run.folder != run.folder and checkpoint.run.folder.parent == run.folder.parent:
            _inherit(checkpoint.run.folder, run.folder, process)
        indexes = arrival.indexes_of(process, run, checkpoint)
        for rank, index in indexes.items():
            if checkpoint and not are_apart(notes_in(indexes.get(0, index).journal), notes_in(index.journal)):
                arrival.arrive(process, run, checkpoint, rank, index, is_first=True)
        ranks = [int(folder.name[4:]) for folder in journal_folders(run.folder)]
        trackers = [open_tracker(process, run, rank) for rank in (sorted({0, *ranks}) if reshards else ranks)]
        trackers = set_aside.on_this_disk(trackers)
        set_aside.end_resume(trackers)
        trackers = departed.hand_over(trackers, process.ranks) if reshards else trackers
        trackers = [tracker for tracker in trackers if tracker.records or tracker.journal.folders]
        if trackers and not checkpoint and not any("wrapped" in tracker.journal.notes for tracker in trackers):
            process.say("the last attempt had no loop to save, so the files that it wrote stay where they are")
            return
        scope = Scope(process.project, str(process.root))
        scope.exclude_run(os.path.realpath(run.folder))
        for tracker in trackers:
            tracker.in_set_up, tracker.fetch = False, copies.fetcher(indexes.values(), tracker)
            Discovery(tracker, scope).scan(only_by_children=True)
        now, rollbacks = time.time_ns(), []
        for tracker in trackers:
            tracker.journal.note(AWAY, now)
            Planner(tracker).survey()
            tracker.journal.note("children", None)
            tracker.journal.check(durable=True)
        for tracker in trackers:
            planner = Planner(tracker)
            rollbacks.append(Rollback(tracker, planner, planner.for_set_up(asked, began(run, checkpoint))))
        carry_out(rollbacks)
        for tracker in trackers:
            tracker.journal.check(durable=True)
    except OSError as error:
        put_back([tracker for tracker in trackers if tracker.is_away])
        raise messages.stop(notices.of_danger(error, "the script's files", run.folder)) from None
    finally:
        for tracker in trackers:
            tracker.journal.close()


def arrive_on_rank(process: Process, run: Run, checkpoint: Checkpoint | None) -> dict[int, copies.Index]:
    """Return the checkpoint's indexes. A rank that rank 0 has not prepared for this machine does that for itself."""
    try:
        indexes = arrival.indexes_of(process, run, checkpoint)
        if checkpoint and process.rank and (index := indexes.get(process.rank)):
            arrival.arrive(process, run, checkpoint, process.rank, index, is_first=False)
    except OSError as error:
        raise messages.stop(notices.of_danger(error, "the script's files", run.folder)) from None
    return indexes


def open_tracker(process: Process, run: Run, rank: int | None = None) -> Tracker:
    """Open a rank's journal, or begin afresh if it cannot be used. Its backups stay in either case."""
    folder = journal_folder(run.folder, process.rank if rank is None else rank)
    try:
        if not (process.settings.trust or is_trusted(folder / LOG)):
            raise DetrainError(f"{folder / LOG} is another user's, or anyone may write it")
        return Tracker(Journal(folder, process.root))
    except NewerJournal:
        raise
    except DetrainError as error:
        process.warn("outputs", f"{error}, so the script's files are left as they are")
    try:
        os.rename(folder / LOG, folder / f"{disk.token()}.{LOG}")
    except OSError as error:
        raise messages.stop(notices.of_danger(error, "the script's files", folder)) from None
    tracker = Tracker(Journal(folder, process.root))
    for name, place in tracker.backups.places.items():
        tracker.keep(name[13:], UNKNOWN._replace(name=name, size=os.path.getsize(place)), THEIRS)
    return tracker


def _inherit(source: Path, run: Path, process: Process) -> None:
    """Give a run that branches off another a copy of its journals. Large backups are used where they lie."""
    for folder in journal_folders(source):
        target = journal_folder(run, int(folder.name[4:]))
        if target.exists() or not (folder / LOG).exists() or not (process.settings.trust or is_trusted(folder / LOG)):
            continue
        partial = run / f"journal.{disk.token()}.tmp" / target.name
        disk.make_folder(partial / ASIDE)
        shutil.copyfile(folder / LOG, partial / LOG)
        with debug.suppress(DetrainError), contextlib.closing(Journal(partial, process.root)) as journal:
            journal.kept.clear()
            journal.found.clear()
            journal.notes.pop(AWAY, None)
            journal.note("elsewhere", [])
            for name, place in Backups(Journal(folder, process.root)).places.items():
                if name in journal.lasting_names() and os.path.getsize(place) <= LARGE:
                    shutil.copy2(place, partial / ASIDE / name)
        disk.make_folder(target.parent)
        partial.rename(target)
        partial.parent.rmdir()


def take_over(tracker: Tracker, old: Tracker) -> None:
    """Record in a new run's journal what set-up did while we still meant to resume another run."""
    tracker.handles, tracker.raw, tracker.holders = old.handles, old.raw, old.holders
    tracker.companions, tracker.in_set_up = old.companions, old.in_set_up
    for path, site in old.touched.items():
        if record := old.records.get(path):
            origin = UNKNOWN if record.origin or record.appended else None
            tracker.enter(path, site, origin=origin, changed=time.time_ns(), updated=record.appended)
            tracker.settle(path, ours=True)
            tracker.dirty.add(path)

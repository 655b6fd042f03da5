"""The script's files when a run goes on with another number of ranks.

The new run has copies of the old one's journals. A rank that is new has none. For those that have departed, rank 0
takes the files over. Their journals stay until the resume is done, since only they say what each snapshot had.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from rewriter import debug
from rewriter.outputs.backups import ASIDE
from rewriter.outputs.journal import ORIGIN, Journal
from rewriter.outputs.others import journal_folders
from rewriter.outputs.tracker import Tracker
from rewriter.process import Process
from rewriter.store import disk

STATE = "outputs"
"""The name of the files among the global state."""


def hand_over(trackers: list[Tracker], ranks: int) -> list[Tracker]:
    """Give the first tracker the paths that only departed ranks know, and return those of the ranks that stay."""
    staying = [tracker for tracker in trackers if tracker.journal.rank < ranks]
    heir = staying[0]
    for tracker in trackers[len(staying) :]:
        with contextlib.closing(tracker.journal) as journal:
            for path, record in journal.records.items():
                if not any(path in each.records for each in staying):
                    # With the site of a set-up, a later resume would expect its own set-up to make the file.
                    heir.journal.put("record", path, record._replace(site="departed rank"))
            for path in journal.folders.keys() - heir.journal.folders.keys():
                heir.journal.put("folder", path, journal.folders[path])
            for name, place in tracker.backups.places.items():
                if Path(place).parent == journal.folder / ASIDE and name not in heir.backups.places:
                    disk.make_folder(heir.backups.folder)
                    os.rename(place, heir.backups.places.setdefault(name, str(heir.backups.folder / name)))
    heir.needed |= heir.journal.lasting_names()
    return staying


def adapt(state: dict[str, Any], old_states: list[dict[str, Any]], process: Process) -> None:
    """Edit the global state that this rank is about to restore. See `resume.Saved`."""
    if STATE not in state:
        return
    name, number, names, moment = state[STATE][:4]
    if process.rank >= len(old_states):
        name, number = None, None
    marks = {rank: old[STATE][1] for rank, old in enumerate(old_states) if rank >= process.ranks and STATE in old}
    state[STATE] = (name, number, names, moment, marks)


def known_marks(tracker: Tracker, marks: dict[int, int]) -> dict[int, int]:
    """Return those of the departed ranks' marks that their journals have."""
    return {
        each.rank: marks[each.rank] for each in _journals(tracker, marks) if marks[each.rank] in {ORIGIN, *each.marks}
    }


def paths(tracker: Tracker, marks: dict[int, int]) -> set[str]:
    """Return the tracker's paths that departed ranks have written. Its next mark must say what they hold."""
    return {path for journal in _journals(tracker, marks) for path in journal.records if path in tracker.records}


def _journals(tracker: Tracker, marks: dict[int, int]) -> list[Journal]:
    return [journal for journal in tracker.others.ranks() if journal.rank in marks] if marks else []


def retire(run: Path, ranks: int) -> None:
    """Delete the new run's copies of the departed ranks' journals."""
    for folder in journal_folders(run):
        if int(folder.name[4:]) >= ranks:
            with debug.suppress(OSError):
                shutil.rmtree(folder)

"""Keeping a resumed run in its first output folder, where set-up would now give that folder another name.

A name that is counted from a listing (`exp1`, `exp2`) comes out the same, since later experiments are left out of that
listing. Any other new name, such as a job's id, is made a symbolic link to the first one while the process runs.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from rewriter import debug
from rewriter.outputs import calls
from rewriter.outputs.contents import is_under, parents
from rewriter.outputs.journal import Journal
from rewriter.outputs.plans import Plan
from rewriter.outputs.tracker import Tracker
from rewriter.patching.patcher import Patcher

_NOTE = "aliases"
_VARYING = re.compile(r"(?:[0-9a-f]{4,}(?<![a-f]{8})|\d+)(?:[-_:.T]?(?:[0-9a-f]{4,}|\d+))*")


def shape(path: str) -> str:
    """Blank out the counters, dates and hexadecimal ids in the last part of a path."""
    return _VARYING.sub("#", os.path.basename(path))


def later_experiments(journal: Journal) -> set[str]:
    """Return the folders that have appeared beside one that set-up made, and that are numbered like it."""
    later = set[str]()
    for path, record in journal.records.items():
        home = os.path.dirname(path)
        if record.site.startswith("set-up") and record.site.endswith("mkdir") and "#" in shape(path):
            is_made = home in journal.records and journal.records[home].origin is None
            with debug.suppress(OSError, KeyError):
                names = set(os.listdir(home)).difference(() if is_made else journal.folders[home][1])
                later.update(os.path.join(home, name) for name in names if shape(name) == shape(path))
    return {path for path in later if path not in journal.records and os.path.isdir(path)}


def leave_out_of_listings(patcher: Patcher, later: Collection[str], applies: Callable[[], bool]) -> None:
    def is_shown(folder: Any, name: Any) -> bool:
        # `shutil.rmtree` lists by descriptor, and must see everything.
        if isinstance(folder, int) or not applies():
            return True
        return os.path.join(os.path.realpath(os.fsdecode(folder or ".")), os.fsdecode(name)) not in later

    def listdir(original: Callable[..., Any], path: Any = None) -> list[Any]:
        return [name for name in original(path) if is_shown(path, name)]

    def scandir(original: Callable[..., Any], path: Any = None) -> Any:
        with original(path) as entries:
            return _Entries(iter([entry for entry in entries if is_shown(path, entry.name)]))

    calls.stand_in(patcher, os, "listdir", listdir)
    calls.stand_in(patcher, os, "scandir", scandir)


class _Entries(contextlib.AbstractContextManager[Any]):
    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: object) -> None:
        """There is nothing to release."""

    __exit__ = close


def match(tracker: Tracker, plan: Plan, before: Plan, *, forced: bool) -> dict[str, str]:
    """Pair what has just been made under a new name with what the same call made the first time, in order."""
    records, touched, pairs = tracker.records, tracker.touched, dict[str, str]()
    chosen = {part for word in sys.argv[1:] for part in re.split(r"[=/\\]", word)}  # By the user, not by a clock.
    used = {*touched, *(above for path in touched for above in parents(path))}
    old = [path for path in records if plan.get(path) and not before.get(path) and not records[path].origin]
    old = [path for path in old if path not in used and not os.path.isfile(path)]
    for path in [path for path in touched if path in records and path not in plan and records[path].last]:
        is_folder, now = os.path.isdir(path), translate(path, pairs)
        if plan.get(now) or records[path].origin or path in tracker.raw:
            continue
        alike = [
            first
            for first in old
            if records[first].site == touched[path]
            and first.count(os.sep) == path.count(os.sep)
            and (content := plan[first])
            and content.is_folder == is_folder
            and (shape(first) == shape(path) or (is_folder and not forced))
            and (is_folder or os.path.dirname(first) == os.path.dirname(now))
            and not (forced and chosen.intersection(now.split(os.sep)).difference(first.split(os.sep)))
        ]
        if alike:
            pairs[path] = min(alike, key=lambda first: (shape(first) != shape(path), records[first].entered))
            old.remove(pairs[path])
    return pairs


def translate(path: str, pairs: dict[str, str]) -> str:
    new = max((new for new in pairs if is_under(path, new)), key=len, default=None)
    return path if new is None else pairs[new] + path[len(new) :]


def move_files(touched: Collection[str], pairs: dict[str, str]) -> None:
    """Move this rank's new files to their first names. These calls are followed like the script's own."""
    for path in [path for path in touched if translate(path, pairs) != path and os.path.lexists(path)]:
        first = translate(path, pairs)
        os.makedirs(first if os.path.isdir(path) else os.path.dirname(first), exist_ok=True)
        if not os.path.isdir(path):
            os.replace(path, first)
    if (there := translate(os.getcwd(), pairs)) != os.getcwd():  # Hydra works in its output folder.
        os.chdir(there)


def remove_folders(pairs: dict[str, str]) -> None:
    """Merge what C code wrote in the new folders into the first ones, whose own files win."""
    for new in pairs:
        for home, folders, files in os.walk(new, topdown=False):
            for path in (os.path.join(home, name) for name in files + folders if os.path.lexists(f"{home}/{name}")):
                os.makedirs(os.path.dirname(first := translate(path, pairs)), exist_ok=True)
                os.remove(path) if os.path.lexists(first) else os.rename(path, first)
            os.rmdir(home)


def link(journal: Journal, pairs: dict[str, str]) -> None:
    """Make each new name a symbolic link to the first. Saved state may hold those of earlier resumes too."""
    known = dict(journal.notes.get(_NOTE, {}))
    for new, first in pairs.items():
        if "tfevents" not in os.path.basename(new):  # TensorBoard would read the events twice.
            name = os.path.join(translate(os.path.dirname(new), pairs), os.path.basename(new))
            known[journal.shorten(name)] = journal.shorten(first)
    journal.note(_NOTE, known or None)
    for new, first in links(journal).items():
        with debug.suppress(OSError):
            os.makedirs(os.path.dirname(new), exist_ok=True)
            os.symlink(os.path.relpath(first, os.path.realpath(os.path.dirname(new))), new, os.path.isdir(first))


def unlink(journal: Journal) -> None:
    for new, first in links(journal).items():
        with debug.suppress(OSError):
            if os.path.islink(new) and os.path.realpath(new) == first:
                os.unlink(new)
                for above in parents(new):  # Such as Hydra's folder for the day of the resume.
                    if above not in journal.records or journal.records[above].origin or is_under(first, above):
                        break
                    os.rmdir(above)


def links(journal: Journal) -> dict[str, str]:
    return {journal.expand(new): journal.expand(first) for new, first in journal.notes.get(_NOTE, {}).items()}

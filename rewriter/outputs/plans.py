"""What each path should hold: for set-up, at a snapshot, or when a resume is given up. Nothing here changes a file.

The journals of all ranks are read together. For a path that several have, the latest change counts, and one rank acts.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from rewriter import debug
from rewriter.outputs.contents import UNKNOWN, Content, is_under, parents, same, status_of
from rewriter.outputs.journal import ANYHOW, AWAY, ORIGIN, PASSING, REPLAYED, THEIRS, Journal, Record
from rewriter.outputs.others import arguments, is_live
from rewriter.outputs.tracker import Tracker, explains

Plan = dict[str, Content | None]
"""A path that is left out stays as it is. UNKNOWN asks for what the resume found there."""


class Asked(NamedTuple):
    """What the first set-up wanted to know of the files, and so must find as it did then."""

    all: Collection[str] = ()
    """The paths that the first set-up read, or looked for and did not find."""
    made: Collection[str] = ()
    """Those that it did not find, and that were there by its end."""


class Planner:
    """`claims` are the journals that have a record of each path. `own` are the paths that this rank acts on."""

    def __init__(self, tracker: Tracker, *, are_running: bool = False) -> None:
        """While the ranks `are_running`, only one that has a file open below Python can restore it."""
        self._tracker, self._journal, self._are_running = tracker, tracker.journal, are_running
        self.journals = sorted([self._journal, *tracker.others.ranks()], key=lambda journal: journal.rank)
        self.claims: dict[str, list[Journal]] = {}
        for journal in self.journals:
            for path in journal.records:
                self.claims.setdefault(path, []).append(journal)
        self.own = {path for path in tracker.records if self._owner(path) is self._journal}
        self.troubles: dict[str, str] = {}
        """Why a path will not be as it was at the snapshot."""

    def _owner(self, path: str) -> Journal:
        holding = [each for each in self.claims[path] if self._are_running and each.records[path].busy == ANYHOW]
        return (*holding, *(each for each in self.claims[path] if path in each.found), *self.claims[path])[0]

    def _records(self, path: str) -> list[Record]:
        return [journal.records[path] for journal in self.claims.get(path, ())]

    def _first(self, path: str) -> Record:
        return min(self._records(path), key=lambda record: (record.unseen, record.entered))

    def _is_written(self, path: str) -> bool:
        """Tell whether a change by others matters. A file that merely turned up may have been theirs all along."""
        written = [each for each in self._records(path) if each.changed]
        return any(each.appended or not each.unseen or self._tracker.others.runs(each.entered) for each in written)

    def _other_runs(self) -> list[Journal]:
        return self._tracker.others.runs(min((self._first(path).entered for path in self.claims), default=0))

    def in_use(self, paths: Collection[str]) -> set[str]:
        """Return those of `paths` that a live run writes too, or that another process holds open."""
        if REPLAYED in self._journal.notes:
            return set()
        live = [journal.records for journal in self._other_runs() if is_live(journal)] if paths else []
        written = {path for records in live for path in paths if path in records and records[path].changed}
        return written | (self._tracker.others.open_elsewhere(paths) if paths else set())

    def made_folders(self) -> set[str]:
        made = (path for path in self.claims if self._first(path).origin is None)
        return {path for path in made if os.path.isdir(path) and not os.path.islink(path)}

    def verdict(self, path: str, runs: Iterable[Journal]) -> str:
        """Say whose contents a path has after a kill: `ours`, `overwritten` by a later run, or `foreign`."""
        records, now, times = self._records(path), self._tracker.look(path), not self._journal.is_copy
        record = max(records, key=lambda record: record.changed)
        rivals = [run.records[path] for run in runs if path in run.records]
        rivals = [each for each in rivals if each.changed > record.settled and (record.unseen or not each.unseen)]
        is_sure = not record.unseen and not (record.busy and record.limit is None and not same(now, record.last))
        is_explained = any(explains(each, path, now, times=times) for each in records)
        is_explained |= record.unseen and record.last is None  # A step that was done again has made it again.
        if now is None or now.is_folder or ((is_explained or self._tracker.is_childs(now)) and (is_sure or not rivals)):
            return "ours"
        # A run that has read the file first, or added to it, has made it a common one.
        later = [each for each in rivals if (each.entered if each.unseen else each.changed) > record.changed]
        is_theirs = any(explains(each, path, now, times=times) or (record.unseen and not each.last) for each in later)
        if is_theirs and not any(each.updated for each in later):
            return "overwritten"
        return "ours" if REPLAYED in self._journal.notes and record.changed and not record.unseen else "foreign"

    def has_written(self, path: str) -> bool:
        """Tell whether this run, or another, is known to have written a file."""
        records = [*self._records(path), *(run.records[path] for run in self._other_runs() if path in run.records)]
        return any(record.changed or record.origin is None for record in records)

    def restorable(self, path: str) -> bool:
        """Tell whether a resume would give set-up this file as it was before the run."""
        if not any(record.changed for record in self._records(path)):
            return False
        runs, now = self._other_runs(), self._tracker.look(path)
        # A table that a sweep shares is an output of each run. With the same arguments it may be edited settings.
        sweep = [run for run in runs if path in run.records and arguments(run) != arguments(self._journal)]
        is_table = any(run.records[path].changed and explains(run.records[path], path, now) for run in sweep)
        return is_table or self.verdict(path, runs) != "foreign"

    def is_overtaken(self) -> bool:
        runs = self._other_runs()
        return bool(runs) and any(self.verdict(path, runs) == "overwritten" for path in self.claims)

    def survey(self) -> None:
        """Find out what the kill has left and what others have done since, and note that as found."""
        tracker, journal, runs = self._tracker, self._journal, self._other_runs()
        busy = self.in_use({path for path in self.own if os.path.isfile(path)})
        for path in sorted(self.own):
            record = tracker.records[path]
            if journal.rank and record.origin is None and not os.path.lexists(path):
                continue  # It may be on a disk that only that rank's machine has.
            verdict = "foreign" if path in busy else self.verdict(path, runs)
            if verdict != "ours":
                debug.log(f"since the kill, {path} has become {verdict}")
            tracker.settle(path, ours=True)
            now, began = tracker.records[path].last, journal.notes[AWAY]
            if verdict == "foreign":
                journal.change(path, foreign=journal.last_mark, updated=True, settled=began)
            elif verdict == "overwritten":
                journal.change(path, updated=False, settled=began)
            elif not same(now, record.last):
                # It may be half a download, or somebody's edit of a database that the run had open.
                is_doubtful = record.unseen or (record.busy and record.limit is None and record.origin is not None)
                journal.change(path, cached=False, unseen=bool(is_doubtful), changed=record.changed or began)
            if now and verdict != "ours":
                tracker.keep(path, now, THEIRS)
            tracker.note_found(path, now)

    def for_set_up(self, asked: Asked, run_began: int) -> Plan:
        """Plan the files as set-up first found them, but for what it could not make again, or is slow to."""
        made, plan, notes = self.made_folders(), Plan(), self.journals[0].notes
        foreign = {path for path in self.claims if any(record.foreign >= ORIGIN for record in self._records(path))}
        foreign -= (foreign & set(asked.all)) - self.in_use(foreign)
        for path in self.claims.keys() - foreign:
            origin = self._origin(path, run_began)
            plan[path] = None if not made.isdisjoint(parents(path)) else origin
        downloads = [self._journal.expand(name) for name in notes.get("downloads", ())]
        stores = [self._journal.expand(name) for name in notes.get("stores", ())]
        # Set-up will find something that it first had to make, so it may skip the making of other files too.
        is_partial = any(
            os.path.lexists(path) and (plan.get(path, UNKNOWN) or any(is_under(each, path) for each in downloads))
            for path in asked.made
        )
        for path in [path for path in plan if os.path.isfile(path) and not os.path.islink(path)]:
            records = self._records(path)
            is_prepared = any(record.cached or record.unseen for record in records)
            is_prepared |= is_partial and "ready" in notes and path not in asked.all
            if is_prepared and not any(record.in_steps for record in records):
                debug.log(f"{path} stays in place for set-up, as a cache or as prepared data")
                del plan[path]
        # A child's `mkdir` would fail on a folder that stays, as the script's own test for it would.
        for folder in sorted(path for path in made if path in asked.all or self._first(path).site == "child"):
            if not any(is_under(each, folder) for each in (*downloads, *stores)):
                self._empty(folder, plan, notes.get("ready", 0))
        return {path: content for path, content in plan.items() if content != UNKNOWN}

    def _empty(self, folder: str, plan: Plan, ready: int) -> None:
        """Plan a folder that set-up needs to be absent. Other people's files in it are set aside for the while."""
        inside = [os.path.join(home, name) for home, folders, files in os.walk(folder) for name in folders + files]
        rest = [path for path in inside if plan.get(path, UNKNOWN) is not None]
        ours = [path for path in self.claims if is_under(path, folder) and path != folder]
        is_trained = any(record.in_steps for path in ours for record in self._records(path))
        is_data = not is_trained and any((status := status_of(path)) and status.st_mtime_ns <= ready for path in rest)
        holds_experiments = not any(os.path.dirname(path) == folder and not os.path.isdir(path) for path in ours)
        if not rest or is_data or (holds_experiments and any(map(os.path.isdir, rest))) or self.in_use(rest):
            return
        if any(path in run.records and path not in self.claims for run in self._other_runs() for path in rest):
            return
        for path in rest:
            if path not in self.claims and self._journal is self._owner(folder):
                self._tracker.enter(path, "bystander")
                self._tracker.note_found(path, self._tracker.records[path].last)
                self.own.add(path)
            plan[path] = None

    def at_start(self) -> Plan:
        """Plan every path as it was when a process first touched it."""
        return {path: self._first(path).origin for path in self.claims}

    def _origin(self, path: str, moment: int) -> Content | None:
        """Return what a path held before the run, or UNKNOWN if that was put there only after `moment`."""
        first = self._first(path)
        if first.origin and first.origin.is_file and first.origin.modified > moment and not first.appended:
            return UNKNOWN
        return first.origin

    def at_snapshot(self, marks: dict[int, int | None], moment: int, *, forced: bool) -> Plan:
        """Plan the files at each rank's mark. A rank has None if its journal has no record of the snapshot."""
        tracker, plan = self._tracker, Plan()
        known = {each.rank: mark for each in self.journals if (mark := marks.get(each.rank)) is not None}
        manifests = {each.rank: each.manifest(known[each.rank]) for each in self.journals if each.rank in known}
        for path, journals in self.claims.items():
            heard = [each for each in journals if not each.records[path].unseen] or journals
            changes = [(change, each) for each in heard if (change := manifests.get(each.rank, {}).get(path))]
            change, author = max(changes, key=lambda pair: pair[0].time, default=(None, None))
            content = change.content if change else self._origin(path, moment)
            is_new = self._first(path).entered >= self._owner(path).notes.get(AWAY, 0)
            if any(each.rank not in known for each in journals):
                if not (is_new and content is None):
                    plan[path] = UNKNOWN
            elif any(known[each.rank] <= each.records[path].foreign for each in journals):
                plan[path] = UNKNOWN
                if path in self.own and self._is_written(path) and not same(content, self._journal.found.get(path)):
                    self.troubles[path] = "changed"
            elif not change and path in tracker.touched and (content is None or (forced and os.path.lexists(path))):
                continue  # An edited set-up has made it, or has named it otherwise than the first did.
            else:
                plan[path] = content
                if change and content == UNKNOWN and path in self.own:
                    self.troubles[path] = "unsettled"
                elif content and author and author is not self._journal and path in self.own:
                    tracker.keep(path, content, PASSING)  # No mark of this rank's refers to it.
        return plan

    def forsaken(self, touched: Collection[str]) -> list[str]:
        """Return what the first set-up made and an edited one has had nothing to do with, such as its old folder."""
        used = {*touched, *(above for path in touched for above in parents(path))}
        made = {path for path in self.claims if self._first(path).site.startswith("set-up")}
        tops = {path for path in made - used if self._first(path).origin is None and not os.path.lexists(path)}
        return [path for path in self.claims if path in tops or not tops.isdisjoint(parents(path))]

    def without_snapshot(self, run_began: int) -> Plan:
        """Plan for a run that starts again from its first step: only what is somebody else's goes back."""
        plan, began = Plan(), self._journal.notes.get(AWAY, 0)
        for path in self.own.intersection(self._journal.found):
            record, found = self._tracker.records[path], self._journal.found[path]
            is_strangers = (
                found and record.entered >= began and (found.is_folder or run_began <= found.modified < began)
            )
            if (record.foreign >= ORIGIN or is_strangers) and (record.last is None or record.changed < began):
                plan.update({} if found and found.is_folder else {path: UNKNOWN})
            if record.foreign >= ORIGIN and record.appended and self._is_written(path):
                self.troubles[path] = "changed"
        return plan

    def as_found(self, *, keep_new: bool, but: Collection[str] = ()) -> Plan:
        """Plan the files as they were before the resume. With `keep_new`, what set-up alone has made stays."""
        plan = Plan()
        for path in self.own.intersection(self._journal.found).difference(but):
            record = self._tracker.records[path]
            is_new = record.entered >= self._journal.notes.get(AWAY, 0) and self._journal.found[path] is None
            if not (keep_new and is_new):
                plan[path] = UNKNOWN
        return plan

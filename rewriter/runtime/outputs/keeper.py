"""Ties the journal to the run: a mark goes into every link, and a resume passes through the marks of its chain."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Any

from rewriter.errors import DetrainError
from rewriter.runtime.observer import Observer
from rewriter.runtime.outputs import aliases, others, stamps, unclaimed, words
from rewriter.runtime.outputs.journal import Journal
from rewriter.runtime.outputs.ledger import LOG, ORIGIN
from rewriter.runtime.outputs.opening import open_journal
from rewriter.runtime.outputs.replay import Replay
from rewriter.runtime.outputs.watch import Watch
from rewriter.store import disk, names, users_home

if TYPE_CHECKING:
    from rewriter.runtime.loops import Loop
    from rewriter.runtime.process import Process
    from rewriter.store import Checkpoint, Run

Saved = tuple[str | None, int, dict[str, Any]]
"""What a link holds: the journal's name, a mark, and the variables that stand in the outputs' names."""

_CHAINS = "checkpoints"
_MOST_NAMES = 300
_LONGEST_UNSAVED_SECONDS = 600.0


class Keeper(Observer):
    def __init__(self, process: Process) -> None:
        self.process, self.watch = process, Watch(process, self._record_beginning)
        self.flushers: list[Callable[[], None]] = []
        self._replay: Replay | None = None
        self._run: Run | None = None
        self._resumed_from: Checkpoint | None = None
        self._inherited: Journal | None = None
        self._marks: dict[str, int] = {}
        """By the id of each link in the chain."""
        self._latest = ORIGIN
        self._restored = self._rewound = False
        self._deferred: Saved | None = None
        self.after_restore: Callable[[], None] = lambda: None

    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        process, watch = self.process, self.watch
        self._run, self._resumed_from = run, checkpoint
        for folder in {run.folder, users_home(run)}:
            watch.scope.exclude_run(os.path.realpath(folder))
        watch.began = run.created
        try:
            with watch.own_work():
                watch.journal = open_journal(process, run, checkpoint)
        except (OSError, DetrainError) as error:
            watch.journal, watch.failure = None, error
        had_files = bool(watch.journal and watch.journal.entries)
        watch.attempt(self._begin)
        if (checkpoint and checkpoint.ranks > 1) or (had_files and process.ranks > 1):
            with watch.own_work():
                if not others.wait_for_ranks(run.folder, process.rank, process.ranks):
                    process.warn("outputs", "other ranks have not set their files aside, so set-up may find them")
        if self._replay and checkpoint is None:  # No link will be restored.
            self._catch_up()
        self._report()

    def _begin(self, journal: Journal) -> None:
        if self._inherited:
            self._take_over(journal, self._inherited)
        elif journal.entries:
            first_arguments = self._resumed_from.run.record.get("args", []) if self._resumed_from else []
            replay = Replay(self.watch, journal, first_arguments)
            if self._resumed_from or replay.rewind.is_away or not _has_trained_unsaved(journal):
                self._replay, self._rewound = replay, True
                replay.begin()
            else:
                replay.leave_files()
                self.process.say("the last attempt left no checkpoint, so the files that it wrote stay where they are")

    def _take_over(self, journal: Journal, old: Journal) -> None:
        """Set-up has run under another run's journal, and will not run again."""
        journal.handles, journal.maybe_held = old.handles, old.maybe_held
        for path, site in old.touched.items():
            if entry := old.entries.get(path):
                journal.enter(path, site, existed=entry.origin is not None)
                journal.cut(path)

    def abandoned(self) -> bool:
        journal, opening = self.watch.journal, self._session().opening
        if journal is None or not journal.entries:
            return False
        again: bool = opening.can_relaunch()
        self._flush()
        if self._replay is None:  # Nothing was set aside, so set-up has seen the files as a new run would.
            again = False
            with self.watch.own_work():
                journal.ledger.close()
                shutil.rmtree(journal.ledger.folder, ignore_errors=True)
        else:
            replay = self._replay
            self.watch.attempt(lambda _: replay.put_back(for_good=again))
            journal.ledger.close()
        self._replay, self._inherited, self.watch.journal = None, journal, None
        return again

    def entered(self, loop: Loop) -> None:
        if self.watch.stage == "loop":
            return
        self.watch.stage = "loop"
        if self._resumed_from is None:
            self.watch.ghosts.lay()
        if self.watch.journal and self.watch.journal.entries:
            self.watch.attempt(self._end_set_up)

    def _end_set_up(self, journal: Journal) -> None:
        journal.ledger.note("wrapped", True)
        unclaimed.confirm_staying(journal)
        if self._session().opening.checkpoint is None:
            unclaimed.write_off(journal)
            unclaimed.note_prepared(journal)
            self._record_beginning()

    def _record_beginning(self) -> None:
        if self.process.session:
            self.process.session.opening.record_beginning()

    def restored(self, loop: Loop) -> None:
        if self._deferred:
            saved, self._deferred = self._deferred, None
            self._restore(saved)
        if self._replay and not self._is_catching_up():
            self._catch_up()
        self._report()

    def read(self) -> Saved:
        if self.watch.journal is None or not self.watch.journal.entries:
            self._report()
            return None, ORIGIN, {}
        if self._replay and not self._is_catching_up():
            self._catch_up()
        self._flush()
        saved: Saved | None = self.watch.attempt(self._mark)
        self._report()
        return saved or ("", ORIGIN, {})

    def _mark(self, journal: Journal) -> Saved:
        chain = self._chain()
        if "name" not in journal.ledger.notes:
            journal.ledger.note("name", disk.token())
        if self.process.ranks > 1:  # One rank often deletes what the others wrote.
            journal.dirty.update(islice((path for path, cut in journal.at_head.items() if cut), _MOST_NAMES))
        unclaimed.settle(journal)
        self._latest = journal.mark()
        if self._replay is None:
            journal.collect(chain.union(*journal.ledger.notes.get(_CHAINS, {}).values()))
        outputs = "\0".join(map(journal.ledger.shorten, islice(journal.entries, _MOST_NAMES)))
        return journal.ledger.notes["name"], self._latest, stamps.in_names(self.process, outputs)

    def write(self, saved: Saved) -> None:
        if self.process.team:  # The ranks must meet, and only those whose restore has got this far would come.
            self._deferred = saved
        else:
            self._restore(saved)

    def _restore(self, saved: Saved) -> None:
        name, number, first_names = saved
        watch, replay, team, edited = self.watch, self._replay, self.process.team, self._session().forced
        ledger = watch.journal.ledger if watch.journal else None
        known = not ledger or name is None or (name == ledger.notes.get("name") and number in {ORIGIN, *ledger.marks})
        mark = number if known else None
        if not team:
            self._chain()
        self._latest, self._restored = mark or ORIGIN, True
        self._flush()
        folders = watch.attempt(lambda _: replay and replay.match(mark, edited=edited))
        shared = {new: first for each in team.exchange(folders) for new, first in (each or {}).items()} if team else {}
        if team and shared:
            watch.attempt(lambda _: replay.heed(shared) if replay else None)
            team.exchange(None)
        watch.attempt(lambda _: replay.join() if replay else None)
        if team and shared:
            team.exchange(None)
        watch.attempt(lambda _: replay.arrive(mark, first_names, edited=edited) if replay else None)
        if team:
            self._chain()
            team.exchange(None)  # A rank may be about to read what another has yet to put back.
        self.after_restore()
        if not known:
            text = "the journal of the script's files has no record of this checkpoint, so they are not put back"
            self.process.say(text) if edited else self.process.warn("outputs", text)

    def saved(self, number: int, step: int, pause_seconds: float) -> None:
        if self.watch.journal and self.watch.journal.entries:
            self.watch.attempt(lambda journal: self._note_chain(journal, number))

    def _note_chain(self, journal: Journal, number: int) -> None:
        """The writer has finished with every checkpoint before this one, so those that are not on disk are gone."""
        assert self._run
        there = {entry.number for entry in names.scan(self._run.folder / names.FOLDER) if entry.kind == "json"}
        chains = {int(key): marks for key, marks in journal.ledger.notes.get(_CHAINS, {}).items() if int(key) in there}
        chains[number] = sorted(self._chain())
        journal.ledger.note(_CHAINS, {str(key): marks for key, marks in chains.items()})
        # With several ranks the newest checkpoints may not be complete yet.
        recent = [mark for key in sorted(chains)[-3 if self.process.ranks > 1 else -2 :] for mark in chains[key]]
        if self._replay is None:
            journal.collect({mark for marks in chains.values() for mark in marks}, recent)

    def committed(self, number: int, seconds: float) -> None:
        """After a power cut the files must reach as far as the checkpoint. This runs beside the training."""
        if (journal := self.watch.journal) is None or not journal.unsynced:
            return
        with self.watch.lock:
            paths, journal.unsynced = journal.unsynced, set()
        for path in (*paths, str(journal.ledger.folder / LOG)):
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
                try:
                    disk.sync(descriptor)
                finally:
                    os.close(descriptor)

    def closed(self, finished: bool) -> None:
        def close(journal: Journal) -> None:
            if replay:
                replay.put_back(for_good=True)
            aliases.unlink(journal)
            # A branch returns its source's results when it ends. Any run returns what it took if its set-up fails.
            if (finished and self._resumed_from) or (not finished and not self._resumed_from and in_set_up):
                unclaimed.give_back(journal)
            if self._rewound and in_set_up and not finished:
                missed.extend(unclaimed.try_staying(journal, getattr(sys, "last_value", None)))
            chains = journal.ledger.notes.get(_CHAINS, {})
            if finished and chains:
                journal.collect(self._chain().union(chains[max(chains, key=int)]))
            journal.vault.tidy()

        if self._replay and (finished or (self._restored and not self._is_catching_up())):
            self._catch_up()
        replay, self._replay = self._replay, None
        in_set_up, missed = self.watch.stage == "set-up", list[str]()
        if self.watch.journal and self.watch.journal.entries:
            self._flush()
            self.watch.attempt(close)
        if missed:
            opening = self._session().opening
            again = opening.can_relaunch()
            self.process.say(words.of_missed(missed, again))
            if again:
                opening.launch.again()

    def forked(self) -> None:
        """What a child process writes is not journalled."""
        journal, self.watch.journal, self._replay = self.watch.journal, None, None
        self.watch.lock = threading.RLock()  # Another thread may have held it.
        self.watch.ghosts.lay()
        if journal and journal.handles:
            others.note_child(journal.ledger.folder)

    def _catch_up(self) -> None:
        replay, news = self._replay, list[str]()
        assert replay

        def finish(journal: Journal) -> None:
            if self._resumed_from:
                self.watch.ghosts.lay()
                self._note_chain(journal, self._resumed_from.number)
            if self._run and (self._resumed_from is None or self._resumed_from.run.folder != self._run.folder):
                unclaimed.owe(journal, replay.rewind.found())
            news.extend(words.of_resume(replay.joined, replay.finish(), journal))

        self.watch.attempt(finish)
        self._report()
        self._replay = None
        for line in news:
            self.process.say(line)

    def _is_catching_up(self) -> bool:
        session = self._session()
        return bool(session.top.pending) or any(loop.pending or loop.target for loop in session.active)

    def _chain(self) -> set[int]:
        """A link that we have not seen yet was made, or restored, with the mark that we last dealt in."""
        self._marks = {link.id: self._marks.get(link.id, self._latest) for link in self._session().top.entry.links()}
        return set(self._marks.values())

    def _session(self) -> Any:
        return self.process.session

    def _flush(self) -> None:
        """Not under the lock: another thread may hold a file's own lock while it waits for ours."""
        for flush in self.flushers:
            flush()
        for handle in tuple(self.watch.journal.handles if self.watch.journal else ()):
            handle.flush()

    def _report(self) -> None:
        if (failure := self.watch.failure) is not None:
            self.watch.failure = None
            self.process.warn(
                "outputs", words.of_failure(failure, self._run.folder / others.JOURNAL if self._run else None)
            )
        if self._replay and self._replay.rewind.troubles:
            troubles = dict(self._replay.rewind.troubles)
            self._replay.rewind.troubles.clear()
            for text in words.of_troubles(troubles, self._replay.journal):
                self.process.warn("outputs", text)


def _has_trained_unsaved(journal: Journal) -> bool:
    """A run may train for hours with no checkpoint, as after `--seed-only`. Its files are then all that it has."""
    notes = journal.ledger.notes
    seconds: float = (journal.ledger.folder / LOG).stat().st_mtime - notes.get("began", 0)
    return "wrapped" not in notes or seconds > _LONGEST_UNSAVED_SECONDS

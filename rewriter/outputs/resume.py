"""Ties the journal to the run: each snapshot stores a mark, and a resume takes the files to each of those in turn."""

from __future__ import annotations

import ast
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from rewriter import debug, messages
from rewriter.outputs import arrival, copies, departed, migration, names, notices, others, set_aside, start
from rewriter.outputs.contents import UNKNOWN
from rewriter.outputs.discovery import COMMON, DECLARED, TICK
from rewriter.outputs.hooks import Hooks, resolve
from rewriter.outputs.journal import AWAY, LOG, ORIGIN, OWED
from rewriter.outputs.plans import Plan, Planner
from rewriter.outputs.rollback import Rollback, carry_out, come_back, put_back
from rewriter.outputs.scope import Scope
from rewriter.outputs.tracker import Tracker
from rewriter.process import Process
from rewriter.process.observer import LoopView, Observer, RunView
from rewriter.script import calls
from rewriter.store import Checkpoint, Run, disk, users_home
from rewriter.store import names as stored

Saved = tuple[Any, ...]
"""What a snapshot holds: the journal's name, a mark, variables for `migration.give_back_names`, and the time.

With another number of ranks, `departed.adapt` adds the marks of those that are gone.
"""

_CHAINS = "checkpoints"


class OutputFiles(Observer):
    """The script's files as a piece of global state: `read` makes a mark, and `write` rolls them back to one."""

    def __init__(self, process: Process) -> None:
        self.process, self.hooks = process, Hooks(Scope(process.project, str(process.root)), self._failed)
        self.hooks.on_new_site = self._new_site
        self.after_restore: Callable[[], None] = lambda: None
        self._failure: Exception | None = None
        self._resumed_from: Checkpoint | None = None
        self._copier: copies.Copier | None = None
        self._inherited: Tracker | None = None
        self._marks: dict[str, int] = {}
        """The mark of each snapshot, by its id."""
        self._latest, self._run_began, self._saves = ORIGIN, 0, 0
        self._deferred: Saved | None = None
        self._plan: Plan | None = None
        """The plan for the last snapshot that was restored."""
        self._troubles: dict[str, str] = {}
        self._first_names: dict[str, Any] = {}
        self._departed: dict[int, int] = {}
        self._hides_later = False
        self._is_whole = False
        """A snapshot's files have been restored, all of them."""

    @property
    def _session(self) -> RunView:
        assert self.process.session
        return self.process.session

    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        process, hooks = self.process, self.hooks
        self._resumed_from, self._run_began = checkpoint, start.began(run, checkpoint)
        for folder in {run.folder, users_home(run)}:
            hooks.scope.exclude_run(os.path.realpath(folder))
        with hooks.own_work():
            indexes = start.arrive_on_rank(process, run, checkpoint)
            hooks.follow(tracker := start.open_tracker(process, run))
            tracker.fetch, limit = copies.fetcher(indexes.values(), tracker), copies.size_limit(process)
            arrival.note_machine(tracker.journal, process, run)
            warn = functools.partial(process.warn, "outputs")
            self._copier = copies.Copier(hooks, limit, warn, indexes.get(process.rank)) if limit else None
        hooks.attempt(self._begin)

    def _begin(self, tracker: Tracker) -> None:
        hooks, journal = self.hooks, tracker.journal
        assert hooks.discovery
        hooks.discovery.run_began, tracker.has_ranks = self._run_began, self.process.ranks > 1
        if self._inherited:
            start.take_over(tracker, self._inherited)
            return
        if self._resumed_from:
            journal.notes.setdefault(AWAY, tracker.began)
        if self._resumed_from or self.process.is_replay:
            hooks.forgives_all = not journal.marks  # The journal is lost, or set-up made no folder.
        if self.process.ranks > 1 and self._resumed_from:
            others.note_child(journal.folder)
        hooks.standing = Planner(tracker).made_folders()
        if tracker.is_away and not self.process.rank:
            folders = [folder for folder, (how, _) in journal.folders.items() if how != COMMON]
            with debug.suppress(OSError):  # No harm is in sight yet.
                hooks.discovery.protect_recent([os.getcwd(), *folders, *hooks.standing], deep=False)
        if tracker.is_away and (later := names.later_experiments(journal)):
            self._hides_later = True
            names.leave_out_of_listings(self.process.patcher, later, lambda: self._hides_later and not hooks.is_quiet())

    def _failed(self, error: Exception, at_stake: str | None) -> None:
        """Training goes on without the journal, but a resume stops before it destroys anything."""
        tracker = self.hooks.tracker
        if tracker and at_stake is not None:
            with self.hooks.own_work():
                rivals = (each for each in tracker.others.runs() if at_stake in each.records)
                if tracker.is_away or (tracker.in_set_up and any(map(others.is_unfinished, rivals))):
                    raise messages.stop(notices.of_danger(error, at_stake, tracker.journal.folder))
        self._failure = error

    def _new_site(self) -> None:
        """The script writes from a new place in its code. Note what a run that never saves will need to be rerun."""
        tracker, project = self.hooks.tracker, self.process.project
        if tracker and self.process.session:
            # After `--seed-only` the script has our header and nothing else. Under `run` its text has neither.
            nodes = list(ast.walk(tree)) if (tree := project.tree(project.script)) else []
            wrapped = not any(map(calls.is_start, nodes)) or any(map(calls.is_wrapper, nodes))
            modules = (module for name, module in project.modules().items() if name != "__main__")
            if wrapped or not tracker.in_set_up or any(calls.ALIAS in vars(module) for module in modules):
                tracker.journal.note("wrapped", True)
            self._session.record_beginning()

    def entered(self, loop: LoopView) -> None:
        if loop.will_restore:
            self._chain()  # The snapshot before may have been taken anew, with a mark of its own.
        if self.hooks.tracker and self.hooks.tracker.in_set_up:
            self.end_set_up()

    def end_set_up(self) -> None:
        """A loop is entered, or the script leaves the training to processes that it starts."""

        def end(tracker: Tracker) -> None:
            assert hooks.discovery
            hooks.discovery.claimed.update(self._session.absent_inputs())
            tracker.has_ranks = self.process.ranks > 1  # A trainer may have started the others by now.
            hooks.discovery.release_bystanders()
            hooks.discovery.scan()
            tracker.look_again()
            tracker.in_set_up, hooks.discovery.since = False, time.time_ns() - TICK
            held = {*tracker.raw, *tracker.holders, *(str(each.path) for each in tracker.handles)}
            for path in held & tracker.records.keys():
                tracker.journal.change(path, in_steps=True)
                hooks.discovery.use(os.path.dirname(path), DECLARED)
            if tracker.records and not self._resumed_from:
                tracker.journal.note("wrapped", True)
                tracker.journal.note("ready", hooks.discovery.since)
                tracker.journal.note("downloads", sorted(map(tracker.journal.shorten, hooks.scope.downloads)) or None)
                self._session.record_beginning()

        hooks, self._hides_later, self.hooks.forgives_all = self.hooks, False, False
        hooks.read_in_set_up = dict(hooks.reads)
        self._flush()
        hooks.attempt(end)
        touched = hooks.tracker.touched if hooks.tracker else {}
        if self._resumed_from and (path := arrival.left_behind(self.process, self._resumed_from, list(touched))):
            self.process.warn("outputs", notices.of_old_place(path))
        if not self._resumed_from:
            self._end_resume()

    def starting_process(self, original: Callable[..., None], child: Any) -> None:
        """End set-up when the script starts a process: the parent of `mp.spawn` never enters a loop."""
        tracker = self.hooks.tracker
        if tracker and tracker.is_away and not self._resumed_from and not child.daemon:
            self.end_set_up()
        self.hooks.start_process(original, child)

    def read(self) -> Saved:
        """Record the files as they are now, and return what the snapshot is to store."""
        if not self._session.is_resuming:
            self._end_resume()
        self._flush()
        saved = self.hooks.attempt(self._mark) if self.hooks.tracker else (None, ORIGIN)
        self._report()
        return (*(saved or ("", ORIGIN)), self._first_names, time.time_ns())

    def _mark(self, tracker: Tracker) -> tuple[str | None, int]:
        journal, chain = tracker.journal, self._chain()
        assert self.hooks.discovery
        self.hooks.discovery.scan()
        if not (journal.records or journal.marks):
            return None, ORIGIN
        journal.note("name", journal.notes.get("name") or disk.token())
        self._latest = tracker.mark()
        if not tracker.is_away:
            tracker.collect(chain.union(*journal.notes.get(_CHAINS, {}).values()))
        journal.check()
        return journal.notes["name"], self._latest

    def write(self, saved: Saved) -> None:
        """Bring the files back to what `read` recorded."""
        if self._session.has_peers:  # The ranks must meet, and only those whose restore has got this far would come.
            self._deferred = saved
        else:
            self._restore(saved)

    def restored(self, loop: LoopView) -> None:
        if self._deferred:
            saved, self._deferred = self._deferred, None
            self._restore(saved)
        if not self._session.is_resuming:
            self._end_resume()

    def _together(self, step: Callable[[Tracker], Any]) -> list[Any]:
        """Take one step of a restore, wait for the other ranks, and return what each got. A failure stops them all."""
        try:
            with self.hooks.own_work():
                result = [step(self.hooks.tracker) if self.hooks.tracker else None, None]
        except OSError as error:
            assert self.hooks.tracker
            result = [None, notices.of_danger(error, "the script's files", self.hooks.tracker.journal.folder)]
        results = self._session.exchange(result)
        if failure := next((failure for _, failure in results if failure), None):
            raise messages.stop(failure)
        return [value for value, _ in results]

    def _restore(self, saved: Saved) -> None:
        name, number, self._first_names = saved[:3]
        moment = saved[3] if saved[3:] else self._run_began  # Release 0.1 stored no time.
        hooks, forced, self._is_whole = self.hooks, self._session.forced, False
        self._departed = saved[4] if saved[4:] else {}
        number = self._latest if number is None else number  # A new rank's files stay as they are.
        own = self.process.rank if self._session.has_peers else 0
        debug.log(f"taking the script's files to mark {number} of journal {name}")

        def survey(tracker: Tracker) -> tuple[int | None, bool]:
            journal = tracker.journal
            assert hooks.discovery
            hooks.discovery.scan()
            tracker.look_again()
            is_known = name is None or (name == journal.notes.get("name") and number in {ORIGIN, *journal.marks})
            return number if is_known else None, bool(journal.records)

        def plan(tracker: Tracker) -> tuple[Planner, Plan]:
            planner = Planner(tracker, are_running=True)
            everyone = {**dict(enumerate(marks)), **departed.known_marks(tracker, self._departed)}
            return planner, planner.at_snapshot(everyone, moment, forced=forced)

        def prepare(tracker: Tracker) -> None:
            for path in Planner(tracker).own:
                tracker.settle(path)
            planner, wanted = plan(tracker)
            if forced:
                forsaken.update(planner.forsaken([path for each in touched for path in each or ()]))
            rollbacks.append(Rollback(tracker, planner, wanted | dict.fromkeys(forsaken, UNKNOWN)))
            self._plan, self._troubles = wanted, planner.troubles

        def arrive(tracker: Tracker) -> None:
            for path in forsaken & tracker.records.keys():
                tracker.forget(path)
                tracker.journal.put("found", path, None)
            tracker.go_on_from(self._latest)
            tracker.dirty.update(departed.paths(tracker, self._departed))
            hooks.standing = {
                path for path, content in (self._plan or {}).items() if not content and os.path.isdir(path)
            }
            names.link(tracker.journal, pairs)
            _open_delayed_logs(self._plan or {})

        if not self._session.has_peers:
            self._chain()
        self._flush()
        reports = [each or (ORIGIN, False) for each in self._together(survey)]
        marks = [mark for mark, _ in reports]
        self._latest, self._plan = marks[own] or ORIGIN, self._plan or {}
        if any(has_files for _, has_files in reports):
            found = self._together(
                lambda tracker: names.match(tracker, plan(tracker)[1], self._plan or {}, forced=forced)
            )
            pairs = found[own] or {}
            if every := {new: first for each in found for new, first in (each or {}).items()}:
                self._join(pairs, every)
            touched = self._together(lambda tracker: list(tracker.touched) if forced else None)
            rollbacks, forsaken = list[Rollback](), set[str]()
            self._together(prepare)
            for index in range(Rollback.STEPS):
                self._together(lambda _: rollbacks[0].steps()[index]())  # noqa: B023
            self._together(arrive)
        if self._session.has_peers:
            self._chain()
        if self._first_names and not forced:
            migration.give_back_names(self.process, self._first_names)
        self._is_whole = True
        self.after_restore()
        if None in marks and not self.process.rank:
            self.process.say(notices.NO_RECORD) if forced else self.process.warn("outputs", notices.NO_RECORD)

    def _join(self, own: dict[str, str], every: dict[str, str]) -> None:
        """Move what set-up made under new names to the first names. Any rank may have written into such a folder."""
        tracker = self.hooks.tracker
        if tracker:
            names.move_files(list(tracker.touched), every)
        self._together(lambda _: None)
        names.remove_folders(own)
        for path in [path for path in tracker.records if names.translate(path, every) != path] if tracker else ():
            assert tracker
            with self.hooks.own_work():
                tracker.forget(path)
        if firsts := [first for first in own.values() if os.path.dirname(first) not in own.values()]:
            self.process.say(f"going on in the run's first {', '.join(map(notices.short, firsts))}")

    def remove_tree(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        """`TemporaryDirectory` may hold a new name, which is now our link to the first folder."""
        links = names.links(self.hooks.tracker.journal) if self.hooks.tracker else {}
        first = links and links.get(resolve(path, kwargs.get("dir_fd"), follow=False) or "")
        original(first or path, *args, **kwargs)

    def _end_resume(self) -> None:
        """The resume is over, and the files are the run's again."""

        def finish(tracker: Tracker) -> None:
            if self._resumed_from:
                self._note_chain(tracker, self._resumed_from.number)
            if self._plan is None:
                planner = Planner(tracker)
                carry_out([Rollback(tracker, planner, planner.without_snapshot(self._run_began))])
                tracker.dirty.update(tracker.records)
                self._troubles = planner.troubles
            if come_back(tracker, forced=self._session.forced):
                self.process.say(notices.of_kept(tracker))

        tracker = self.hooks.tracker
        if tracker and tracker.is_away:
            self.hooks.attempt(finish)
            for text in notices.of_troubles(self._troubles, tracker):
                self.process.warn("outputs", text)
        if tracker and self._departed and not self.process.rank:
            with self.hooks.own_work():
                departed.retire(tracker.journal.run, self.process.ranks)
            self._departed = {}
        self._report()

    def saving(self, number: int) -> Callable[[], None] | None:
        """Return the work of copying the files that this checkpoint needs."""
        copier, marks = self._copier, self._chain()
        return self.hooks.attempt(
            lambda tracker: copier.job(number, marks) if copier and tracker.journal.marks else None
        )

    def saved(self, number: int, step: int, pause_seconds: float) -> None:
        def note(tracker: Tracker) -> None:
            self._note_chain(tracker, number)
            # The kill came before the checkpoint after its last, so the run has now done those steps again.
            if self._saves == 2 and not self._session.forced:
                set_aside.give_back(tracker, [OWED])

        self._saves += 1
        self.hooks.attempt(note)

    def _note_chain(self, tracker: Tracker, number: int) -> None:
        """Note which marks a checkpoint needs, and drop those of checkpoints that have been pruned."""
        journal = tracker.journal
        if not journal.records:
            return
        there = {entry.number for entry in stored.scan(journal.run / stored.FOLDER) if entry.kind == "json"}
        chains = {int(key): marks for key, marks in journal.notes.get(_CHAINS, {}).items() if int(key) in there}
        chains[number] = sorted(self._chain())
        journal.note(_CHAINS, {str(key): marks for key, marks in chains.items()})
        # With several ranks the newest checkpoints may not be complete yet.
        recent = [mark for key in sorted(chains)[-3 if self.process.ranks > 1 else -2 :] for mark in chains[key]]
        if not tracker.is_away:
            tracker.collect({mark for marks in chains.values() for mark in marks}, recent)

    def committed(self, number: int, seconds: float) -> None:
        """Sync the files, so that after a power cut they reach as far as the checkpoint."""
        if (tracker := self.hooks.tracker) is None or not tracker.unsynced:
            return
        with self.hooks.lock:
            paths, tracker.unsynced = [path for path in tracker.unsynced if not tracker.is_held(path)], set()
        for path in (*paths, str(tracker.journal.folder / LOG)):
            with debug.suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
                try:
                    disk.sync(descriptor)
                finally:
                    os.close(descriptor)

    def abandoned(self) -> bool:
        again = self._session.can_relaunch()
        was_away = self._give_up(keep_own=not again, keep_new=not again)
        self._inherited, self._resumed_from = self.hooks.tracker, None
        self.hooks.stop()
        return again and was_away

    def _give_up(self, *, keep_own: bool, keep_new: bool) -> bool:
        """Leave the files as the resume found them, but perhaps for what this process wrote. Tell if any had moved."""

        def give_up(tracker: Tracker) -> bool:
            assert self.hooks.discovery
            self.hooks.discovery.release_bystanders()
            moved, own = bool(tracker.journal.found), set(tracker.touched) if keep_own else set()
            tracker.disturbed.update(path for path in own if os.path.isfile(path))
            for handle in () if keep_own else tracker.handles:
                if handle.path in tracker.journal.found and handle.is_open():
                    tracker.settle(path := str(handle.path))
                    if tracker.journal.found[path] or not keep_new:
                        handle.path = None
                        handle.point(os.devnull)
            if not keep_own:
                tracker.release_holders(close=True)
                tracker.raw.clear()
            names.unlink(tracker.journal)
            troubles = put_back([tracker], keep_new=keep_new, but=filter(os.path.isdir, own))
            for text in notices.of_troubles(troubles, tracker):
                messages.say(f"warning: {text} [outputs]")
            return moved

        self._flush()
        self._hides_later = False
        return bool(self.hooks.tracker and self.hooks.tracker.is_away and self.hooks.attempt(give_up))

    def closed(self, finished: bool) -> None:
        def close(tracker: Tracker) -> None:
            journal = tracker.journal
            assert self.hooks.discovery
            names.unlink(journal)
            self.hooks.discovery.release_bystanders()
            self.hooks.discovery.scan()
            tracker.look_again()
            set_aside.give_back(tracker, [OWED])
            chains = journal.notes.get(_CHAINS, {})
            is_over = session.run.record.get("state") == "finished"  # One rank may finish while another has crashed.
            if is_over and chains:
                last = self._chain().union(chains[max(chains, key=int)])
                older = () if self.process.settings.keep is None else chains.values()  # For replays.
                tracker.collect(last.union(*older), last)
            for record in tracker.records.values() if is_over else ():
                if record.origin and record.last and record.origin.name == record.last.name:
                    tracker.backups.drop(record.origin.name)
            tracker.backups.tidy()
            if self._copier:
                self._copier.prune()

        session, tracker = self._session, self.hooks.tracker
        if tracker is None:
            return
        is_clean, in_set_up = session.exited_cleanly, tracker.in_set_up
        if finished or (is_clean and not self._resumed_from) or (self._is_whole and not self._session.is_resuming):
            self._end_resume()
        elif tracker.is_away:
            # A script that ends well with no loop had something else to do, and has done it with the wrong files.
            has_moved = not session.forced and any(tracker.journal.found.values())
            is_other = is_clean and in_set_up and has_moved
            again = is_other and session.can_relaunch()
            self._give_up(keep_own=is_other and not again, keep_new=not again)
            has_failed = hasattr(sys, "last_value") or messages.Stop.was_raised or session.was_stopped
            if is_other or (in_set_up and has_moved and not has_failed):
                self.process.say(notices.of_no_training(again))
            if again:
                session.pass_over()
        self._flush()
        self.hooks.attempt(close)

    def forked(self) -> None:
        """Stop following in a forked child. What it writes is discovered later, like a C library's files."""
        tracker = self.hooks.tracker
        self.hooks.forked()
        self._hides_later = False
        if tracker and (tracker.handles or tracker.raw or tracker.holders):
            others.note_child(tracker.journal.folder)

    def _chain(self) -> set[int]:
        """Return the marks of the open loops' snapshots. One that is new to us has the mark last made or restored."""
        self._marks = {each: self._marks.get(each, self._latest) for each in self._session.snapshot_ids()}
        return set(self._marks.values())

    def _flush(self) -> None:
        """Write out all buffers. Not under the lock: a thread may hold a file's own lock while it waits for ours."""
        for flush in self.process.flushers:
            flush()
        for handle in tuple(self.hooks.tracker.handles if self.hooks.tracker else ()):
            handle.flush()

    def _report(self) -> None:
        if self._failure is not None and self.hooks.tracker:
            failure, self._failure = self._failure, None
            self.process.warn("outputs", notices.of_failure(failure, self.hooks.tracker.journal.folder))


def _open_delayed_logs(plan: Plan) -> None:
    """A logging handler that opens its file at the first message would now empty the restored one."""
    logging = sys.modules.get("logging")
    loggers = [logging.root, *logging.root.manager.loggerDict.values()] if logging else []
    for handler in (handler for logger in loggers for handler in getattr(logger, "handlers", ())):
        is_waiting = logging and isinstance(handler, logging.FileHandler) and handler.stream is None
        if is_waiting and "w" in handler.mode and plan.get(os.path.realpath(handler.baseFilename)):
            handler.mode = "a"

"""A save, from the safe point to the report. One process and many ranks take the same path.

1. Is it due? The schedule says, at a safe point or at the end of a loop.
2. Agree with the other ranks, if any, on the checkpoint's number and on whether to stop.
3. Capture how the loop's state differs from its baseline, as a snapshot.
4. Hand the chain of snapshots to the writer, which commits it on a thread of its own.
5. Report how it went, and pass on the signal that was waiting for it.
"""

from __future__ import annotations

import math
import os
import signal
from time import monotonic
from typing import Any

from rewriter import debug, messages
from rewriter.distributed.rounds import Outcome
from rewriter.engine.chain import NO_JUMP, Entry
from rewriter.engine.loops import Loop, LoopStack
from rewriter.engine.schedule import Schedule
from rewriter.engine.selection import RunSelector
from rewriter.engine.signals import Signals
from rewriter.engine.unsavable import Reviewer
from rewriter.process import Process
from rewriter.state import shares
from rewriter.state.copying import Buffers
from rewriter.state.handler import SaveLater
from rewriter.state.snapshot import capture
from rewriter.store import LoopSnapshot, Writer, location, next_number

_MOST_POSTPONED = 200


class Saver:
    """Takes the snapshots of a session's loops, and has them written. The loops' drivers call it.

    A `place` is what a loop's driver needs to go on from a snapshot: JSON, or a function that returns it.
    """

    def __init__(self, process: Process, selector: RunSelector, loops: LoopStack, signals: Signals) -> None:
        self._process, self._selector, self._loops, self._signals = process, selector, loops, signals
        self.schedule = Schedule(process.settings.every)
        self._buffers = Buffers()
        self._reviewer = Reviewer(process, loops)
        self._writer: Writer | None = None
        self._number = self._postponed = 0
        self._failures: list[Exception] = []
        self._damage: list[Exception] = []

    # 1. Is it due?

    def may_save(self) -> bool:
        """Not while a resume has yet to reach its checkpoint, nor after the script's own signal handler has run."""
        return not self._loops.is_catching_up() and monotonic() >= self._signals.distrusted_until

    def at_safe_point(self, loop: Loop, place: Any) -> None:
        if self.schedule.is_due(self._loops.step) and loop.is_savable:
            self.save(loop, place)

    def before_iteration(self, loop: Loop, place: Any) -> None:
        """Take a snapshot of an outer loop, if a save may fall within its next iteration and need one."""
        is_possible = loop.is_savable and not loop.covered and self.may_save()
        if is_possible and self.schedule.wants_parent(self._loops.step, loop.cost, *loop.longest):
            self._capture_for_later(loop, place)

    def at_end(self, loop: Loop, place: Any) -> None:
        """Keep the end of a loop, so that a resume need not go through it again."""
        snapshot = loop.entry.snapshot
        if not loop.baseline or (snapshot and (snapshot.meta["ended"] or snapshot.meta.get("exit"))):
            return
        is_wanted = self.schedule.is_wanted_at_end(self._signals.pending)
        if is_wanted or (loop.outer is None and loop.parent.wants_end_of(loop, self.schedule)):
            self.save(loop, place, ended=True)
        elif loop.outer and self.may_save() and loop.outer.wants_end_of(loop, self.schedule):
            self._capture_for_later(loop, place, ended=True)

    def wants_exit(self, loop: Loop) -> bool:
        """Tell whether to keep the state at a `break` or a `return`. Not if a signal may have led the script there."""
        if not (loop.baseline and self.may_save()) or self._signals.has_reached_script:
            return False
        return bool(self._signals.pending) or loop.parent.wants_end_of(loop, self.schedule)

    def at_exit(self, loop: Loop, place: Any, leaves_all: bool) -> None:
        """Keep the state at a `break` or a `return`. With `leaves_all`, the loops around this one are left too."""
        is_alone = self._selector.coordinator is None
        leaves_all = loop.outer is None or (leaves_all and is_alone)
        if self.wants_exit(loop) or (leaves_all and loop.outer and self.wants_exit(self._loops.active[0])):
            loop.entry.exit = Entry(loop.mark)
            if leaves_all or (self._signals.pending and is_alone):
                self.save(loop, place, ended=True)
            else:
                self._capture_for_later(loop, place)

    def late_from(self) -> float:
        """Return the time from which a loop that begins now, and cannot be saved as it is, may become a late one."""
        holder = self._loops.innermost_saved()
        if holder is None or self._selector.coordinator or self._loops.has_lost_loop:  # Ranks would differ in step.
            return math.inf
        return 0.0 if holder.pending else monotonic() + holder.patience

    def wants_late_loop(self) -> bool:
        """Tell whether to enter a late loop at this step. A resume does so just where its checkpoint did."""
        holder, step = self._loops.innermost_saved(), self._loops.step
        return holder is not None and (holder.awaited_step(step) == step or self.may_save())

    # 2. Agree, and take the other steps in order.

    def save(self, loop: Loop, place: Any, ended: bool = False) -> None:
        """Write a checkpoint, or this rank's part of one."""
        signals, step = self._signals, self._loops.step
        agreed = self.schedule.agree(signals.pending, ended)
        if agreed.absent:
            self._go_on_without(agreed.absent[0], loop)
            return
        is_stopping = bool(agreed.signals)
        if signal.SIGTERM in agreed.signals:  # It may have come to another rank only.
            signals.note(signal.SIGTERM)
        debug.log(f"a save is due at step {step}, {'at the end of' if ended else 'in'} {loop}: {agreed}")

        began = monotonic()
        outcome = self.capture(loop, place, ended) if self.may_save() else self._skip(is_last=ended or is_stopping)
        if outcome == "saved":
            self._postponed = 0
            if is_stopping:
                outcome = self._write_and_wait(step, began, agreed.number)
            else:
                self._write(step, began, agreed.number)

        self.report_failures()
        outcome = self.schedule.conclude(agreed, outcome, step, loop.cost, ended)
        if outcome == "postponed":
            return
        if is_stopping:
            if outcome == "saved":
                self._report_stop()
            signals.deliver(loop.frame)
        elif signals.pending:
            self.schedule.request()

    def _go_on_without(self, rank: int, loop: Loop) -> None:
        """A rank has ended, so no checkpoint can be whole. Skip the save, but do not hold back a signal."""
        self.schedule.restart(self._loops.step)
        if self._signals.pending:
            self._signals.deliver(loop.frame)
        else:
            self._process.warn("ranks", f"rank {rank} has ended, so nothing more can be saved")

    def _skip(self, is_last: bool) -> Outcome:
        why = "the checkpoint on disk is further" if self._loops.is_catching_up() else "a signal handler has run"
        debug.log(f"the save is skipped: {why}")
        if self._signals.distrusted_until == math.inf and not is_last:
            self._process.warn("handler", "nothing is saved after the script's own signal handler has run")
        return "failed"

    # 3. Capture.

    def capture(self, loop: Loop, place: Any, ended: bool = False) -> Outcome:
        """Make the present state the loop's snapshot in the chain. A failure is reported, and training goes on."""
        if loop.baseline is None:
            return "failed"
        entry = loop.entry.exit or loop.entry
        self._reclaim_buffers(entry)
        began = monotonic()
        before = Entry({}, entry.snapshot, children=entry.children)
        entry.snapshot, entry.children = None, []
        try:
            with self._process.state.threads_at_rest():
                self._loops.add_late_modules(loop)
                taken = capture(loop.baseline, self._buffers)
                entry.lent = taken.lent
                replay = self._reviewer.review(loop, taken.problems)
        except SaveLater as reason:
            debug.log(f"the snapshot of {loop} is postponed: {reason}")
            if all(snapshot.stored for snapshot in before.snapshots()):  # The buffers of any other are gone.
                entry.snapshot, entry.children = before.snapshot, before.children
            return self._postpone(f"{loop} has had no safe point for long: {reason}")
        except Exception as error:
            self._process.warn("capture", f"{loop} was not saved: {messages.told(error)}")
            return "failed"
        meta = {"loop": f"{loop.file}:{loop.line}", "count": loop.count, "ended": ended, "step": self._loops.step}
        if entry is not loop.entry:
            if place and taken.problems:  # The statement that a resume jumps to may need what could not be saved.
                place = NO_JUMP
            meta |= {"ended": False, "exit": True}
        meta |= {"place": place() if callable(place) else place, "marks": loop.marks, "replay": replay}
        meta |= {"variables": taken.variables, "models": taken.models}
        meta |= {"shares": shares.VERSION} if self._process.state.takes_shares else {}
        entry.snapshot = LoopSnapshot(os.urandom(8).hex(), meta, taken.objects, taken.tensors)
        loop.covered, loop.cost = True, monotonic() - began
        debug.log(f"took a snapshot of {loop} after {loop.count} iterations, in {loop.cost:.4f} s")
        return "saved"

    def _capture_for_later(self, loop: Loop, place: Any, ended: bool = False) -> None:
        """Take a snapshot that stays in memory until a later save needs it."""
        self.capture(loop, place, ended)
        self.schedule.spend(loop.cost)

    def _reclaim_buffers(self, replaced: Entry) -> None:
        """Take back the memory of the snapshots that are on disk, and of those that a new one is about to replace."""
        if self._writer is not None:
            self._writer.wait(for_upload=False)
        stored = (each for each in self._loops.top.entry.family() if each.snapshot and each.snapshot.stored)
        for entry in (*replaced.family(), *stored):
            self._buffers.give_back(entry.lent)

    def _postpone(self, complaint: str) -> Outcome:
        self._postponed += 1
        if self._postponed < _MOST_POSTPONED:
            return "postponed"
        self._postponed = 0
        self._process.warn("postponed", complaint)
        return "failed"

    # 4. Hand to the writer.

    def _write(self, step: int, began: float, number: int | None = None) -> None:
        self._selector.record_identity()
        try:
            writer = self.writer()
        except OSError as error:
            self._failures.append(error)
            return
        number = self._number if number is None else number
        position = ", ".join(f"{loop.file}:{loop.line} after {loop.count}" for loop in self._loops.active)
        debug.log(f"checkpoint {number} goes to the writer: step {step}, {position}")
        jobs = [job for observer in self._process.observers if (job := observer.saving(number))]
        writer.submit(number, self._loops.chain(), {"step": step, "position": position}, first=jobs)
        for observer in self._process.observers:
            observer.saved(number, step, monotonic() - began)
        self._number = number + 1

    def _write_and_wait(self, step: int, began: float, number: int | None) -> Outcome:
        """The process is about to stop, so it must know how this write went."""
        self.wait()
        earlier_failures = len(self._failures)
        self._write(step, began, number)
        self.wait()
        self._selector.record_identity()  # A large project's code is analysed only now that the save is safe.
        return "failed" if len(self._failures) > earlier_failures else "saved"

    def writer(self) -> Writer:
        """Made at the first need, when it is certain that the run is this one. After an OSError, call it again."""
        if self._writer is None:
            process, selector = self._process, self._selector
            run, resumed, coordinator = selector.run, selector.checkpoint, selector.coordinator
            self._number = next_number(run)
            self._writer = Writer(
                run,
                rank=process.rank,
                ranks=process.ranks,
                keep=process.settings.keep,
                max_size=process.settings.max_size,
                on_failure=self._failures.append,
                on_commit=self._report_commit,
                on_damage=self._damage.append,
                attempt=coordinator.first_number if coordinator else None,
            )
            if resumed and resumed.run.folder == run.folder and not coordinator:
                self._writer.discard_after(resumed.number)
        return self._writer

    def wait(self) -> None:
        if self._writer is not None:
            self._writer.wait()

    # 5. Report.

    def _report_commit(self, number: int, seconds: float) -> None:
        for observer in self._process.observers:
            observer.committed(number, seconds)

    def report_failures(self) -> None:
        while self._damage:
            self._process.warn("damaged", location.shown(f"{self._damage.pop(0)}; later checkpoints do without it"))
        while self._failures:
            error = self._failures.pop(0)
            cause = error.strerror if isinstance(error, OSError) and error.strerror else error
            text = f"a checkpoint was not written to {self._selector.run.folder}: {cause}; training goes on"
            self._process.warn("save-failed", location.shown(text))

    def _report_stop(self) -> None:
        if self._process.rank == 0:
            remedy = "run the cell again to go on" if self._signals.holds_interrupt else "the same command resumes"
            messages.say(f"saved at step {self._loops.step} on a signal to stop; {remedy}")
        if late := next((loop for loop in self._loops.active if loop.entry.late_step), None):
            since = late.parent.entry.snapshot.meta["step"] if late.parent.entry.snapshot else 0
            messages.say(f"it will do steps {since + 1} to {late.entry.late_step} again on its way")

    # Away from a safe point.

    def write_chain(self) -> None:
        """Write the snapshots that are in memory, without taking another. Ranks cannot: theirs may differ."""
        if not self._selector.coordinator:
            self._write(self._loops.chain()[-1].meta["step"], monotonic())

    def save_overdue(self) -> bool:
        """No safe point has come in time after a signal. Return whether to stop now, rather than wait for one."""
        self.wait()
        chain = self._loops.chain()
        if chain and not chain[-1].stored and self.may_save():
            self.write_chain()
        if self._loops.active and self._loops.active[-1].is_in_step and not self._postponed:
            return False
        self.wait()
        steps = [snapshot.meta["step"] for snapshot in chain if snapshot.stored]
        self._process.say(
            f"stopping at step {self._loops.step}, where nothing can be saved; "
            + (f"the same command resumes from step {steps[-1]}" if steps else "the last checkpoint, if any, stands")
        )
        return True

    def retract(self, loop: Loop, count: int) -> None:
        """Withdraw the snapshot taken after `count` iterations, and save again at the next safe point."""
        snapshot = loop.entry.snapshot
        if snapshot and snapshot.meta["count"] == count:
            debug.log(f"the snapshot of {loop} after {count} iterations is withdrawn")
            self.wait()
            if snapshot.stored:
                self._selector.reject(snapshot)
            loop.entry.snapshot, loop.entry.children, loop.covered = None, [], False
            self.schedule.request()

    def finish(self) -> None:
        """Mark the run as finished, and drop the checkpoints that only a resume would need."""
        try:
            if self._process.rank == 0:
                self._selector.run.update(state="finished")
            self.writer().finish()
        except OSError as error:
            self._failures.append(error)

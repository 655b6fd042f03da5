"""A process's part in a run: its open loops, its chain of links, and the writer that makes them durable."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from rewriter import messages
from rewriter.engine import chain, exits
from rewriter.engine.loops import Level, Loop
from rewriter.engine.schedule import Schedule
from rewriter.engine.selfcheck import SelfCheck
from rewriter.engine.signals import Signals
from rewriter.identity import environment
from rewriter.process.observer import LoopView, Observer
from rewriter.state.buffers import Buffers
from rewriter.state.code import Running
from rewriter.store import LoopSnapshot, Run, Writer, next_number

if TYPE_CHECKING:
    from rewriter.engine.selection import RunSelector
    from rewriter.process import Process

_WARY_SECONDS = 60.0
_MOST_POSTPONED = 200


class Session:
    def __init__(self, process: Process, selector: RunSelector) -> None:
        self.process, self.selector = process, selector
        self.step = 0
        self.changed = selector.forced and _has_changed(selector)
        """The checkpoint is forced on a script that has other code, arguments or inputs."""
        self.top = Level(chain.Entry({}), chain.unfold(selector.snapshots, undo_exits=self.changed).children)
        self.active: list[Loop] = []
        self.schedule = Schedule(process.settings.every)
        self.signals = Signals(self)
        self.check = SelfCheck(self)
        # A forked child that has become a rank has its parent's observers.
        process.observers[:] = [*(each for each in process.observers if not isinstance(each, SelfCheck)), self.check]
        self.buffers = Buffers()
        self.restored: LoopSnapshot | None = None
        self.restoring = False
        self.reviewed: set[object] = set()
        """The unsavable objects that were looked into already."""
        self.left_by_error = False
        self.exited_cleanly = False
        """The script ended with no error and no signal, whether or not it came to the checkpoint's loop."""
        self.has_lost_loop = False
        """Some loop's state could not be read, and trying again would only cost time."""
        self._writer: Writer | None = None
        self._number = self._postponed = 0
        self._failures: list[Exception] = []
        self._wary_until = 0.0
        self._started = self._closed = False
        kept = chain.Entry({}, children=self.top.pending).snapshots()
        self.first_step: int = kept[-1].meta["step"] if kept else 0
        """The step of the last link that this start will restore."""
        if selector.snapshots and not (kept and kept[-1] is selector.snapshots[-1]) and process.rank == 0:
            why = "the change may put off the end of the loop" if self.changed else "a resume cannot jump to that exit"
            messages.say(f"going back to step {self.first_step}, since {why}")
        selector.snapshots = []

    @property
    def run(self) -> Run:
        return self.selector.run

    @property
    def forced(self) -> bool:
        """The user has vouched for resuming, although things changed."""
        return self.selector.forced

    @property
    def loops_entered(self) -> int:
        return self.top.entered

    @property
    def is_resuming(self) -> bool:
        return self.is_catching_up() or any(loop.target for loop in self.active)

    @property
    def has_peers(self) -> bool:
        return self.process.coordinator is not None

    @property
    def stop_requested(self) -> bool:
        return bool(self.signals.pending)

    @property
    def was_stopped(self) -> bool:
        return self.signals.stopped

    def is_first_pass(self) -> bool:
        return all(level.entered == 1 for level in (self.top, *self.active[:-1]))

    def awaited_mark(self, outer: LoopView | None) -> Mapping[str, Any]:
        pending = (outer if isinstance(outer, Loop) else self.top).pending
        return pending[-1].mark if pending else {}

    def snapshot_ids(self) -> list[str]:
        return [snapshot.id for snapshot in self.top.entry.snapshots()]

    def absent_inputs(self) -> Iterable[str]:
        return self.selector.identity.inputs.absent_paths()

    def exchange(self, value: Any) -> list[Any]:
        return self.process.coordinator.exchange(value) if self.process.coordinator else [value]

    def record_beginning(self) -> None:
        self.selector.record_beginning()

    def can_relaunch(self) -> bool:
        return self.selector.can_relaunch()

    def pass_over(self) -> NoReturn:
        self.selector.pass_over()

    def detach(self) -> None:
        self.signals.uninstall()

    def enter(
        self, roots: dict[str, Any], extent: str | None = None, frame: FrameType | None = None, late: bool = False
    ) -> Loop:
        """Open a loop, by default at the user's innermost frame."""
        here = sys._getframe(1)
        self._leave_stale(here)
        if not self._started:
            self._start()
        frame = frame or next(iter(self._users_frames(here)), here)
        loop = Loop(self, self.active[-1] if self.active else self.top, frame, roots, extent, late)
        self.active.append(loop)
        self.left_by_error = False
        return loop

    def _start(self) -> None:
        self._started = True
        change = self.selector.end_set_up()
        environment.follow(self.process)
        if self.selector.checkpoint and (change := self.concur(change)) is not None:
            self.start_anew(change)
        self.schedule.watched = any(type(each).stepped is not Observer.stepped for each in self.process.observers)
        self.schedule.restart(self.step)

    def concur(self, objection: str | None) -> str | None:
        """Return any rank's objection to a step of the resume, so that all take it or none does."""
        return self.process.coordinator.concur(objection) if self.process.coordinator else objection

    def _users_frames(self, frame: FrameType | None) -> list[FrameType]:
        frames = []
        while frame is not None:
            if self.process.project.owns_frame(frame):
                frames.append(frame)
            frame = frame.f_back
        return frames

    def scopes(self) -> dict[str, Any]:
        """Return the roots of the user's state: the frames on the stack, and the project's modules."""
        frames = [frame for frame in self._users_frames(sys._getframe(1)) if frame.f_code.co_name != "<module>"]
        roots: dict[str, Any] = {f"@frame {depth}": Running(frame) for depth, frame in enumerate(reversed(frames))}
        roots |= {f"@module {name}": module for name, module in self.process.project.modules().items()}
        return roots | self.process.library_objects

    def add_late_modules(self, roots: dict[str, Any]) -> None:
        """A module that was first imported inside a loop has state too, though no variable may hold it."""
        for name, module in self.process.project.modules().items():
            if vars(module).get("__spec__") and not name.startswith("__"):  # Not code that a compiler has generated.
                roots.setdefault(f"@module {name}", module)
        roots.update(self.process.library_objects)

    def _live(self, frame: FrameType | None) -> list[Loop]:
        """Nothing tells us when a `while` loop is left by `break`, `return` or an exception, so look at the stack."""
        stack = set()
        while frame is not None:
            stack.add(frame)
            frame = frame.f_back
        for index, loop in enumerate(self.active):
            line = loop.frame.f_lineno
            if loop.lines and (loop.frame not in stack or (line and line not in loop.lines)):
                return self.active[:index]
        return self.active

    def _leave_stale(self, frame: FrameType) -> None:
        live = len(self._live(frame))
        if live < len(self.active):
            self.active[live].leave()

    def leave_down_to(self, loop: Loop) -> None:
        while loop in self.active and self.active[-1] is not loop:
            self.active[-1].leave()

    def innermost_saved(self) -> Loop | None:
        return next((loop for loop in reversed(self.active) if loop.baseline), None)

    def late_from(self) -> float:
        """Return the time from which a loop that begins now, and cannot be saved as it is, may be taken up late."""
        holder = self.innermost_saved()
        if holder is None or self.process.coordinator or self.has_lost_loop:  # Ranks would each choose another step.
            return math.inf
        return 0.0 if holder.pending else monotonic() + holder.patience

    def takes_up_late(self) -> bool:
        holder = self.innermost_saved()
        return holder is not None and (holder.awaited_step == self.step or self.may_save())

    def is_training(self, frame: FrameType | None) -> bool:
        return bool(self._live(frame)) and not self._closed

    def is_catching_up(self) -> bool:
        """While a resumed script is still on its way to the last link, the checkpoint on disk is the newer one."""
        return bool(self.top.pending) or any(loop.pending for loop in self.active)

    def may_save(self) -> bool:
        return not self.is_catching_up() and monotonic() >= self._wary_until

    def distrust(self, handler: Any) -> None:
        """A handler may set a flag that stops the training. Saved, that flag would stop the resumed run too."""
        code = getattr(getattr(handler, "func", handler), "__code__", None)
        if code is None or not self.process.project.owns(code.co_filename):
            self._wary_until = max(self._wary_until, monotonic() + _WARY_SECONDS)
        elif self.active:
            self._wary_until = float("inf")

    def save(self, loop: Loop, place: Any, ended: bool = False) -> None:
        """Write a checkpoint at a safe point, then act on any signal that was waiting for it."""
        if self.process.coordinator:
            self.process.coordinator.save(self, loop, place, ended)
            return
        began = monotonic()
        stopping = bool(self.signals.pending)
        postponed = self._postponed
        if self.may_save() and loop.take_snapshot(place, ended):
            self._postponed = 0
            self._submit(began)
            if stopping:
                self.wait()
                self.selector.record_identity()  # A large project's code is analysed only now that the save is safe.
                if not self._failures:
                    self.process.say(f"saved at step {self.step} on a signal to stop; the same command resumes")
                    if late := next((each for each in self.active if each.entry.late_step), None):
                        since = late.parent.entry.snapshot.meta["step"] if late.parent.entry.snapshot else 0
                        self.process.say(f"it will do steps {since + 1} to {late.entry.late_step} again on its way")
        elif postponed < self._postponed < _MOST_POSTPONED:
            return
        elif self._wary_until == float("inf") and not ended and not stopping:
            self.process.warn("handler", "nothing is saved after the script's own signal handler has run")
        self.schedule.restart(self.step, loop.cost)
        self._report_failures()
        if stopping:
            self.signals.deliver(loop.frame)
        elif self.signals.pending:
            self.schedule.request()

    def save_what_there_is(self) -> bool:
        """No safe point has come in time after a signal. Return whether to stop now, rather than wait for one."""
        snapshots = self.top.entry.snapshots()
        if snapshots and not snapshots[-1].stored and self.may_save() and not self.process.coordinator:
            self.wait()
            if not snapshots[-1].stored:
                self._submit(monotonic(), snapshots[-1].meta["step"])
        if self.active and self.active[-1].is_in_step and not self._postponed:
            return False
        self.wait()
        steps = [snapshot.meta["step"] for snapshot in snapshots if snapshot.stored]
        self.process.say(
            f"stopping at step {self.step}, where nothing can be saved; "
            + (f"the same command resumes from step {steps[-1]}" if steps else "the last checkpoint, if any, stands")
        )
        return True

    def save_part(self, loop: Loop, place: Any, ended: bool, number: int, durable: bool) -> str:
        """Write one rank's part of a checkpoint, and say how it went: saved, postponed or failed."""
        began, postponed = monotonic(), self._postponed
        if not (self.may_save() and loop.take_snapshot(place, ended)):
            return "postponed" if postponed < self._postponed else "failed"
        self.writer()
        self._postponed, self._number = 0, number
        self._submit(began)
        if durable:
            self.wait()
            self.selector.record_identity()
        state = "failed" if durable and self._failures else "saved"
        self._report_failures()
        return state

    def postpone(self, complaint: str) -> None:
        self._postponed += 1
        if self._postponed >= _MOST_POSTPONED:
            self._postponed = 0
            self.process.warn("postponed", complaint)

    def _submit(self, began: float, step: int | None = None) -> None:
        process, step = self.process, self.step if step is None else step
        self.selector.record_identity()
        position = ", ".join(f"{loop.file}:{loop.line} after {loop.count}" for loop in self.active)
        writer = self.writer()
        writer.submit(self._number, self.top.entry.snapshots(), {"step": step, "position": position})
        for observer in process.observers:
            observer.saved(self._number, step, monotonic() - began)
        self._number += 1

    def writer(self) -> Writer:
        """Made at the first need, when it is certain that the run is this one."""
        process, resumed = self.process, self.selector.checkpoint
        if self._writer is None:
            self._writer = Writer(
                self.run,
                rank=process.rank,
                ranks=process.ranks,
                keep=process.settings.keep,
                max_size=process.settings.max_size,
                on_failure=self._failures.append,
                on_commit=self._committed,
                attempt=process.coordinator.first_number if process.coordinator else None,
            )
            if resumed and resumed.run.folder == self.run.folder and not process.coordinator:
                self._writer.discard_after(resumed.number)
            self._number = next_number(self.run)
        return self._writer

    def _committed(self, number: int, seconds: float) -> None:
        for observer in self.process.observers:
            observer.committed(number, seconds)

    def _report_failures(self) -> None:
        while self._failures:
            error = self._failures.pop(0)
            cause = error.strerror if isinstance(error, OSError) and error.strerror else error
            self.process.warn(
                "save-failed", f"a checkpoint was not written to {self.run.folder}: {cause}; training goes on"
            )

    def wait(self) -> None:
        if self._writer is not None:
            self._writer.wait()

    def reclaim(self, replaced: chain.Entry) -> None:
        """Take back the buffers of the links that are on disk, and of those that a new link is about to replace."""
        self.wait()
        for entry in (
            *replaced.family(),
            *(each for each in self.top.entry.family() if each.snapshot and each.snapshot.stored),
        ):
            self.buffers.give_back(entry.lent)

    def reopen(self, loop: Loop) -> None:
        """A loop that had ended has been given more to do, so what was saved after its end no longer follows."""
        for level in (self.top, *self.active):
            level.pending.clear()
        snapshot = loop.entry.snapshot
        if snapshot and not snapshot.meta["ended"]:  # The caller has taken the snapshot, and has moved on since.
            if not self.process.coordinator:
                self._submit(monotonic())
            return
        loop.covered = False
        place = snapshot and snapshot.meta["place"]
        if self.process.coordinator:
            self.save(loop, place)
        elif loop.take_snapshot(place):
            self._submit(monotonic())

    def start_anew(self, reason: str) -> None:
        """Leave the run that was picked for resuming as it is, before any of it has been restored."""
        self.top.pending.clear()
        self.selector.abandon(reason)

    def fall_back(self, reason: str) -> NoReturn:
        """Start the process again without the latest link, which proved unusable after the state was touched."""
        if self.changed and len(self.active) <= 1:  # The link is sound, and its own script may still want it.
            raise messages.stop(f"the checkpoint cannot be forced on this script: {reason}")
        self.process.warn("fallback", f"{reason}; falling back on an earlier state")
        self.wait()
        assert self.restored
        self.selector.reject(self.restored)
        if self.selector.can_relaunch():
            self.selector.launch.again()
        raise messages.stop("the checkpoint did not fit; run the same command again to go on from an earlier state")

    def close(self, finished: bool) -> None:
        if self._closed:
            return
        self._closed = True
        self.wait()
        if not finished and not hasattr(sys, "last_value"):  # After a crash, only what follows the loop is to be done.
            exits.take_back_timed(self)
        try:
            if self.process.coordinator.all_finished(finished) if self.process.coordinator else finished:
                self.selector.finish()
                self.writer().finish()
        except OSError as error:
            self._failures.append(error)
        for observer in self.process.observers:
            observer.closed(finished)
        self._report_failures()


def _has_changed(selector: RunSelector) -> bool:
    if selector.checkpoint is None:
        return False
    identity, record = selector.identity, selector.checkpoint.run.record
    return bool(identity.other_command(record) or identity.change(record) or not identity.has_same_files(record))

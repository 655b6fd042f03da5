"""A process's part in a run. It puts the engine's parts together, and is the `RunView` that other layers see."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NoReturn

from rewriter import debug
from rewriter.engine import exit_sites
from rewriter.engine.loops import Loop, LoopStack
from rewriter.engine.rank_schedule import RankSchedule
from rewriter.engine.resume import Resumer
from rewriter.engine.save import Saver
from rewriter.engine.schedule import Schedule
from rewriter.engine.selection import RunSelector
from rewriter.engine.selfcheck import SelfCheck
from rewriter.engine.signals import Signals
from rewriter.process import Process
from rewriter.process.observer import LoopView, Observer
from rewriter.script import stack
from rewriter.store import Run, location


class Session:
    """Made when a run is opened. The inserted calls find it as `Current.process.session`."""

    def __init__(self, process: Process, selector: RunSelector) -> None:
        """`selector` has chosen the run."""
        self.process, self.selector = process, selector
        self.loops = LoopStack(process)
        self.active, self.top = self.loops.active, self.loops.top
        self.signals = Signals(process, self)
        self.resumer = Resumer(process, selector, self.loops)
        self.saver = Saver(process, selector, self.loops, self.signals)
        self.check = SelfCheck(process, self.loops, self.resumer, self.saver)
        # A forked child that has become a rank has its parent's observers.
        process.observers[:] = [*(each for each in process.observers if not isinstance(each, SelfCheck)), self.check]
        self.left_by_error = False
        """An exception left the last loop."""
        self.exited_cleanly = False
        self._is_set_up = self._is_closed = False

    def begin(self) -> None:
        """Start to follow the script, whose set-up comes next."""
        self.save_with_peers()
        self.signals.install()
        for observer in self.process.observers:
            observer.opened(self.run, self.selector.checkpoint)
        self.selector.identity.watch()

    def save_with_peers(self) -> None:
        """From now on, agree on each save with the other ranks, if there are any."""
        if coordinator := self.selector.coordinator:
            self.saver.schedule = RankSchedule(self.process, coordinator, self.loops, self.signals)
            coordinator.exchange(True, "starting")  # Nobody may open a round before everybody can answer.

    def open_loop(self, frame: FrameType | None, extent: str | None, late: bool) -> Loop:
        """Push a loop, by default at the user's innermost frame. Drivers call this through `enter_loop`."""
        loops, here = self.loops, stack.above(1)
        if stale := loops.active[len(loops.live(here)) :]:
            loops.leave(stale[0])
        if not self._is_set_up:
            self._is_set_up = True
            self.resumer.end_set_up()
            self.schedule.watched = any(type(each).stepped is not Observer.stepped for each in self.process.observers)
            self.schedule.restart(loops.step)
        frame = frame or next(iter(loops.users_frames()), here)
        loop = Loop(self, loops, self.process.project.relative(frame.f_code.co_filename), frame, extent, late)
        loops.push(loop)
        self.left_by_error = False
        return loop

    def close(self, finished: bool) -> None:
        """Wait for the last write, and record the run as finished if every rank says that it is."""
        if self._is_closed:
            return
        self._is_closed = True
        debug.log(f"closing the run at step {self.step}, {'finished' if finished else 'unfinished'}")
        self.wait()
        if not finished and not hasattr(sys, "last_value"):  # After a crash, only what follows the loop is to be done.
            self._reject_timed_exits()
        coordinator = self.selector.coordinator
        if coordinator.all_finished(finished) if coordinator else finished:
            self.saver.finish()
        for observer in self.process.observers:
            observer.closed(finished)
        try:
            self.saver.report_failures()
        finally:
            location.close_all()  # With a bucket, this waits for the last upload.

    def _reject_timed_exits(self) -> None:
        """The script left its loop by the clock, and then stopped unfinished, as one does that requeues itself.

        A resume that left the loop in the same way would never train again.
        """
        for snapshot in reversed(self.loops.chain()):
            if not snapshot.meta.get("exit") or self.process.rank:
                return
            exits = exit_sites.of_saved_loop(self.process.project, snapshot.meta["loop"])
            if snapshot.stored and any(self.check.timers.is_timed(each.statement) for each in exits):
                debug.log(f"the exit from {snapshot.meta['loop']} went by the clock, so a resume will not take it")
                self.selector.reject(snapshot)

    # For `Signals`.

    @property
    def schedule(self) -> Schedule:
        return self.saver.schedule

    def request_save(self) -> None:
        self.schedule.request()
        self.loops.hurry()

    def is_training(self, frame: FrameType | None) -> bool:
        return bool(self.loops.live(frame)) and not self._is_closed

    def save_overdue(self) -> bool:
        return self.saver.save_overdue()

    # `RunView` and `LoopView` describe the rest.

    @property
    def run(self) -> Run:
        return self.selector.run

    @property
    def step(self) -> int:
        return self.loops.step

    @property
    def loops_entered(self) -> int:
        return self.top.entered

    @property
    def forced(self) -> bool:
        return self.resumer.changed if self.selector.reshards else self.selector.forced

    @property
    def restoring(self) -> bool:
        return self.resumer.restoring

    @property
    def is_resuming(self) -> bool:
        return self.loops.is_catching_up() or any(loop.target for loop in self.active)

    @property
    def has_peers(self) -> bool:
        return self.selector.coordinator is not None

    @property
    def stop_requested(self) -> bool:
        return bool(self.signals.pending)

    @property
    def was_stopped(self) -> bool:
        return self.signals.stopped

    def is_first_pass(self) -> bool:
        return all(level.entered == 1 for level in (self.top, *self.active[:-1]))

    def scopes(self) -> dict[str, Any]:
        return self.loops.scopes()

    def awaited_mark(self, outer: LoopView | None) -> Mapping[str, Any]:
        pending = (outer if isinstance(outer, Loop) else self.top).pending
        return pending[-1].mark if pending else {}

    def snapshot_ids(self) -> list[str]:
        return [snapshot.id for snapshot in self.loops.chain()]

    def absent_inputs(self) -> Iterable[str]:
        return self.selector.identity.inputs.absent_paths()

    def exchange(self, value: Any) -> list[Any]:
        return self.selector.coordinator.exchange(value) if self.selector.coordinator else [value]

    def record_beginning(self) -> None:
        self.selector.record_beginning()

    def can_relaunch(self) -> bool:
        return self.selector.can_relaunch()

    def pass_over(self) -> NoReturn:
        self.selector.pass_over()

    def fall_back(self, reason: str) -> NoReturn:
        self.resumer.fall_back(reason)

    def retract(self, loop: Loop, count: int) -> None:
        self.saver.retract(loop, count)

    def wait(self) -> None:
        self.saver.wait()

    def detach(self) -> None:
        self.signals.leave_to_parent()


def session_of(process: Process) -> Session | None:
    """Return the process's session as the engine knows it. `Process` itself knows only a `RunView`."""
    return process.session if isinstance(process.session, Session) else None

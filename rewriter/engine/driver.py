"""The one way to drive a training loop, for `for`, `while` and the loops that libraries own.

    with host.drive_loop({"trainer": trainer}, extent="10 epochs") as loop:
        if loop.restore():
            for epoch in range(loop.count, 10):
                trainer.run_epoch(epoch)
                loop.step()
            loop.end()

A *place* is whatever else the caller needs to go on from a safe point: JSON, or a function that returns it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from time import monotonic
from types import FrameType
from typing import Any

from rewriter import debug, messages
from rewriter.engine.loops import Loop
from rewriter.engine.resume import Replay
from rewriter.engine.session import Session
from rewriter.engine.unsavable import ITERATOR

_LONGEST_STRIDE, _STRIDE_SECONDS = 32, 0.25
"""While epochs take less than that, an unsaved loop inside them looks at the clock only once in so many steps."""
_BROKEN = {"broken": True}
"""The place of a library's loop that was left early. See `break_off`."""


def enter_loop(
    session: Session,
    roots: Mapping[str, Any],
    extent: str | None = None,
    iterator: Any = None,
    *,
    frame: FrameType | None = None,
    lines: range | None = None,
    late: bool = False,
) -> Loop:
    """Open a loop for a driver: match it with the checkpoint, and take its baseline.

    `Host.drive_loop` describes the first arguments. The others are for the script's own statements: the `frame` that
    runs the loop, the `lines` of a `while`, and whether it is `late`, which `Loop` explains.
    """
    if session.loops.short_frame is not None:
        session.loops.open_short(session)
    loop = session.open_loop(frame, extent, late)
    loop.lines, loop.roots = lines, {**roots} if iterator is None else {**roots, ITERATOR: iterator}
    loop.is_librarys = frame is None or session.process.project.library_function(frame) is not None
    if loop.is_savable:
        try:
            with session.process.state.threads_at_rest():
                session.resumer.match(loop)
                began = monotonic()
                session.resumer.take_baseline(loop)
            loop.cost = monotonic() - began
            if loop.outer:
                loop.outer.cost += loop.cost
                session.schedule.spend(loop.cost)
            for observer in session.process.observers:
                observer.entered(loop)
        except BaseException:
            session.loops.leave(loop)
            raise
    return loop


def counts_inner_loops(session: Session, outer: Loop) -> bool:
    """Tell whether a loop inside this one only has its steps counted: it cannot be saved, and nothing else needs it."""
    return not (
        outer.covered or session.selector.coordinator or session.saver.schedule.watched or session.resumer.restoring
    )


class LoopDriver:
    """An open loop. Call `restore` first, and `leave` in any case: as a context manager it does the latter."""

    def __init__(self, session: Session, loop: Loop) -> None:
        self._session, self._loop = session, loop
        self._loops, self._saver, self._check = session.loops, session.saver, session.check
        target = loop.target
        meta = target.snapshot.meta if target and target.snapshot else {}
        self.saved: Any = None
        """The place that `restore` goes back to: `{}` if none was given, and None if this is no resume."""
        if meta:
            self.saved = {} if meta["place"] is None else meta["place"]
        self._awaits_restore = self.saved is not None
        self.had_ended = bool(meta.get("ended") or meta.get("exit")) or self.saved == _BROKEN
        """The saved loop was over."""
        self.forced = session.forced
        """The user has asked to resume although things may have changed."""
        self.has_other_extent = target is not None and target.mark["extent"] != loop.mark["extent"]
        """The user has forced a resume of a loop that ran over something else."""

    def __enter__(self) -> LoopDriver:
        return self

    def __exit__(self, cls: type[BaseException] | None, *_: object) -> None:
        self.leave(by_error=cls not in (None, GeneratorExit))

    @property
    def count(self) -> int:
        """The iterations done, those before a resume included."""
        return self._loop.count

    @property
    def roots(self) -> Mapping[str, Any]:
        """Read them again after `restore`, which may have replaced an object."""
        return self._loop.roots

    @property
    def iterator(self) -> Any:
        """Read it again after `restore`, which may have replaced it."""
        return self._loop.roots.get(ITERATOR)

    @property
    def is_open(self) -> bool:
        return self._loop in self._loops.active

    def restore(
        self, replay: Replay | None = None, goes_on: Callable[[], bool] | None = None, *, is_longer: bool = False
    ) -> bool:
        """Write the saved state, if there is any. Return False, and end the loop, if it has nothing left to do.

        `replay(count)` moves the iterator past `count` iterations, and is called only if it could not be saved.
        `goes_on()` is asked, in the restored state, whether a loop that had ended has been given more to do.
        `is_longer` says that the iterator may be longer than the saved one, so it is replayed and not overwritten.
        """
        self._write_state(replay, is_longer)
        if not self.had_ended:
            return True
        if is_longer:
            self._saver.capture(self._loop, None)  # `goes_on` is about to take an item.
        if not (goes_on and goes_on()):
            self.end()
            return False
        debug.log(f"{self._loop} had ended, and has been given more to do")
        self._loops.drop_pending()  # What was saved after its end no longer follows.
        snapshot = self._loop.entry.snapshot
        if snapshot and not snapshot.meta["ended"]:
            self._saver.write_chain()
        else:
            self._loop.covered = False
            self._saver.save(self._loop, snapshot and snapshot.meta["place"])
        return True

    def _write_state(self, replay: Replay | None = None, is_longer: bool = False) -> None:
        session, loop = self._session, self._loop
        self._awaits_restore = False
        if session.resumer.restore(loop, replay, is_longer):
            session.schedule.restart(session.step)
            if session.stop_requested:
                session.schedule.request()
            loop.begin_iteration(session.step)
            for observer in session.process.observers:
                observer.restored(loop)
            if resharder := session.resumer.resharder:
                resharder.finish(loop, self._saver.capture)

    def step(self, place: Any = None) -> None:
        """An iteration is done, and the next has not taken its item. This is a safe point: it may save, or stop."""
        loop = self._loop
        loop.count += 1
        if loop.entered and (now := monotonic()) < loop.quiet_until:
            loops = self._loops
            step = loops.step + (loops.short_frame is not None)
            is_usual = loop.entered <= loop.most_entered and loops.active[-1] is loop
            if is_usual and step < loop.quiet_steps and step < self._saver.schedule.next_step:
                loops.step, loops.short_frame = step, None
                loop.entered, loop.iteration_began, loop.step_before = 0, now, step
                return
        if loop.most_entered or loop.entered or loop.pending:
            self._step_outer(place)
            return
        # Every training step pays for what follows.
        loop.covered = False
        step = self._loops.step = self._loops.step + 1
        if step >= self._check.next_step:
            self._check.look()
        schedule = self._saver.schedule
        if step >= schedule.next_step or monotonic() >= schedule.next_time:
            self._safe_point(place, is_step=True)

    def _step_outer(self, place: Any) -> None:
        """The safe point of a loop that has had others inside it. Only an iteration without any counts as a step."""
        loop, loops = self._loop, self._loops
        loops.leave_inside(loop)
        self._session.resumer.check_reached(loop)
        is_step = not loop.entered
        loops.step += is_step
        if is_step and loops.step >= self._check.next_step:
            self._check.look()
        loop.end_iteration(loops.step)
        self._safe_point(place, is_step)
        self._saver.before_iteration(loop, place)
        loop.begin_iteration(loops.step)
        loop.quiet_until, loop.stride = 0.0, 1
        if loop.baseline and counts_inner_loops(self._session, loop) and not (loop.pending or loops.has_lost_loop):
            loop.quiet_until, loop.quiet_steps = self._saver.schedule.quiet(loop.longest[1])
            loop.quiet_patience = loop.patience
            if loop.longest[0] < _STRIDE_SECONDS:
                loop.stride = min(loop.longest[1], _LONGEST_STRIDE)

    def _require_restore(self) -> None:
        """Keep a loop that has begun again from zero from saving over the checkpoint."""
        if self._awaits_restore:
            raise messages.stop(
                "an adapter ran a resumed loop without calling `restore`; mend or uninstall its plug-in"
            )

    def _safe_point(self, place: Any, is_step: bool) -> None:
        self._require_restore()
        if is_step and self._saver.schedule.watched:
            for observer in self._session.process.observers:
                observer.stepped(self._loop)
        self._saver.at_safe_point(self._loop, place)

    def end(self, place: Any = None, *, count_iteration: bool = False) -> None:
        """The loop ran to its end. Use `count_iteration` if its last iteration had no `step`, and should count."""
        self._require_restore()
        loop = self._loop
        if count_iteration:
            self._count_last_iteration()
        self._loops.leave_inside(loop)
        loop.covered = False
        self._saver.at_end(loop, place)
        if loop.outer is None:
            self._session.signals.noticed = False
        loop.has_ended = True
        self.leave()

    def break_off(self) -> None:
        """A library has left its loop early, after a whole iteration. A resume will find that it had ended."""
        self.step(_BROKEN)
        self.end()

    def leave(self, by_error: bool = False) -> None:
        """Close the loop, if it is still open. An error that left it keeps the run from counting as finished."""
        self._session.left_by_error |= by_error
        self._loops.leave(self._loop)

    def _count_last_iteration(self) -> None:
        self._loop.count += 1
        self._loops.step += not self._loop.entered


class StatementDriver(LoopDriver):
    """Adds what only the script's own `for` and `while` statements need: exits, and late loops."""

    def __init__(self, session: Session, loop: Loop) -> None:
        super().__init__(session, loop)
        self.session, self.loop = session, loop
        self.had_exited = bool(loop.target and loop.target.snapshot and loop.target.snapshot.meta.get("exit"))
        """The saved loop was left by `break` or `return`, with its iterator part of the way through."""
        self._late_from = math.inf if loop.is_savable else self._saver.late_from()

    def restore_for_jump(self, replay: Replay | None) -> None:
        """Write the saved state, and keep the loop open for the jump to the statement that left it."""
        self._write_state(replay)

    def exit(self, place: Any, leaves_all: bool = False) -> None:
        """The loop is being left by `break` or `return`. With `leaves_all`, so are those around it."""
        loop = self._loop
        self._loops.leave_inside(loop)
        loop.lines = None  # It is still training, as far as a signal is concerned.
        self._count_last_iteration()
        loop.has_ended, loop.covered = True, False
        self._saver.at_exit(loop, place, leaves_all)
        self.leave()

    def is_outgrown(self) -> bool:
        """Tell whether the rest of this loop, which is not being saved, is to be entered as a late one."""
        return monotonic() >= self._late_from and self._saver.wants_late_loop()

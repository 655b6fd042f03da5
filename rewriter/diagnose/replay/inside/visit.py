"""Follow the script through the steps of a task: report each, open the debugger, and halt after the last."""

from __future__ import annotations

import os
import sys
import weakref
from time import monotonic
from types import FrameType
from typing import NoReturn

from rewriter import debug
from rewriter.diagnose.replay.inside import stopping
from rewriter.diagnose.replay.inside.expressions import Expressions, Refused
from rewriter.diagnose.replay.task import ERRORS, OUTPUT, Line, Position
from rewriter.engine.loops import Loop
from rewriter.engine.session import Session
from rewriter.process.observer import LoopView, Observer
from rewriter.script import stack
from rewriter.script.relaunch import flush

_PROGRESS_SECONDS = 0.1


class Visit(Observer):
    """Between two steps the script may pass several safe points, as at the end of an epoch.

    What it prints up to the last of them belongs to the step before, such as a line of validation. The rest belongs
    to the step after. A job that starts from a snapshot there draws the line in the same place.
    """

    def __init__(self, session: Session, line: Line) -> None:
        self._session, self._line, self._task = session, line, line.task
        self._expressions = Expressions(session, line.task)
        self._statements: weakref.WeakSet[Loop] = weakref.WeakSet()
        self._has_begun = False
        self._seen = 0
        """The last step that has been dealt with."""
        self._at_rest = self._sizes() if line.task.first > 1 else [0, 0]
        """The sizes of the script's two streams at the latest safe point."""
        self._next_progress = 0.0
        self._position: Position | None = line.task.position and (line.task.position[0], line.task.position[1])
        self._wants_debugger = line.task.pdb and session.process.rank == 0
        self._trap: stopping.Trap | None = None

    # What the engine tells.

    def opened_loop(self, loop: Loop, is_statement: bool) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._line.report("training", ranks=self._session.process.ranks)
        if is_statement:
            self._statements.add(loop)
        if self._is_past_last():
            self._halt()
        if not self._session.is_resuming:
            self._before_iteration(loop)

    def restored(self, loop: LoopView) -> None:
        assert isinstance(loop, Loop)
        self._seen = self._session.step
        self._line.report("passed", step=self._seen)
        self.at_rest(loop)

    def stepped(self, loop: LoopView) -> None:
        assert isinstance(loop, Loop)
        self._step(loop, self._session.step, loop.count)
        if self._wants_debugger and not self._task.position:  # The next step is this loop's, unless it ends here.
            self._position = (len(self._session.active), False) if loop in self._statements else None

    def cut_short(self, loop: Loop) -> None:
        self._disarm()
        step, is_error = self._session.step + 1, self._session.left_by_error
        is_late, loops = False, self._session.loops
        if loop.lines is not None:  # We hear only later that an exception has left it, when its variables may differ.
            is_error = loops.is_over and hasattr(sys, "last_value")
            is_late = loop.frame.f_lineno not in loop.lines if loops.is_over else loop not in loops.live(stack.above(1))
        self._step(loop, step, loop.count + 1, is_error=is_error, is_late=is_late)
        if not is_error:
            self._mark()
            self._halt_if_left(loop)

    def at_rest(self, loop: Loop) -> None:
        self._mark()
        if not self._session.is_resuming:
            self._before_iteration(loop)

    def ended(self, loop: Loop) -> None:
        self._disarm()
        self._step(loop, self._session.step, loop.count)  # The last of a `while` loop has no safe point.
        self._mark()
        self._halt_if_left(loop)

    # Steps.

    def _step(self, loop: Loop, step: int, count: int, *, is_error: bool = False, is_late: bool = False) -> None:
        if step <= self._seen:
            return
        if self._is_past_last():
            self._halt()
        task, self._seen = self._task, step
        self._disarm()
        if step < task.first:
            if monotonic() >= self._next_progress or step == task.first - 1:
                self._next_progress = monotonic() + _PROGRESS_SECONDS
                self._line.report("passed", step=step)
            return
        at, texts, values, holds = self._sizes(), None, None, False
        try:
            if is_late:
                raise Refused(f"step {step} left its `while` loop by an exception, so its values are gone")
            texts, values, holds = self._expressions.evaluate(loop, step)
        except Refused as error:
            debug.swallowed()
            if not (is_error or is_late):
                self._line.halt("error", text=str(error))
            if task.prints:
                self._line.report("say", text=f"note: {error}")
        depth = len(self._session.active)
        row = {"texts": texts, "values": values, "holds": holds, "raised": is_error, "position": (depth, count == 1)}
        self._line.report("step", step=step, at=at, **{"from": self._at_rest}, **row)
        # A step that raised goes on to its traceback. So does one with output to show, to its last safe point.
        if holds or (step == task.last and not (is_error or task.shows_output)):
            self._at_rest = at
            self._halt()
        if self._wants_debugger:  # Only now is it known where this step begins.
            self._line.halt("done", at=at, for_all=True)

    def _is_past_last(self) -> bool:
        return self._task.last is not None and self._seen >= self._task.last

    def _halt_if_left(self, loop: Loop) -> None:
        """What follows the training, such as an upload of the model, is not run."""
        if self._is_past_last() and self._session.active[:1] in ([], [loop]):
            self._halt()

    def _halt(self) -> NoReturn:
        self._line.halt("done", at=self._at_rest)

    def _mark(self) -> None:
        if self._seen >= self._task.first - 1 and self._seen:
            self._at_rest = self._sizes()

    def _sizes(self) -> list[int]:
        if not self._task.shows_output:
            return [0, 0]
        flush()
        return [os.path.getsize(self._line.folder / name) for name in (OUTPUT, ERRORS)]

    # The start of an iteration.

    def _before_iteration(self, loop: Loop) -> None:
        """The loop's next iteration begins now, unless the loop turns out to be at its end."""
        self._disarm()
        is_statement = loop in self._statements
        if self._is_past_last() and is_statement:
            self._trap = stopping.at_next_line(loop.frame, lambda _: self._halt())
        elif self._wants_debugger and self._seen == self._task.first - 1:
            if self._position != (len(self._session.active), loop.count == 0):
                return
            if is_statement:
                self._trap = stopping.at_next_line(loop.frame, self._debug)
            else:
                self._trap = stopping.at_batch(loop, self._debug)

    def _debug(self, frame: FrameType) -> stopping.Tracer:
        self._wants_debugger, self._trap = False, None
        self._line.report("debugger")
        debug.log(f"the debugger opens before step {self._task.first}")
        return stopping.debug(frame, on_quit=lambda: self._line.halt("done", at=[0, 0], for_all=True))

    def _disarm(self) -> None:
        if self._trap:
            self._trap.remove()
            self._trap = None

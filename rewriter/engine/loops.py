"""Where the script is: its open loops, the steps done, and the chain of snapshots that leads there."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from types import CodeType, FrameType
from typing import Any, Protocol

from rewriter.engine.chain import Entry
from rewriter.engine.schedule import FEW_SECONDS, LONG_SECONDS, MOST_FOR_PARENTS, Schedule
from rewriter.process import Process
from rewriter.process.observer import RunView
from rewriter.script import stack
from rewriter.state.baseline import Baseline
from rewriter.state.builtin.code import LiveFrame
from rewriter.state.restore import Restoration
from rewriter.store import LoopSnapshot

_ALWAYS_KEPT_ENDS = 20
"""The ends of so many outermost loops are saved whatever that costs."""
_PATIENCE_SECONDS = 2.0


class _Session(RunView, Protocol):
    def retract(self, loop: Loop, count: int) -> None: ...


@dataclass(slots=True)
class WhileSite:
    """A `while` statement that has been entered before."""

    code: CodeType
    line: int
    lines: range
    tests: set[int]
    """The offsets of its test, of which Python may compile a second copy at the loop's foot."""


class Level:
    """A stretch of code in which loops are entered: the script as a whole, or the present iteration of a loop."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.pending: list[Entry] = []
        """The checkpoint's entries for loops in this stretch, which the resumed script has yet to reach."""
        self.entered = 0
        """How many loops have been entered in this stretch."""
        self.covered = True
        """A resume can come to the start of this stretch, so a loop inside it can be saved."""
        self.marks: list[dict[str, Any]] = []
        """The marks of the loops that lead here, outermost first. See `Entry.mark`."""
        self.baseline: Baseline | None = None
        self.cost = 0.0
        """The seconds that a snapshot at this level, with the baselines inside, last took."""
        self.inner_ended = math.inf
        """When the last loop in this stretch ended."""

    def wants_end_of(self, loop: Loop, schedule: Schedule) -> bool:
        """Tell whether a snapshot of the end of a loop in this stretch is worth its cost."""
        return self.entered <= _ALWAYS_KEPT_ENDS or schedule.wants_end(loop.cost, monotonic() - loop.began)


class Loop(Level):
    """One entry into a training loop. `LoopView` describes what other parts may read of it.

    A loop inside an iteration that has no snapshot cannot be saved as it is. If it runs for long, the rest of it is
    entered as a *late* loop, under the last snapshot that there is. A resume runs on from there to the same step.
    """

    def __init__(
        self, session: _Session, loops: LoopStack, file: str, frame: FrameType, extent: str | None, late: bool
    ) -> None:
        self.session, self.frame, self.file, self.line = session, frame, file, frame.f_lineno
        self.around: Level = loops.active[-1] if loops.active else loops.top
        """The level in which the script entered this loop."""
        self.parent: Level = (loops.innermost_saved() if late else None) or self.around
        """The level whose snapshot comes before this loop's in the chain. Only for a late loop is it not `around`."""
        ordinal = -loops.step if late else self.around.entered
        self.mark: dict[str, Any] = {"ordinal": ordinal, "site": f"{file}:{frame.f_code.co_name}", "extent": extent}
        super().__init__(Entry(self.mark))
        self.marks = [*self.parent.marks, self.mark]
        self.roots: dict[str, Any] = {}
        self.count = 0
        self.lines: range | None = None
        self.tests: dict[int, Callable[[object], bool]] = {}
        """For a `while` loop: what to call with the outcome of its test, by the offset of each copy of that test."""
        self.site: WhileSite | None = None
        self.takes_batch: Callable[[FrameType], bool] | None = None
        """For a library's loop: tells whether a call is the one that trains on the batch."""
        self.is_savable = self.covered = self.around.covered or late
        """`is_savable` holds for the loop as a whole, and `covered` only for its present iteration."""
        self.has_ended = False
        self.is_librarys = False
        """A trainer runs it, and no statement of the script."""
        self.target: Entry | None = None
        """The checkpoint's entry for this loop, until it is restored."""
        self.restoration: Restoration | None = None
        """The target's snapshot, checked against the baseline and ready to be written."""

        # What the iterations so far say about the next.
        self.began = self.iteration_began = monotonic()
        self.step_before = loops.step
        self.longest = (0.0, 0)
        """The seconds and the steps of the longest recent iteration."""
        self.most_entered = 0
        """The most inner loops in one iteration."""
        self._is_first, self._has_long_tail = True, False

        # What keeps tiny iterations cheap.
        self.short_sites: dict[int, WhileSite] = {}
        """The inner `while` loops that may run as short ones, by the offset of their first test."""
        self.quiet_until, self.quiet_steps, self.quiet_patience = 0.0, 0, 0.0
        """Before this time and step, its safe points have nothing to decide. The last is `patience` meanwhile."""
        self.stride = 1
        """An unsaved loop inside it looks at the clock once in so many steps."""

    def __str__(self) -> str:
        return f"the loop at {self.file}:{self.line}"

    @property
    def outer(self) -> Loop | None:
        return self.parent if isinstance(self.parent, Loop) else None

    @property
    def will_restore(self) -> bool:
        return self.target is not None

    @property
    def will_restore_inner(self) -> bool:
        return bool(self.pending)

    @property
    def was_left(self) -> bool:
        return self.entry.exit is not None

    @property
    def is_in_step(self) -> bool:
        """The loop can be saved and has none inside it, so the next chance to save is only one step away."""
        return self.is_savable and not (self.entered or self.most_entered)

    @property
    def patience(self) -> float:
        """The seconds that a loop inside this one may run unsaved, before it becomes a late one."""
        return min(max(_PATIENCE_SECONDS, 2 * self.longest[0]), LONG_SECONDS)

    def awaited_step(self, step: int) -> int | None:
        """Return the step at which a late loop of the checkpoint begins, if the script is still on its way there."""
        late_step = self.pending[0].late_step if self.pending else None
        return late_step if late_step is not None and late_step >= step else None

    def begin_iteration(self, step: int) -> None:
        self.iteration_began, self.step_before = monotonic(), step

    def end_iteration(self, step: int) -> None:
        now = monotonic()
        seconds, steps = now - self.iteration_began, step - self.step_before
        self.longest = (max(seconds, self.longest[0] / 2), max(steps, self.longest[1]))
        self._has_long_tail |= now - self.inner_ended > FEW_SECONDS
        self.inner_ended = math.inf
        self.most_entered = max(self.most_entered, self.entered)
        self.entered, self.covered, self._is_first = 0, False, False

    def wants_end_of(self, loop: Loop, schedule: Schedule) -> bool:
        # Unless a loop or other long work follows in this iteration, this loop's next snapshot says all as soon.
        # A validation may come only every few epochs, so after much work that is not left to chance.
        seconds = monotonic() - loop.began
        is_followed = self._is_first or self.most_entered > self.entered or self._has_long_tail
        is_prudent = seconds > FEW_SECONDS and (schedule.affords(loop.cost) or loop.cost < MOST_FOR_PARENTS * seconds)
        return is_prudent or (is_followed and schedule.wants_end(loop.cost, seconds))

    def retract(self, count: int) -> None:
        self.session.retract(self, count)


class LoopStack:
    """The open loops of this process, and the count of steps over all of them."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self.step = 0
        self.top = Level(Entry({}))
        self.active: list[Loop] = []
        """The open loops, outermost first."""
        self.has_lost_loop = False
        """Some loop's state could not be read, and trying again would only cost time."""
        self.is_over = False
        """The script has ended inside a step."""
        self.on_cut_short: Callable[[Loop], None] = lambda _: None
        """Hears of a step that ends with no safe point, by `break`, `return` or an exception, before it is counted."""
        self.short_frame: FrameType | None = None
        """The frame that runs a *short* `while`: an innermost one that cannot be saved, and so has no `Loop`."""
        self.short_site: WhileSite
        self.short_tests: set[int] = set()
        self.short_look = 0
        """The step at which it, or a `for` that is only counted, next looks at the clock."""
        self.open_short: Callable[[Any], None] = lambda _: None
        """Given the session, makes its `Loop` after all, so that another can begin inside it."""

    def push(self, loop: Loop) -> None:
        loop.around.entered += 1
        if loop.is_savable:
            loop.parent.entry.children.append(loop.entry)
        self.active.append(loop)

    def leave(self, loop: Loop) -> None:
        """Close a loop, however it was left. Its last snapshot stays in the chain."""
        if loop not in self.active:
            return
        self.leave_inside(loop)
        if not (loop.has_ended or loop.entered):
            self.on_cut_short(loop)
        self.active.pop()
        self.step += not (loop.has_ended or loop.entered)  # The iteration that broke out was a step too.
        if loop.is_savable and not loop.entry.snapshots() and loop.entry in loop.parent.entry.children[-1:]:
            loop.parent.entry.children.pop()
        loop.around.inner_ended = monotonic()
        loop.baseline, loop.is_savable = None, False
        loop.roots.clear()
        loop.tests.clear()

    def hurry(self) -> None:
        """Let unsaved loops look at the clock at every step. Theirs may have become slow, and a signal is waiting."""
        self.short_look = 0
        for loop in self.active:
            loop.stride = 1

    def leave_short(self) -> None:
        """Count the iteration that broke out of a short `while`, if there was one."""
        self.step += self.short_frame is not None
        self.short_frame = None

    def leave_inside(self, loop: Loop) -> None:
        if loop in self.active:
            self.leave_short()
        while loop in self.active and self.active[-1] is not loop:
            self.leave(self.active[-1])

    def end_all(self, in_step: bool) -> None:
        """The script is over. Nothing has told us of a `while` loop that it left last, so that step is counted now."""
        if in_step:
            self.leave_short()
        self.short_frame = None
        if in_step and self.active and not (self.active[-1].has_ended or self.active[-1].entered):
            self.is_over = True
            self.on_cut_short(self.active[-1])
            self.step += 1
        self.active.clear()

    def live(self, frame: FrameType | None) -> list[Loop]:
        """Return the loops that the code in `frame` is really in.

        Nothing tells us when a `while` loop is left by `break`, `return` or an exception, so look at the stack.
        """
        running = set(stack.frames(frame)) if frame else set()
        for index, loop in enumerate(self.active):
            line = loop.frame.f_lineno
            if loop.lines and (loop.frame not in running or (line and line not in loop.lines)):
                return self.active[:index]
        return self.active

    def stop_saving(self, loop: Loop) -> None:
        """Save neither this loop nor any inside it."""
        loop.is_savable = loop.covered = False
        loop.baseline = loop.target = None
        self.has_lost_loop = True

    def innermost_saved(self) -> Loop | None:
        """Return the innermost loop that is being saved. A late loop would build on its snapshot."""
        return next((loop for loop in reversed(self.active) if loop.baseline), None)

    def chain(self) -> list[LoopSnapshot]:
        """Return the snapshots that lead to the present point, in the order in which a resume meets them."""
        return self.top.entry.snapshots()

    def is_catching_up(self) -> bool:
        """Tell whether a resumed script has yet to reach the checkpoint's last loop."""
        return bool(self.top.pending) or any(loop.pending for loop in self.active)

    def drop_pending(self) -> None:
        """Forget the part of the checkpoint that the script has not reached."""
        for level in (self.top, *self.active):
            level.pending.clear()

    def users_frames(self) -> list[FrameType]:
        """Return the frames of the project's code, innermost first."""
        return list(filter(self._process.project.owns_frame, stack.frames(stack.above(1))))

    def scopes(self) -> dict[str, Any]:
        """Return the roots of the user's state: the frames on the stack, and the project's modules."""
        frames = [frame for frame in self.users_frames() if frame.f_code.co_name != "<module>"]
        roots: dict[str, Any] = {f"@frame {depth}": LiveFrame(frame) for depth, frame in enumerate(reversed(frames))}
        roots |= {f"@module {name}": module for name, module in self._process.project.modules().items()}
        return roots | self._process.library_objects

    def library_frames(self) -> dict[str, LiveFrame]:
        """Return the frames of libraries' functions in which a loop is open. Their variables are state too."""
        frames = dict.fromkeys(filter(self._process.project.library_function, (loop.frame for loop in self.active)))
        return {f"@library {depth}": LiveFrame(frame) for depth, frame in enumerate(frames)}

    def add_late_modules(self, loop: Loop) -> None:
        """A module that was first imported inside a loop has state too, though no variable may hold it."""
        for name, module in self._process.project.modules().items():
            if vars(module).get("__spec__") and not name.startswith("__"):  # Not code that a compiler has generated.
                loop.roots.setdefault(f"@module {name}", module)
        loop.roots.update(self._process.library_objects)

"""One entry into a training loop: its baseline, its safe points, and its way back to a saved place."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any

from rewriter import messages
from rewriter.engine import resuming, unsavable
from rewriter.engine.chain import NO_JUMP, Entry
from rewriter.engine.schedule import FEW_SECONDS, LONG_SECONDS, MOST_FOR_PARENTS
from rewriter.messages import told
from rewriter.state.baseline import Baseline
from rewriter.state.handler import NotNow
from rewriter.state.restore import Restoration
from rewriter.state.snapshot import capture
from rewriter.store import LoopSnapshot

if TYPE_CHECKING:
    from rewriter.engine.session import Session

_ALWAYS_KEPT_ENDS = 20
_PATIENCE_SECONDS = 2.0


class Level:
    """What the script as a whole has in common with an iteration of a loop: other loops are entered in it."""

    def __init__(self, entry: Entry, pending: list[Entry]) -> None:
        self.entry = entry
        self.pending = pending
        """Saved entries that the resumed script has yet to reach."""
        self.entered = 0
        self.covered = True
        """The chain leads to the start of this iteration, so a loop inside it can be saved."""
        self.marks: list[dict[str, Any]] = []
        self.baseline: Baseline | None = None
        self.cost = 0.0
        """The seconds that a snapshot at this level, with the baselines inside, last took."""
        self.inner_ended = math.inf
        """When the last loop inside this iteration ended."""

    def wants_end_of(self, loop: Loop) -> bool:
        schedule = loop.session.schedule
        return self.entered <= _ALWAYS_KEPT_ENDS or schedule.wants_end(loop.cost, monotonic() - loop.began)


class Loop(Level):
    """A loop inside an iteration that has no snapshot cannot be saved as it is. If it runs for long, the rest of it
    is entered as a `late` loop, under the last link that there is. A resume runs on from that link to the same step.
    """

    def __init__(
        self, session: Session, parent: Level, frame: FrameType, roots: dict[str, Any], extent: Any, late: bool = False
    ) -> None:
        self.session, self._around, self.frame, self.roots = session, parent, frame, roots
        self.file, self.line = session.process.project.relative(frame.f_code.co_filename), frame.f_lineno
        self.parent = (session.innermost_saved() if late else None) or parent
        """The level whose link comes before this loop's in the chain."""
        ordinal = -session.step if late else parent.entered
        mark = {"ordinal": ordinal, "site": f"{self.file}:{frame.f_code.co_name}", "extent": extent}
        super().__init__(Entry(mark), [])
        parent.entered += 1
        self.marks = [*self.parent.marks, mark]
        self.count = 0
        """Iterations done."""
        self.began = self._iteration_began = monotonic()
        self.lines: range | None = None
        """For a `while` loop, the lines outside which it has been left."""
        self.offsets: set[int] = set()
        self.target: Entry | None = None
        """The saved entry that this one goes on from."""
        self.covered = self._armed = parent.covered or late
        self.late_from = math.inf if self._armed else session.late_from()
        """From this time on, ask whether to enter the rest of the loop as a late one."""
        self._step_before = session.step
        self._longest = (0.0, 0)
        self._most_entered = 0
        self._first, self._ended, self._long_tail = True, False, False
        self._restoration: Restoration | None = None
        if self._armed:
            self.parent.entry.children.append(self.entry)
            self.target = resuming.claim(self)

    @property
    def outer(self) -> Loop | None:
        return self.parent if isinstance(self.parent, Loop) else None

    @property
    def mark(self) -> dict[str, Any]:
        return self.entry.mark

    @property
    def will_restore(self) -> bool:
        return self.target is not None

    @property
    def will_restore_inner(self) -> bool:
        return bool(self.pending)

    @property
    def saved(self) -> Any:
        """The place that this loop will be restored to, or None."""
        snapshot = self.target and self.target.snapshot
        return None if not snapshot else {} if snapshot.meta["place"] is None else snapshot.meta["place"]

    @property
    def saved_end(self) -> bool:
        return self.saved_exit or bool(self.target and self.target.snapshot and self.target.snapshot.meta["ended"])

    @property
    def saved_exit(self) -> bool:
        """The loop was left by `break` or `return`, with its iterator part of the way through."""
        return bool(self.target and self.target.snapshot and self.target.snapshot.meta.get("exit"))

    @property
    def is_in_step(self) -> bool:
        """A safe point at which to save comes at the end of the present step."""
        return self._armed and not (self.entered or self._most_entered)

    @property
    def patience(self) -> float:
        """The seconds for which an iteration may be expected to end soon."""
        return min(max(_PATIENCE_SECONDS, 2 * self._longest[0]), LONG_SECONDS)

    @property
    def awaited_step(self) -> int | None:
        """The step at which a late loop of the checkpoint begins, while the resumed script is on its way there."""
        step = self.pending[0].late_step if self.pending else None
        return step if step is not None and step >= self.session.step else None

    def is_outgrown(self) -> bool:
        """Tell whether the rest of this loop, which is not being saved, is to be entered as a late one."""
        return monotonic() >= self.late_from and self.session.takes_up_late()

    def begin(self) -> None:
        """Take the baseline. Afterwards `saved` is final: a link that does not fit is dropped here."""
        if not self._armed:
            return
        began = monotonic()
        process = self.session.process
        own = dict(self.roots)
        self.roots.clear()
        self.roots.update({**self.session.scopes(), **own})
        try:
            self.baseline = Baseline(process, self.roots, self.parent.baseline)
            self.entry.mark["settings"] = self.baseline.settings[:20]
            self._restoration = resuming.prepare(self) if self.target else None
            if self._restoration is None:
                self.baseline.fingerprint()
        except Exception as error:
            if self.target and process.coordinator:  # The other ranks are about to skip what this one would do again.
                raise messages.stop(
                    f"rank {process.rank} cannot resume: reading its state raised {told(error)}"
                ) from None
            self.disarm()
            process.warn(
                "capture",
                f"the loop at {self.file}:{self.line} is not being saved: reading its state raised {told(error)}",
            )
        self.cost = monotonic() - began
        if isinstance(self.parent, Loop):
            self.parent.cost += self.cost
            self.session.schedule.spend(self.cost)
        for observer in process.observers:
            observer.entered(self)

    def disarm(self) -> None:
        """Save neither this loop nor any inside it."""
        self._armed = self.covered = False
        self.baseline = self.target = None
        self.session.has_lost_loop = True

    def restore(self, replay: Callable[[int], None] | None = None, own_place: bool = False) -> None:
        """Write the saved state. `replay(count)` moves the loop's iterator where writing it cannot.

        With `own_place` the iterator is left where the replay took it, because it is longer than the saved one.
        """
        target, self.target = self.target, None
        if target is None:
            return
        self.pending = target.children
        if target.snapshot is None or self._restoration is None:
            return
        restoration, self._restoration = self._restoration, None
        resuming.apply(self, target.snapshot, restoration, replay, own_place)
        self.entry.snapshot, self.count = target.snapshot, target.snapshot.meta["count"]
        self.session.step = self._step_before = target.snapshot.meta["step"]
        self.session.schedule.restart(self.session.step)
        if self.session.signals.pending:
            self.session.schedule.request()
        self._iteration_began = monotonic()
        for observer in self.session.process.observers:
            observer.restored(self)

    def tick(self, place: Any = None) -> None:
        """The safe point after an iteration."""
        session = self.session
        self.count += 1
        if self._most_entered or self.entered or self.pending:
            self.pause(place)
            return
        session.step += 1
        self.covered = False
        if session.step >= session.check.next_step:
            session.check.look()
        if session.step >= session.schedule.next_step or monotonic() >= session.schedule.next_time:
            self._consider(place, stepped=True)

    def pause(self, place: Any) -> None:
        """The safe point of a loop that has had others inside it."""
        session = self.session
        session.leave_down_to(self)
        if self.pending and self.awaited_step is None:
            resuming.agrees(session, "the script did not come back to a loop that the checkpoint has")
        stepped = not self.entered
        session.step += stepped
        if stepped and session.step >= session.check.next_step:
            session.check.look()
        now = monotonic()
        seconds, steps = now - self._iteration_began, session.step - self._step_before
        self._longest = (max(seconds, self._longest[0] / 2), max(steps, self._longest[1]))
        self._long_tail |= now - self.inner_ended > FEW_SECONDS
        self.inner_ended = math.inf
        self._most_entered = max(self._most_entered, self.entered)
        self.entered, self.covered, self._first = 0, False, False
        self._consider(place, stepped)
        wanted = self._armed and not self.covered and session.may_save()
        if wanted and session.schedule.wants_parent(session.step, self.cost, *self._longest):
            self.take_snapshot(place)
            session.schedule.spend(self.cost)
        self._iteration_began, self._step_before = monotonic(), session.step

    def _consider(self, place: Any, stepped: bool) -> None:
        session = self.session
        if stepped and session.schedule.watched:
            for observer in session.process.observers:
                observer.stepped(self)
        if session.schedule.is_due(session.step) and self._armed:
            session.save(self, place)

    def end(self, place: Any = None) -> None:
        """The loop ran to its end."""
        session = self.session
        session.leave_down_to(self)
        self.covered = False
        snapshot = self.entry.snapshot
        if self._armed and self.baseline and not (snapshot and (snapshot.meta["ended"] or snapshot.meta.get("exit"))):
            stopping = (
                session.schedule.is_wanted(ended=True) if session.process.coordinator else session.signals.pending
            )
            if stopping or (self.parent is session.top and self.parent.wants_end_of(self)):
                session.save(self, place, ended=True)
            elif self.parent is not session.top and session.may_save() and self.parent.wants_end_of(self):
                self.take_snapshot(place, ended=True)
                session.schedule.spend(self.cost)
        if self.parent is session.top:
            session.signals.noticed = False
        self._ended = True
        self.leave()

    def wants_exit(self) -> bool:
        """Tell whether to keep the state at a `break` or a `return`. Not if a signal may have led the script there."""
        session = self.session
        if not (self._armed and self.baseline and session.may_save()) or session.signals.has_reached_script:
            return False
        return bool(session.signals.pending) or self.parent.wants_end_of(self)

    def exit(self, place: Any, leaves_all: bool = False) -> None:
        """The loop is being left by `break` or `return`. With `leaves_all`, so are those around it."""
        session = self.session
        session.leave_down_to(self)
        self.lines = None  # It is still training, as far as a signal is concerned.
        self.count += 1
        session.step += not self.entered
        self._ended, self.covered = True, False
        leaves_all = self.parent is session.top or (leaves_all and not session.process.coordinator)
        if self.wants_exit() or (leaves_all and isinstance(self.parent, Loop) and session.active[0].wants_exit()):
            self.entry.exit = Entry(self.entry.mark)
            if leaves_all or (session.signals.pending and not session.process.coordinator):
                session.save(self, place, ended=True)
            else:
                self.take_snapshot(place)
                session.schedule.spend(self.cost)
        self.leave()

    def wants_end_of(self, loop: Loop) -> bool:
        # Unless a loop or other long work follows in this iteration, the next link of this level says all as soon.
        # A validation may come only every few epochs, so after much work that is not left to chance.
        schedule, seconds = loop.session.schedule, monotonic() - loop.began
        followed = self._first or self._most_entered > self.entered or self._long_tail
        is_prudent = seconds > FEW_SECONDS and (schedule.affords(loop.cost) or loop.cost < MOST_FOR_PARENTS * seconds)
        return is_prudent or (followed and schedule.wants_end(loop.cost, seconds))

    def leave(self) -> None:
        """The loop is over, by whatever way. Its last link stays in the chain."""
        active = self.session.active
        if self in active:
            self.session.leave_down_to(self)
            active.pop()
            self.session.step += not (self._ended or self.entered)  # The iteration that broke out was a step too.
            if self._armed and not self.entry.snapshots() and self.entry in self.parent.entry.children[-1:]:
                self.parent.entry.children.pop()
            self._around.inner_ended = monotonic()
            self.baseline, self._armed = None, False
            self.roots.clear()

    def retract(self, count: int) -> None:
        """Take back the link of this iteration, which has turned out to lack something."""
        snapshot = self.entry.snapshot
        if snapshot and snapshot.meta["count"] == count:
            self.session.wait()
            if snapshot.stored:
                self.session.selector.reject(snapshot)
            self.entry.snapshot, self.entry.children, self.covered = None, [], False
            self.session.schedule.request()

    def take_snapshot(self, place: Any, ended: bool = False) -> bool:
        """Make the present state this loop's link. A failure is reported, and training goes on."""
        session, process, entry = self.session, self.session.process, self.entry.exit or self.entry
        if self.baseline is None:
            return False
        session.reclaim(entry)
        began = monotonic()
        before = (entry.snapshot, entry.children)
        entry.snapshot, entry.children = None, []
        try:
            session.add_late_modules(self.roots)
            taken = capture(self.baseline, session.buffers)
            entry.lent = taken.lent
            replay = unsavable.review(self, taken.problems)
        except NotNow as reason:
            session.postpone(f"the loop at {self.file}:{self.line} has had no safe point for long: {reason}")
            if all(snapshot.stored for snapshot in Entry({}, before[0], children=before[1]).snapshots()):
                entry.snapshot, entry.children = before
            return False
        except Exception as error:
            process.warn("capture", f"the loop at {self.file}:{self.line} was not saved: {told(error)}")
            return False
        meta = {"loop": f"{self.file}:{self.line}", "count": self.count, "ended": ended, "step": session.step}
        if entry is not self.entry:
            if place and taken.problems:  # The statement that a resume jumps to may need what could not be saved.
                place = NO_JUMP
            meta |= {"ended": False, "exit": True}
        meta |= {"place": place() if callable(place) else place, "marks": self.marks, "replay": replay}
        meta |= {"variables": taken.variables, "models": taken.models}
        entry.snapshot = LoopSnapshot(os.urandom(8).hex(), meta, taken.objects, taken.tensors)
        self.covered, self.cost = True, monotonic() - began
        return True

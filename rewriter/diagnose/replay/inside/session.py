"""A session that saves nothing, and tells a `Visit` of every point at which it could have."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from rewriter import messages
from rewriter.diagnose.replay.inside.selection import ReplaySelector
from rewriter.diagnose.replay.inside.visit import Visit
from rewriter.diagnose.replay.task import Line
from rewriter.distributed.rounds import Outcome
from rewriter.engine.loops import Loop
from rewriter.engine.save import Saver
from rewriter.engine.selfcheck import SelfCheck
from rewriter.engine.selfcheck.log import DigestLog, Digests
from rewriter.engine.selfcheck.sampling import Sample
from rewriter.engine.session import Session
from rewriter.process import Process
from rewriter.process.observer import LoopView
from rewriter.store import Checkpoint, Run


class ReplaySession(Session):
    def __init__(self, process: Process, selector: ReplaySelector) -> None:
        super().__init__(process, selector)
        self._line = selector.line
        process.observers.remove(self.check)
        saver = self.saver = _Idle(process, selector, self.loops, self.signals)
        self._visit = saver.visit = Visit(self, self._line) if selector.is_wanted else None
        if self._visit:
            self.check = _Comparison(self, self._line)
            process.observers += (self.check, self._visit)
            self.loops.on_cut_short = self._visit.cut_short

    def save_with_peers(self) -> None:
        """There is no save to agree on."""

    def open_loop(self, frame: FrameType | None, extent: str | None, late: bool) -> Loop:
        loop = super().open_loop(frame, extent, late)
        if self._visit:
            self._visit.opened_loop(loop, is_statement=frame is not None)
        return loop

    def close(self, finished: bool) -> None:
        """The script has ended by itself. Nothing is put in order, since all that it wrote is thrown away."""
        if self._visit and self.loops_entered and self.step < self._line.task.first:
            self._line.report("passed", step=self.step - (self.left_by_error or hasattr(sys, "last_value")))
        self._line.report("closed", pid=os.getpid())


class _Idle(Saver):
    visit: Visit | None = None

    def at_safe_point(self, loop: Loop, place: Any) -> None:
        if self.visit:
            self.visit.at_rest(loop)

    def at_end(self, loop: Loop, place: Any) -> None:
        if self.visit:
            self.visit.ended(loop)

    def at_exit(self, loop: Loop, place: Any, leaves_all: bool) -> None:
        self.at_end(loop, place)

    def wants_exit(self, loop: Loop) -> bool:
        return False

    def wants_late_loop(self) -> bool:
        holder, step = self._loops.innermost_saved(), self._loops.step
        return holder is not None and holder.awaited_step(step) == step

    def before_iteration(self, loop: Loop, place: Any) -> None:
        pass

    def capture(self, loop: Loop, place: Any, ended: bool = False) -> Outcome:
        return "failed"

    def save(self, loop: Loop, place: Any, ended: bool = False) -> None:
        pass

    def write_chain(self) -> None:
        pass

    def retract(self, loop: Loop, count: int) -> None:
        pass


class _Comparison(SelfCheck):
    """Compares with all that the run has noted, notes nothing itself, and leaves the verdict to the command."""

    def __init__(self, session: Session, line: Line) -> None:
        super().__init__(session.process, session.loops, session.resumer, session.saver)
        self._line = line

    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        self._log = DigestLog(run.folder, self._process.rank)
        noted = self._log.read()
        self._expected = {step: noted[step] for step in sorted(noted) if step > self._resumer.first_step}
        self._plan()

    def entered(self, loop: LoopView) -> None:
        pass

    def _compare(self, step: int, before: Digests, samples: dict[str, Sample], now: Digests) -> None:
        super()._compare(step, before, samples, now)
        if step in self._matched[-1:]:
            self._line.report("matched", step=step)

    def _diverge(self, step: int, names: list[str]) -> None:
        self._expected.clear()
        self._plan()
        where = f" on rank {self._process.rank}" * (self._process.ranks > 1)
        text = (
            f"warning: step {step} differs from the run's in {messages.some(names, 3)}{where}, so these are not the "
            "run's values; undo the edits that change the training, or look for the cause with "
            "`detrain-rewrite verify` [diverged]"
        )
        self._line.report("diverged", step=step, text=text)

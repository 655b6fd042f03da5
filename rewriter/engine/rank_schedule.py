"""When to save, if there are several ranks: at the safe point on which a round of theirs agrees."""

from __future__ import annotations

import math
import signal
from collections.abc import Collection, Sequence
from time import monotonic
from typing import TYPE_CHECKING

from rewriter.distributed.rounds import Agreement, Outcome, Position
from rewriter.engine.loops import Loop, LoopStack
from rewriter.engine.schedule import Schedule
from rewriter.engine.signals import Signals
from rewriter.process import Process

if TYPE_CHECKING:
    from rewriter.distributed.coordinator import Coordinator

_STOP_SECONDS = 25.0
"""Launchers kill about 30 s after their SIGTERM. The wait is stretched for a rank that was itself slow to write."""


class RankSchedule(Schedule):
    """Saves by a count of steps need no round, as long as all ranks run the same iterations."""

    def __init__(self, process: Process, coordinator: Coordinator, loops: LoopStack, signals: Signals) -> None:
        super().__init__(process.settings.every)
        self._process, self._loops, self._signals = process, loops, signals
        self._not_before: Position = []
        """This rank will not save before this position, although the counts of its loops do not show it."""
        self._agreed_at = 0.0
        self._rounds = coordinator.start_rounds(self)

    def restart(self, step: int, pause: float = 0.0) -> None:
        with self._rounds.lock:
            super().restart(step, pause)
            if self._rounds.is_busy():
                self.next_step = 0

    def request(self) -> None:
        with self._rounds.lock:
            if not self._rounds.is_busy():
                self.next_step = 0
                self._rounds.open()

    def is_due(self, step: int) -> bool:
        is_counted = bool(self._steps) and self._rounds.depth == math.inf
        if not is_counted and super().is_due(step):
            self.request()
        return self._is_chosen(ended=False) or (is_counted and super().is_due(step))

    def is_wanted_at_end(self, signals: Collection[int]) -> bool:
        self._not_before = [*_position_of(self._loops.active, ended=True), math.inf]
        return self._is_chosen(ended=True)

    def _is_chosen(self, ended: bool) -> bool:
        """Tell whether a round has chosen the present safe point."""
        active = self._loops.active
        if not self._rounds.is_busy() or len(active) > self._rounds.depth or active[-1].baseline is None:
            return False
        return self._rounds.reach(_position_of(active, ended))

    def agree(self, signals: Collection[int], ended: bool) -> Agreement:
        self._agreed_at = monotonic()
        return self._rounds.take_agreement(signals, ended)

    def conclude(self, agreed: Agreement, outcome: Outcome, step: int, pause: float, ended: bool) -> Outcome:
        """Only a rank that is about to stop waits to hear how the others fared."""
        self.restart(step, pause)
        position = _position_of(self._loops.active, ended)
        if agreed.signals:
            seconds = max(_STOP_SECONDS, 3 * (monotonic() - self._agreed_at))
            return self._rounds.report_and_wait(agreed, outcome, position, seconds)
        self._rounds.report(agreed, outcome, position)
        if self._rounds.depth < math.inf:
            self._process.warn(
                "ranks", "the ranks do not run the same iterations, so saves are made only in outer loops"
            )
        return outcome

    def wants_parent(self, step: int, cost: float, seconds: float, steps: int) -> bool:
        """With a timed interval each rank goes by its own clock. One that declines says so in its next answers."""
        with self._rounds.lock:
            is_needed = bool(self._steps) or self._rounds.is_busy()
            if self._rounds.depth > 1 and (is_needed or super().wants_parent(step, cost, seconds, steps)):
                return True
            self._not_before = [*_position_of(self._loops.active), math.inf]
            return False

    def wants_end(self, cost: float, seconds: float) -> bool:
        return True  # If only some ranks kept the end of a loop, a resume could not use what follows it.

    # `Rounds` calls these on the connection's thread, while the script runs on.

    def answer(self) -> tuple[Position, list[int]]:
        self.next_step = 0  # First make the script look at its next safe point, and only then see which that is.
        return max(self._passed(), self._not_before), list(self._signals.pending)

    def _passed(self) -> Position:
        """Return a position past all safe points that this rank cannot save at. If the script moves, it errs late."""
        loops = list(self._loops.active)
        able = [loop for loop in loops if loop.parent.covered]
        if able != loops:
            return [*_position_of(able), math.inf]
        return [*_position_of(loops), (loops[-1] if loops else self._loops.top).entered, -1]

    def hear(self, signals: set[int]) -> None:
        if signal.SIGTERM in signals and self._loops.active:
            self._signals.stopped = True


def _position_of(loops: Sequence[Loop], ended: bool = False) -> Position:
    position: Position = [number for loop in loops for number in (loop.entry.mark["ordinal"], loop.count)]
    return [*position[:-1], math.inf] if ended else position

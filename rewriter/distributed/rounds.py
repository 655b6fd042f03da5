"""Agree on the safe point at which to save, at no cost to the steps in between.

A rank that wants a save opens a round. Each rank's line thread answers with the place that its script has reached,
and the save is made at the first safe point beyond them all. A rank waits only if it comes to a safe point between
its answer and the outcome. Saves by a count of steps need no round.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rewriter.distributed.line import Line, Values
from rewriter.engine.schedule import Schedule

if TYPE_CHECKING:
    from rewriter.engine.loops import Loop
    from rewriter.engine.session import Session

Place = list[float]
"""The ordinal and the count of each open loop. Places compare in the order in which a script passes them."""


def place_of(loops: Sequence[Loop], ended: bool = False) -> Place:
    place: Place = [number for loop in loops for number in (loop.entry.mark["ordinal"], loop.count)]
    return [*place[:-1], math.inf] if ended else place


class Outcome(NamedTuple):
    place: Place
    number: int
    signals: set[int]
    absent: list[int]


class Rounds(Schedule):
    def __init__(self, session: Session, line: Line, number: int) -> None:
        super().__init__(session.process.settings.every)
        self._session, self._line = session, line
        self.number = number
        """That of the next checkpoint. A rank that fails to save skips it."""
        self.depth = math.inf
        """Ranks whose inner loops differ can only save in loops that are no deeper than this."""
        self.reached: list[Outcome] = []
        """The rounds that led to the present save."""
        self._opened = self._answered = self._decided = 0
        self._ahead: list[Outcome] = []
        self._parked: Place | None = None
        self._behind: Place = []
        """This rank will not save before this place, although the counts of its loops do not show it."""
        line.on_ask = self._answer

    def restart(self, step: int, pause: float = 0.0) -> None:
        with self._line.changed:
            super().restart(step, pause)
            if self._is_busy():
                self.next_step = 0

    def request(self) -> None:
        with self._line.changed:
            if not self._is_busy():
                self._opened, self.next_step = self._answered + 1, 0
                self._line.ask(f"round {self._opened}")

    def is_due(self, step: int) -> bool:
        counted = bool(self._steps) and self.depth == math.inf
        if not counted and super().is_due(step):
            self.request()
        return self.is_wanted(ended=False) or (counted and super().is_due(step))

    def is_wanted(self, ended: bool) -> bool:
        """Tell whether a round has chosen the present safe point."""
        active = self._session.active
        if ended:
            self._behind = [*place_of(active, ended), math.inf]
        if not self._is_busy() or len(active) > self.depth or active[-1].baseline is None:
            return False
        with self._line.changed:
            here = self._parked = place_of(active, ended)
            try:
                self._line.changed.wait_for(lambda: self._decided >= max(self._opened, self._answered))
            finally:
                self._parked = None
            self.reached = [outcome for outcome in self._ahead if outcome.place <= here]
            self._ahead = [outcome for outcome in self._ahead if outcome.place > here]
        return bool(self.reached)

    def wants_parent(self, step: int, cost: float, seconds: float, steps: int) -> bool:
        """With a timed interval each rank goes by its own clock. One that declines says so in its next answers."""
        with self._line.changed:
            needed = bool(self._steps) or self._is_busy()
            if self.depth > 1 and (needed or super().wants_parent(step, cost, seconds, steps)):
                return True
            self._behind = [*place_of(self._session.active), math.inf]
            return False

    def wants_end(self, cost: float, seconds: float) -> bool:
        return True  # If only some ranks kept the end of a loop, a resume could not use what follows it.

    def _is_busy(self) -> bool:
        return bool(self._ahead) or self._decided < max(self._opened, self._answered)

    def _answer(self, topic: str) -> None:
        """The topic is empty when the hub has gone, and a round that this rank opened will never be announced."""
        if not topic and self._answered >= self._opened:
            return
        # First make the script look at its next safe point, and only then see which that is.
        self._answered += 1
        self.next_step = 0
        answer = [self._parked or max(self._passed(), self._behind), self.number, list(self._session.signals.pending)]
        self._line.offer(f"round {self._answered}", answer, self._decide)

    def _passed(self) -> Place:
        """Return a place behind all safe points that this rank cannot save at. If the script moves, it errs late."""
        loops = list(self._session.active)
        able = [loop for loop in loops if loop.parent.covered]
        if able != loops:
            return [*place_of(able), math.inf]
        entered = (loops[-1] if loops else self._session.top).entered
        return [*place_of(loops), entered, -1]

    def _decide(self, answers: Values) -> None:
        given: list[Any] = [answer for answer in answers if answer]
        absent = [rank for rank, answer in enumerate(answers) if not answer]
        place = [] if absent else max(answer[0] for answer in given)
        signals = {number for answer in given for number in answer[2]}
        self._ahead.append(Outcome(place, max((answer[1] for answer in given), default=0), signals, absent))
        self._decided += 1
        if signal.SIGTERM in signals and self._session.active:
            self._session.signals.stopped = True

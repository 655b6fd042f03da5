"""Agree on the safe point at which to save, at no cost to the steps in between.

A rank that wants a save opens a round. Each rank's connection thread answers with the position that its script has
reached, and the save is made at the first safe point beyond them all. A rank waits only if it comes to a safe point
between its answer and the decision.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from rewriter import debug

if TYPE_CHECKING:
    from rewriter.distributed.line import Line, Values

Position = list[float]
"""The ordinal and the count of each open loop. Positions compare in the order in which a script passes them.

Infinity stands for "after all of these": as a count, it is the end of that loop.
"""

Outcome = Literal["saved", "postponed", "failed"]
"""How a save went. One that is postponed is tried again at a later safe point."""


class Agreement(NamedTuple):
    """What is settled about a save before it is made."""

    number: int | None
    """The checkpoint's. None leaves it to the writer of a process that is alone."""
    signals: set[int]
    """The signals to stop that any rank has had."""
    absent: list[int]
    """The ranks that have ended, without which no checkpoint can be whole."""


class Participant(Protocol):
    """What rounds need of this rank's training."""

    def answer(self) -> tuple[Position, list[int]]:
        """Return the first position at which this rank can save, and its pending signals."""

    def hear(self, signals: set[int]) -> None:
        """A round is decided, and some ranks have had these signals."""

    def request(self) -> None:
        """Ask for another save."""


class Rounds:
    """One rank's side of the rounds. They are numbered from 1, and all ranks count them alike."""

    def __init__(self, line: Line, participant: Participant, number: int) -> None:
        self._line, self._participant = line, participant
        self.number = number
        """That of the next checkpoint. A rank that fails to save skips it."""
        self.depth = math.inf
        """Ranks whose inner loops differ can only save in loops that are no deeper than this."""
        self._opened = self._answered = self._decided = 0
        self._ahead: list[tuple[Position, Agreement]] = []
        self._reached: list[Agreement] = []
        self._waiting_at: Position | None = None
        line.on_ask = self._answer

    @property
    def lock(self) -> threading.Condition:
        return self._line.changed

    def is_busy(self) -> bool:
        """Tell whether a round is undecided, or has chosen a position that this rank has yet to reach."""
        return bool(self._ahead) or self._decided < max(self._opened, self._answered)

    def open(self) -> None:
        """Open a round. Hold the lock, and see first that none is busy."""
        self._opened = self._answered + 1
        self._line.ask(f"round {self._opened}")

    def _answer(self, topic: str) -> None:
        """The topic is empty when the hub has gone, and a round that this rank opened will never be announced."""
        if not topic and self._answered >= self._opened:
            return
        self._answered += 1
        position, signals = self._participant.answer()
        self._line.offer(f"round {self._answered}", [self._waiting_at or position, self.number, signals], self._decide)

    def _decide(self, answers: Values) -> None:
        given: list[Any] = [answer for answer in answers if answer]
        absent = [rank for rank, answer in enumerate(answers) if not answer]
        position = [] if absent else max(answer[0] for answer in given)
        signals = {number for answer in given for number in answer[2]}
        self._ahead.append((position, Agreement(max((answer[1] for answer in given), default=0), signals, absent)))
        self._decided += 1
        debug.log(f"round {self._decided}: the ranks save at the first safe point from {position}")
        self._participant.hear(signals)

    def reach(self, here: Position) -> bool:
        """Wait at a safe point for the open rounds to be decided, and tell whether any has chosen it."""
        with self.lock:
            self._waiting_at = here
            try:
                self.lock.wait_for(lambda: self._decided >= max(self._opened, self._answered))
            finally:
                self._waiting_at = None
            self._reached = [agreed for position, agreed in self._ahead if position <= here]
            self._ahead = [(position, agreed) for position, agreed in self._ahead if position > here]
        return bool(self._reached)

    def take_agreement(self, own_signals: Collection[int], ended: bool) -> Agreement:
        """Merge the rounds that led to the present save, if any did, and use up its number."""
        reached, self._reached = self._reached, []
        signals = {number for agreed in reached for number in agreed.signals}
        if ended:  # Other ranks may have passed this point before the round, but they too have saved here.
            signals.update(own_signals)
        elif absent := [rank for agreed in reached for rank in agreed.absent]:
            return Agreement(None, signals, absent)
        number = max([self.number, *(agreed.number or 0 for agreed in reached)])
        self.number = number + 1
        return Agreement(number, signals, [])

    def report(self, agreed: Agreement, outcome: Outcome, position: Position) -> None:
        """Tell the others how this rank's part went, without waiting."""
        self._line.offer(f"saved {agreed.number}", [outcome, position], self._review)

    def report_and_wait(self, agreed: Agreement, outcome: Outcome, position: Position, seconds: float) -> Outcome:
        """Return how the save went for the job as a whole."""
        reports = self._line.gather(f"saved {agreed.number}", [outcome, position], seconds)
        return self._review(reports) if reports else "failed"

    def _review(self, reports: Values) -> Outcome:
        """Ask for another save if the parts of this one do not make a checkpoint, and another try may."""
        if None in reports:
            return "failed"
        outcomes, positions = zip(*reports, strict=True)
        again = "postponed" in outcomes
        if any(position != positions[0] for position in positions):
            depth = max(1, max(map(len, positions)) // 2 - 1)
            again |= depth < self.depth
            self.depth = min(depth, self.depth)
        if again:
            debug.log(f"the ranks' parts make no checkpoint, so they try again: {reports}")
            self._participant.request()
            return "postponed"
        return "saved" if set(outcomes) == {"saved"} else "failed"

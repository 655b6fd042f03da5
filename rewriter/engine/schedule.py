"""When to save, and which of the snapshots that only prepare for a save are worth their cost."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection
from time import monotonic

from rewriter import debug
from rewriter.distributed.rounds import Agreement, Outcome
from rewriter.workspace.settings import Interval

DEFAULT_SECONDS = 300.0
MOST_FOR_SAVES = 0.005
MOST_FOR_PARENTS = 0.003
"""Shares of the run's time."""

_GRACE_SECONDS = 0.04
"""So much may go to baselines and parents beyond their share, which is next to nothing at a run's start."""
_FIRST_PARENTS = 8
"""A process knows little of its epochs at first, so it prepares for saves inside this many, whatever they cost."""
_QUIET_SECONDS = 0.02
"""Between iterations that are shorter, what to save is decided only this often."""
LONG_SECONDS = 10.0
"""A scheduler kills about 30 s after its SIGTERM, so a longer iteration had better have a safe point inside."""
FEW_SECONDS = 5.0
"""Work that takes less than this may as well be done again by a resume."""


class Schedule:
    """The schedule of a process that is alone; `RankSchedule` adds agreement with other ranks.

    `next_step` and `next_time` are read at every step; the rest only when one of them is reached.
    """

    def __init__(self, every: Interval | None) -> None:
        self._every = every
        self._steps = every.steps if every else None
        self._began = monotonic()
        self._spent = 0.0
        self._parents, self._last_parent = 0, self._began
        self._requested = False
        self._due_step, self._due_time = sys.maxsize, math.inf
        self.watched = False
        """Some observer overrides `stepped`, so each step leaves the fast path."""
        self.next_step, self.next_time = sys.maxsize, math.inf

    def restart(self, step: int, pause: float = 0.0) -> None:
        """Count from a save, a restore or the first loop."""
        if self._steps:
            self._due_step = (step // self._steps + 1) * self._steps
        else:
            seconds = self._every and self._every.seconds
            self._due_time = monotonic() + (seconds or max(DEFAULT_SECONDS, pause / MOST_FOR_SAVES))
        self._requested = False
        self.next_step, self.next_time = 0 if self.watched else self._due_step, self._due_time

    def request(self) -> None:
        """Save at the next safe point."""
        self._requested, self.next_step = True, 0

    def is_due(self, step: int) -> bool:
        return self._requested or step >= self._due_step or monotonic() >= self._due_time

    def is_wanted_at_end(self, signals: Collection[int]) -> bool:
        """Tell whether the end of a loop must be saved at once, given this process's pending signals."""
        return bool(signals)

    def agree(self, signals: Collection[int], ended: bool) -> Agreement:
        """Settle the terms of the save that is due."""
        return Agreement(None, set(signals), [])

    def conclude(self, agreed: Agreement, outcome: Outcome, step: int, pause: float, ended: bool) -> Outcome:
        """Plan the next save, and return how this one went for the run as a whole."""
        if outcome != "postponed":
            self.restart(step, pause)
        return outcome

    def spend(self, seconds: float) -> None:
        """Charge the time of a baseline or a snapshot that is not part of a save."""
        self._spent += seconds

    def affords(self, cost: float) -> bool:
        """Tell whether `spend` has left room for a snapshot of so many seconds."""
        return self._spent + cost <= _GRACE_SECONDS + MOST_FOR_PARENTS * (monotonic() - self._began)

    def wants_parent(self, step: int, cost: float, seconds: float, steps: int) -> bool:
        """Tell whether to prepare for saves inside an iteration that may last as long as recent ones.

        If it does not, and the iteration turns out long, a resume redoes the work since the last one that did.
        """
        now = monotonic()
        wanted = (
            (self._steps is not None and self._due_step - step <= 4 * steps)
            or self._parents < _FIRST_PARENTS
            or self.affords(cost)
            or seconds > LONG_SECONDS
            or now + seconds - self._last_parent > max(FEW_SECONDS, 100 * cost)
        )
        if wanted:
            self._parents, self._last_parent = self._parents + 1, now
        elif debug.enabled:
            debug.log(f"no snapshot of the outer loop at step {step}: {cost:.4f} s is too much for {seconds:.4f} s")
        return wanted

    def quiet(self, steps: int) -> tuple[float, int]:
        """Return the time and the step before which tiny iterations of so many steps need not ask `wants_parent`."""
        return min(monotonic() + _QUIET_SECONDS, self._due_time), self._due_step - 4 * steps

    def wants_end(self, cost: float, seconds: float) -> bool:
        """Tell whether to keep the end of a loop, so that a resume need not go through it again."""
        return bool(self._steps) or self.affords(cost) or seconds > 100 * cost

"""Divide the steps among jobs, so that the slowest is done as soon as can be."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from rewriter.diagnose.replay.past import Start


class Stretch(NamedTuple):
    """The steps that one job reports. It has to run those between its start and the first of them too."""

    start: Start
    first: int
    last: int | None

    @property
    def length(self) -> int | None:
        return None if self.last is None else self.last - self.start.step


def divide(starts: Sequence[Start], first: int, last: int | None, jobs: int) -> list[Stretch]:
    """Return at most `jobs` stretches in order. `starts` are the latest first, and end with the script's first line."""
    nearest = next(start for start in starts if start.step < first)
    if last is None:
        return [Stretch(nearest, first, last)]
    later = {start.step: start for start in reversed(starts) if first <= start.step < last}

    def cut(longest: int) -> list[Start]:
        """Make each stretch as long as it may be."""
        chosen = [nearest]
        while last - chosen[-1].step > longest:
            fitting = [step for step in later if 0 < step - chosen[-1].step <= longest]
            if not fitting or len(chosen) == jobs:
                return []
            chosen.append(later[max(fitting)])
        return chosen

    chosen = cut(bisect_left(range(last - nearest.step + 1), True, key=lambda longest: bool(cut(longest))))
    ends = [*(start.step for start in chosen[1:]), last]
    return [Stretch(start, max(first, start.step + 1), end) for start, end in zip(chosen, ends, strict=True)]

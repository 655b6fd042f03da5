"""Tell the user that a new run leaves an unfinished one behind, and how much work that one holds."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from rewriter import debug, messages
from rewriter.errors import DetrainError
from rewriter.record import events
from rewriter.store import Run


@dataclass(frozen=True)
class PassedOver:
    run: Run
    reason: str
    remedy: str | None = None
    """What makes the old run go on."""

    def tell(self) -> None:
        """Say it in one line. At a terminal, where the user can still press Ctrl-C, make it hard to miss."""
        kept = f", so this is a new run; the old one is kept, and goes on with {self.remedy}" if self.remedy else ""
        messages.say(self.reason + kept)
        with debug.suppress(AttributeError, ValueError, OSError, DetrainError):
            if sys.stderr.isatty() and (steps := self.run.progress()[0]):
                seconds = training_seconds(self.run)
                work = f"{steps:,} step{'s' * (steps != 1)}" + (f" ({in_words(seconds)})" if seconds else "")
                banner = [f"STARTING FROM STEP 0. An unfinished run has {work} of training."]
                banner += [f"To go on with it, press Ctrl-C and start again with {self.remedy}"] if self.remedy else []
                rule = "=" * min(max(map(len, banner)), 70)
                plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
                for line in (rule, *banner, rule):
                    messages.say(line if plain else f"\033[1;33m{line}\033[0m")


def training_seconds(run: Run) -> float:
    """Add up the time from each of the run's starts to the last checkpoint that it made."""
    from datetime import datetime

    total, before = 0.0, None
    for event in events.read(run.folder, "start", "resume", "checkpoint"):
        moment = datetime.strptime(event.get("time", ""), "%Y-%m-%dT%H:%M:%S%z")
        if event["event"] == "checkpoint" and before:
            total += max((moment - before).total_seconds(), 0)
        before = moment
    return max(total, 1) if before else 0


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"

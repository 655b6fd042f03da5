"""Check that a resume was exact.

The steps between a checkpoint and a kill are run twice. So 1, 2, 4, 8 ... steps after each checkpoint we note digests
of a few values, and a resumed run compares its own as it passes those steps. That needs no knowledge of what might
make it differ. `replay` compares the same digests, and for its sake a few are also noted before the first checkpoint.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

from rewriter import debug, messages
from rewriter.determinism.threads.crew import crew_of
from rewriter.engine.loops import LoopStack
from rewriter.engine.resume import Resumer
from rewriter.engine.save import Saver
from rewriter.engine.selfcheck.log import DigestLog, Digests
from rewriter.engine.selfcheck.races import Races
from rewriter.engine.selfcheck.reached import ReachedNote
from rewriter.engine.selfcheck.sampling import Sample, take_samples
from rewriter.process import Process
from rewriter.process.observer import LoopView, Observer
from rewriter.record import events

if TYPE_CHECKING:
    from rewriter.engine.selfcheck.timers import Timers
    from rewriter.store import Checkpoint, Run

_NEVER = sys.maxsize
_BEFORE_ANY_SAVE = 8
"""Until the first checkpoint, each noted step is so many times the one before."""


class SelfCheck(Observer):
    """Notes digests after each checkpoint, compares them after a resume, and tells the user the outcome."""

    def __init__(self, process: Process, loops: LoopStack, resumer: Resumer, saver: Saver) -> None:
        self._process, self._loops, self._resumer, self._saver = process, loops, resumer, saver
        self._races = Races(process, loops)
        self.next_step = _NEVER
        """The loops call `look` once this step is done."""
        self._saved_at, self._next_noted = 0, _NEVER
        self._after = 0
        """The number of the checkpoint that the noted steps follow, or 0."""
        self._reached: ReachedNote | None = None
        self._expected: dict[int, Digests] = {}
        self._resumed_from: int | None = None
        """The checkpoint's step, until the outcome has been told."""
        self._matched: list[int] = []
        self._passed_over: dict[str, None] = {}

    @functools.cached_property
    def timers(self) -> Timers:
        from rewriter.engine.selfcheck.timers import Timers

        project, crew = self._process.project, crew_of(self._process)
        steady = [name for name, is_steady in crew.is_steady.items() if is_steady] if crew else []
        return Timers(filter(None, map(project.tree, list(project.sources))), steady)

    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        self._run, self._log = run, DigestLog(run.folder, self._process.rank)
        checkpoint = None if self._resumer.resharder else checkpoint  # Other ranks take other steps.
        self._resumed_from = start = self._resumer.first_step if checkpoint else None
        noted = DigestLog(checkpoint.run.folder, self._process.rank).read() if checkpoint else {}
        self._expected = {step: noted[step] for step in sorted(noted) if start is not None and step > start}
        self.next_step = self._next_noted = _NEVER
        self._after = checkpoint.number if checkpoint else 0
        self._has_begun, self._reached = False, None

    def entered(self, loop: LoopView) -> None:
        if not self._has_begun:  # Only now is it certain that the run is this one.
            self._has_begun = True
            start = self._resumed_from or 0
            self._log.keep(lambda step: step <= start or (step in self._expected and not self._resumer.changed))
            if self._process.rank == 0 and not self._run.mirror:  # A bucket would have it only as of a checkpoint.
                self._reached = ReachedNote(self._run.folder)
                self._process.on_close(self._reached.close)
                self._reached.note(start)
            self._count_from(start)

    def restored(self, loop: LoopView) -> None:
        if not self._loops.is_catching_up():
            self._races.watch()
        if not self._expected and not self._loops.is_catching_up():
            self._conclude()

    def saved(self, number: int, step: int, pause_seconds: float) -> None:
        self._after = number
        if self._reached and self._process.session and self._process.session.stop_requested:
            self._reached.note(step, most=step)
        self._count_from(step)
        self._races.watch()

    def closed(self, finished: bool) -> None:
        if self._reached:
            step = self._loops.step  # A step that raised may or may not have been counted.
            is_whole = finished or bool(self._process.session and self._process.session.was_stopped)
            self._reached.note(step, most=step + (not is_whole and self._reached.next_step > step))
        if self._has_begun and (finished or self._matched):
            self._conclude()

    def _count_from(self, step: int) -> None:
        self._saved_at, self._next_noted = step, step + 1
        self._plan()

    def _plan(self) -> None:
        self.next_step = min([self._next_noted, *self._expected, self._reached.next_step if self._reached else _NEVER])

    def look(self) -> None:
        """Note or compare the step that was just done."""
        self._races.judge()
        step = self._loops.step
        if self._reached and self._reached.next_step <= step:
            self._reached.note(step)
        if step >= min([self._next_noted, *self._expected]):
            self._sample(step)
        self._plan()

    def _sample(self, step: int) -> None:
        due = {each: self._expected.pop(each) for each in list(self._expected) if each <= step}
        while self._next_noted <= step:
            self._next_noted += (self._next_noted - self._saved_at) * (1 if self._after else _BEFORE_ANY_SAVE - 1)
        samples: dict[str, Sample] = {}
        # Once the script's own signal handler has run, its course is not one that a resumed run would take.
        if self._saver.may_save():
            with debug.suppress(Exception):  # Another thread may be changing what we read.
                samples = take_samples(self._process, self._loops, due.get(step, ()))
        digests = {key: sample.digest() for key, sample in samples.items()}
        if debug.enabled:
            debug.log(f"step {step}: {'comparing' if step in due else 'noting'} {len(digests)} values")
        if step in due:
            self._compare(step, due[step], samples, digests)
        elif digests:
            self._log.append(step, digests, self._after)
        if due and not self._expected:
            self._conclude()

    def _compare(self, step: int, before: Digests, samples: dict[str, Sample], now: Digests) -> None:
        both = [key for key in now if key in before]
        differing = [samples[key] for key in both if now[key] != before[key]]
        if culprits := [name_of(sample) for sample in differing if self.counts(sample)]:
            self._diverge(step, list(dict.fromkeys(culprits)))
            self._log.keep(lambda each: each < step)
            self._log.append(step, now, self._after)
        elif len(both) > len(differing):
            for sample in differing:
                debug.log(f"{name_of(sample)} differs, but is not taken for training state")
            self._matched.append(step)
            self._passed_over.update((name_of(sample), None) for sample in differing if sample.role == "array")

    def counts(self, sample: Sample) -> bool:
        """Tell whether a difference in this value shows that the run has taken another course."""
        if sample.role == "weight":
            return not self.timers.is_timer_attribute(sample.path)
        if sample.role == "global rng":
            return sample.path != "random" or self.timers.draws_from_random()
        if sample.role == "number" and not self.timers.is_running_value(sample.scope, sample.path):
            return False
        return not self.timers.is_timer(sample.scope, sample.path)

    def _diverge(self, step: int, names: list[str]) -> None:
        self._expected.clear()
        self._plan()
        finding = f"step {step} differs from the interrupted run's in {messages.some(names, 3)}"
        if self._resumer.changed:
            self._record("changed", step=step, variables=names[:10])
            self._say(f"{finding}, as it may after the change that was forced")
            return
        self._record("diverged", step=step, variables=names[:10])
        self._process.warn(
            "diverged", f"{finding}, so this resume is not exact; `detrain-rewrite verify` looks for the cause"
        )

    def _conclude(self) -> None:
        if self._resumed_from is None:
            return
        if not self._matched:
            self._record("unchecked")
            self._say("no redone step has values to compare, so this resume could not be checked")
            return
        self._record("matched", steps=self._matched, passed_over=list(self._passed_over)[:10])
        aside = f" (leaving aside {messages.some(list(self._passed_over), 3)}, which may follow the clock)"
        self._say(f"the redone steps matched the interrupted run's, up to step {self._matched[-1]}"
                  + aside * bool(self._passed_over))  # fmt: skip

    def _say(self, text: str) -> None:
        if self._process.rank == 0:
            messages.say(text)

    def _record(self, outcome: str, **fields: object) -> None:
        start, self._resumed_from = self._resumed_from, None
        if self._process.rank == 0 or outcome == "diverged":
            with debug.suppress(OSError):  # The recorder reports a record that cannot be written.
                events.append(
                    self._run.folder, "check", outcome=outcome, rank=self._process.rank, after=start, **fields
                )


def name_of(sample: Sample) -> str:
    return f"the global RNG of {sample.path}" if sample.role == "global rng" else f"`{sample.path}`"

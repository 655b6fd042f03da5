"""The course of a verification: two runs, a kill and a resume, and if any differs, two more to find out where."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from rewriter.diagnose import child
from rewriter.diagnose.verify import causes
from rewriter.diagnose.verify.comparing import Comparison, Divergence, Variable, compare, first_divergence
from rewriter.diagnose.verify.origins import Provenance
from rewriter.diagnose.verify.state import VALUE
from rewriter.diagnose.verify.trials import Trial, Trials
from rewriter.errors import DetrainError

_LEEWAY = 5
"""How many steps later than before a race may show itself in the runs that look for it."""


class ScriptFailed(DetrainError):
    """The script did not run, so there is nothing to verify."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


@dataclass
class FailedCheck:
    """The first check that failed, with all that is known of the cause."""

    check: str
    """`repeat`, `save` (saving changed the numbers) or `resume`."""
    step: int | None = None
    is_end: bool = False
    rank: int = 0
    variables: list[Variable] = field(default_factory=list)
    tolerated: list[Variable] = field(default_factory=list)
    divergence: Divergence | None = None
    unexplained: str = "with every operation watched, none differed"
    """Why there is no divergence, if there is none."""
    cause: causes.Cause | None = None
    failure: str | None = None
    """What went wrong, where it is not that a value differs."""
    output: str = ""


@dataclass
class Verdict:
    """The result of `verify`. All is well if it has no `finding`."""

    steps: int
    ranks: int
    resumed_from: int | None = None
    finding: FailedCheck | None = None
    harmless: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Verification:
    """Runs the checks in turn, and stops at the first that fails."""

    def __init__(self, trials: Trials, steps: int, ignored: Sequence[str]) -> None:
        self._trials, self._last, self._ignored = trials, steps, ignored

    def run(self) -> Verdict:
        self._first = first = self._trials.fresh("first run", self._last)
        _require_training(first)
        self._files = sorted({file for rank in first.ranks.values() for file in rank.files})
        self._provenance = Provenance(self._files)
        self._verdict = verdict = Verdict(max(first.steps), len(first.ranks), warnings=first.warnings)
        # Past the middle, so that this is the only save that falls due.
        self._save_at = min(verdict.steps // 2 + 1, verdict.steps - 1)
        verdict.finding = self._check("repeat", self._trials.fresh("second run", self._last), first.steps)
        if verdict.finding is None:
            killed = self._trials.fresh("run to be killed", self._save_at + 1, save_at=self._save_at)
            verdict.finding = self._check("save", killed, [step for step in first.steps if step <= self._save_at + 1])
        if verdict.finding is None:
            resumed = self._trials.resumed("resumed run", self._last)
            verdict.resumed_from = min(resumed.steps, default=1) - 1
            verdict.finding = self._check("resume", resumed, [one for one in first.steps if one > verdict.resumed_from])
            if verdict.finding is None and not verdict.resumed_from:
                said = re.findall(r"^detrain: (.*?)\r?$", resumed.output, re.MULTILINE)
                reason = "; ".join(killed.warnings[:1] or said) or "no checkpoint was found"
                verdict.finding = FailedCheck("resume", failure=f"it started again from step 1: {reason}")
        if verdict.finding and verdict.finding.variables:
            self._explain(verdict.finding)
        return verdict

    def _check(self, check: str, trial: Trial, expected: list[int]) -> FailedCheck | None:
        verdict = self._verdict
        verdict.warnings = list(dict.fromkeys([*verdict.warnings, *trial.warnings]))
        rank, comparison = self._compare(self._first, trial)
        verdict.harmless = comparison.harmless | verdict.harmless
        if comparison.step is not None:
            is_end = self._first.ranks[rank].observations[comparison.step]["is_end"]
            return FailedCheck(check, comparison.step, is_end, rank, comparison.variables, comparison.tolerated)
        if trial.status:
            return FailedCheck(check, failure=f"the {trial.name} {_failure(trial)}", output=trial.output)
        if trial.steps != expected:
            ends = max(trial.steps, default=0), max(expected, default=0)
            return FailedCheck(
                check, min(ends) + 1, failure=f"the {trial.name} ended after step {ends[0]}, not {ends[1]}"
            )
        return None

    def _compare(self, reference: Trial, other: Trial) -> tuple[int, Comparison]:
        """Return the rank that differs first, with its comparison."""
        ranks = sorted(reference.ranks.keys() & other.ranks.keys())
        found = [
            (rank, compare(reference.ranks[rank], other.ranks[rank], self._provenance, self._ignored)) for rank in ranks
        ]
        return min(found, key=lambda pair: (pair[1].step is None, pair[1].step or 0), default=(0, Comparison()))

    def _explain(self, finding: FailedCheck) -> None:
        """Run again with every operation and line watched, which is too slow and too intrusive for the proof itself."""
        assert finding.step is not None
        last = self._last if finding.is_end else min(self._verdict.steps, finding.step + _LEEWAY)
        trials, name = self._trials, "run that looks for the operation"
        if finding.check == "resume":
            kill_at = max(self._save_at + 1, min(finding.step, self._verdict.steps))
            one = trials.fresh(f"first {name}", kill_at, save_at=self._save_at, oplog=True)
            other = trials.resumed(f"second {name}", kill_at, oplog=True)
        else:
            one = trials.fresh(f"first {name}", last, oplog=True)
            other = trials.fresh(f"second {name}", last, save_at=self._save_at * (finding.check == "save"), oplog=True)
        for trial in (trial for trial in (one, other) if trial.status):
            finding.unexplained = f"with every operation watched, the script {_failure(trial)}"
        rank, again = self._compare(one, other)
        if again.step is not None:
            names = [name for variable in again.variables for name in variable.names]
            finding.divergence = first_divergence(one.ranks[rank], other.ranks[rank], again.step, names)
        ran = [line for trial in (one, other) for rank in trial.ranks.values() for line in rank.lines]
        provenances = Provenance(self._files, ran), self._provenance
        if divergence := finding.divergence:
            # A number that the operation was given is no mere timer, and it differed before the tensors did.
            given = provenances[0].read_at(divergence.file, divergence.line) - {*divergence.variables}
            numbers = [one for one in (*finding.variables, *finding.tolerated) if one.counts_as == VALUE]
            fed = [variable for variable in numbers if given.intersection(variable.names[-1:])]
            others = sorted(finding.variables, key=lambda variable: _assignment_order(variable, divergence))
            finding.variables = list(dict.fromkeys(fed + others))
            for variable in fed:
                self._verdict.harmless.pop(variable.names[0], None)
        if finding.check == "resume":
            finding.cause = causes.of_resume(provenances, finding.variables, finding.divergence, self._verdict.warnings)
        else:
            finding.cause = causes.of_repeat(provenances, finding.variables, finding.divergence)


def _assignment_order(variable: Variable, divergence: Divergence) -> int:
    """Return how soon after the divergence the variable was assigned."""
    assigned = divergence.variables
    turns = (turn for turn, name in enumerate(assigned) if {name, name.removeprefix("self.")} & {*variable.names[:2]})
    return next(turns, len(assigned))


def _failure(trial: Trial) -> str:
    lines = [line.strip() for line in trial.output.splitlines() if line.strip()]
    return child.how_it_ended(trial.status or 0) + (f": {lines[-1][:300]}" if lines else "")


def _require_training(first: Trial) -> None:
    if first.status:
        raise ScriptFailed(f"the script {_failure(first)}; it has to run before it can be verified", first.output)
    if len(first.steps) < 2:
        why = f" ({first.warnings[0]})" if first.warnings else ""
        raise DetrainError(
            f"the script took {len(first.steps)} steps in a loop that can be saved{why}, and a resume needs 2; "
            "see `detrain-rewrite trace`, and name the loop with --loop FILE:LINE"
        )

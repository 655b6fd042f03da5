"""FailedCheck the first difference between two runs that matters."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewriter.diagnose.verify import origins
from rewriter.diagnose.verify.reports import Leaf, RankReports
from rewriter.diagnose.verify.state import GLOBAL_RNG, RNG, TENSOR, VALUE


@dataclass(frozen=True)
class Variable:
    """A value that differs between two runs, by the path that reaches it."""

    scope: str
    path: str
    counts_as: str
    values: tuple[str | None, str | None]
    label: str = ""

    @property
    def names(self) -> list[str]:
        return re.findall(r"[^\W\d]\w*", self.path)


@dataclass
class Comparison:
    """The first step at which two runs differ in something that matters, if any."""

    step: int | None = None
    """The first at which something that matters differs."""
    variables: list[Variable] = field(default_factory=list)
    tolerated: list[Variable] = field(default_factory=list)
    """Those that differ at that step too, and would not have counted alone."""
    harmless: dict[str, str] = field(default_factory=dict)
    """The variables that differed before that and were let pass, with the reason."""


def compare(
    reference: RankReports, other: RankReports, provenance: origins.Provenance, ignored: Sequence[str]
) -> Comparison:
    result, moving = Comparison(), reference.moving() | other.moving()
    last = next(reversed(list(reference.states())), (0, {}))[1]
    # Where no tensor ever changes, the weights are plain numbers, and a clock that reaches any number may reach them.
    trains_tensors = any(last[key][0] == TENSOR for key in moving & last.keys())
    reasons: dict[str, str | None] = {}
    for step, ours, theirs in _in_step(reference, other):
        differing = {key: one for key, one in _differing(ours, theirs) if not _is_ignored(one, ignored)}
        for key in differing.keys() - reasons.keys():
            reasons[key] = _why_tolerated(differing[key], key in moving, trains_tensors, provenance)
        if counted := [variable for key, variable in differing.items() if not reasons[key]]:
            result.step, result.variables = step, sorted(counted, key=lambda one: one.counts_as == RNG)
            result.tolerated = [variable for key, variable in differing.items() if reasons[key]]
            break
        for key, variable in differing.items():
            name = variable.path if variable.names[:1] in ([], ["self"]) else variable.names[0]
            result.harmless.setdefault(name, reasons[key] or "")
    return result


def _is_ignored(variable: Variable, patterns: Sequence[str]) -> bool:
    """A pattern may fit `a`, `a.b` or `a.b[0]`, for the last of these."""
    heads = [variable.path[: match.start()] for match in re.finditer(r"[.\[]|$", variable.path)]
    return any(head == pattern or fnmatch.fnmatchcase(head, pattern) for pattern in patterns for head in heads)


def _in_step(reference: RankReports, other: RankReports) -> Iterator[tuple[int, dict[str, Leaf], dict[str, Leaf]]]:
    references = reference.states()
    for step, theirs in other.states():
        if step in reference.observations:
            ours = next((state for number, state in references if number == step), None)
            if ours is not None:
                yield step, ours, theirs


def _differing(ours: dict[str, Leaf], theirs: dict[str, Leaf]) -> Iterator[tuple[str, Variable]]:
    for key in {**ours, **theirs}:
        first, second = ours.get(key), theirs.get(key)
        scope, _, path = key.partition("|")
        # A deeper path on one side only may have an address in it. The size of its container is compared anyway.
        digests = (first[1] if first else None, second[1] if second else None)
        is_variable = path.isidentifier() and scope != GLOBAL_RNG
        if digests[0] != digests[1] and (either := first or second) and (is_variable or None not in digests):
            yield key, Variable(scope, path, either[0], digests, either[2])


def _why_tolerated(variable: Variable, moves: bool, trains_tensors: bool, provenance: origins.Provenance) -> str | None:
    """Return why the two runs may rightly differ in it. If it does reach the training, a tensor will differ too."""
    if variable.counts_as == TENSOR:
        return "allocated without being filled" if any(map(provenance.is_left_blank, variable.names[-1:])) else None
    if variable.counts_as != VALUE:
        return None
    if not moves:
        return "fixed in set-up"
    origin = provenance.of_names(reversed(variable.names)) if trains_tensors else None
    return (
        {origins.CLOCK: "from the clock", origins.METER: "a reading of the machine"}.get(origin.kind)
        if origin
        else None
    )


@dataclass(frozen=True)
class Divergence:
    """The first operation, or line, whose output differs."""

    kind: str
    file: str
    line: int
    name: str
    variables: list[str]
    """Those that were assigned different values from there on, in order."""
    unaffected: frozenset[str]
    """The names that were only ever given equal values up to there."""


def first_divergence(reference: RankReports, other: RankReports, step: int, names: Sequence[str]) -> Divergence | None:
    """Look in the step for a tensor that differs, or failing that for an assignment to one of the names."""
    pairs = {number: list(_paired(reference, other, number)) for number in other.observations if number <= step}
    differing = [(index, record) for index, (record, is_equal) in enumerate(pairs.get(step, ())) if not is_equal]
    chosen = [pair for pair in differing if pair[1][5]] or [pair for pair in differing if _last(pair[1]) in names]
    if not chosen:
        return None
    index, (kind, file, line, name, *_) = chosen[0]
    pairs[step] = pairs[step][:index]
    lines = [
        (_last(record), is_equal) for records in pairs.values() for record, is_equal in records if record[0] == "line"
    ]
    unaffected = {name for name, _ in lines} - {name for name, is_equal in lines if not is_equal}
    later = [record[3] for place, record in differing if place >= index and record[0] == "line"]
    return Divergence(kind, file, line, name, later, frozenset(unaffected - {*names}))


def _last(record: list[Any]) -> str:
    return str(record[3]).rpartition(".")[2]


def _paired(reference: RankReports, other: RankReports, step: int) -> Iterator[tuple[list[Any], bool]]:
    """Match the nth record of a line with the other run's nth, so that an extra operation shifts nothing else."""
    theirs = dict(_numbered(other, step))
    for key, record in _numbered(reference, step):
        if key in theirs:
            yield record, record[4] == theirs[key][4]


def _numbered(reports: RankReports, step: int) -> Iterator[tuple[tuple[Any, ...], list[Any]]]:
    counts: Counter[tuple[Any, ...]] = Counter()
    for record in reports.observations.get(step, {}).get("oplog", ()):
        counts[tuple(record[:4])] += 1
        yield (*record[:4], counts[tuple(record[:4])]), record

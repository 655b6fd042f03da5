"""Finding the first difference between two runs that matters."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewriter.diagnose.verify import flow
from rewriter.diagnose.verify.state import GENERATOR, TENSOR, VALUE
from rewriter.diagnose.verify.testimony import Leaf, Testimony


@dataclass(frozen=True)
class Variable:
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
    step: int | None = None
    """The first at which something that matters differs."""
    variables: list[Variable] = field(default_factory=list)
    excused: list[Variable] = field(default_factory=list)
    """Those that differ at that step too, and would not have counted alone."""
    harmless: dict[str, str] = field(default_factory=dict)
    """The variables that differed before that and were let pass, with the reason."""


def compare(reference: Testimony, other: Testimony, origins: flow.Flow, ignored: Sequence[str]) -> Comparison:
    result, moving = Comparison(), reference.moving() | other.moving()
    last = next(reversed(list(reference.states())), (0, {}))[1]
    # Where no tensor ever changes, the weights are plain numbers, and a clock that reaches any number may reach them.
    trains_tensors = any(last[key][0] == TENSOR for key in moving & last.keys())
    excuses: dict[str, str | None] = {}
    for step, ours, theirs in _in_step(reference, other):
        differing = {key: one for key, one in _differing(ours, theirs) if not _is_ignored(one, ignored)}
        for key in differing.keys() - excuses.keys():
            excuses[key] = _excuse(differing[key], key in moving, trains_tensors, origins)
        if counted := [variable for key, variable in differing.items() if not excuses[key]]:
            result.step, result.variables = step, sorted(counted, key=lambda one: one.counts_as == GENERATOR)
            result.excused = [variable for key, variable in differing.items() if excuses[key]]
            break
        for key, variable in differing.items():
            name = variable.path if variable.names[:1] in ([], ["self"]) else variable.names[0]
            result.harmless.setdefault(name, excuses[key] or "")
    return result


def _is_ignored(variable: Variable, patterns: Sequence[str]) -> bool:
    """A pattern may fit `a`, `a.b` or `a.b[0]`, for the last of these."""
    heads = [variable.path[: match.start()] for match in re.finditer(r"[.\[]|$", variable.path)]
    return any(head == pattern or fnmatch.fnmatchcase(head, pattern) for pattern in patterns for head in heads)


def _in_step(reference: Testimony, other: Testimony) -> Iterator[tuple[int, dict[str, Leaf], dict[str, Leaf]]]:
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
        is_variable = path.isidentifier() and scope != "global generator"
        if digests[0] != digests[1] and (either := first or second) and (is_variable or None not in digests):
            yield key, Variable(scope, path, either[0], digests, either[2])


def _excuse(variable: Variable, moves: bool, trains_tensors: bool, origins: flow.Flow) -> str | None:
    """Return why the two runs may rightly differ in it. If it does reach the training, a tensor will differ too."""
    if variable.counts_as == TENSOR:
        return "allocated without being filled" if any(map(origins.is_left_blank, variable.names[-1:])) else None
    if variable.counts_as != VALUE:
        return None
    if not moves:
        return "fixed in set-up"
    origin = origins.of_names(reversed(variable.names)) if trains_tensors else None
    return {flow.CLOCK: "from the clock", flow.METER: "a reading of the machine"}.get(origin.kind) if origin else None


@dataclass(frozen=True)
class Parting:
    """The first operation, or line, whose output differs."""

    kind: str
    file: str
    line: int
    name: str
    variables: list[str]
    """Those that were assigned different values from there on, in order."""
    innocent: frozenset[str]
    """The names that were only ever given equal values up to there."""


def first_parting(reference: Testimony, other: Testimony, step: int, names: Sequence[str]) -> Parting | None:
    """Look in the step for a tensor that differs, or failing that for an assignment to one of the names."""
    pairs = {number: list(_paired(reference, other, number)) for number in other.observations if number <= step}
    differing = [(index, mark) for index, (mark, is_equal) in enumerate(pairs.get(step, ())) if not is_equal]
    chosen = [pair for pair in differing if pair[1][5]] or [pair for pair in differing if _last(pair[1]) in names]
    if not chosen:
        return None
    index, (kind, file, line, name, *_) = chosen[0]
    pairs[step] = pairs[step][:index]
    lines = [(_last(mark), is_equal) for marks in pairs.values() for mark, is_equal in marks if mark[0] == "line"]
    innocent = {name for name, _ in lines} - {name for name, is_equal in lines if not is_equal}
    later = [mark[3] for place, mark in differing if place >= index and mark[0] == "line"]
    return Parting(kind, file, line, name, later, frozenset(innocent - {*names}))


def _last(mark: list[Any]) -> str:
    return str(mark[3]).rpartition(".")[2]


def _paired(reference: Testimony, other: Testimony, step: int) -> Iterator[tuple[list[Any], bool]]:
    """Match the nth mark of a line with the other run's nth, so that an extra operation shifts nothing else."""
    theirs = dict(_numbered(other, step))
    for key, mark in _numbered(reference, step):
        if key in theirs:
            yield mark, mark[4] == theirs[key][4]


def _numbered(testimony: Testimony, step: int) -> Iterator[tuple[tuple[Any, ...], list[Any]]]:
    counts: Counter[tuple[Any, ...]] = Counter()
    for mark in testimony.observations.get(step, {}).get("trail", ()):
        counts[tuple(mark[:4])] += 1
        yield (*mark[:4], counts[tuple(mark[:4])]), mark

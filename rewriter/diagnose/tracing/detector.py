"""Telling the training loops from the others, by where the updates happen.

The step loop is the innermost one that goes round between two updates of the same weights. A loop over the
parameters, or over several optimizers, also holds an update, but changes other weights each time round.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from rewriter.diagnose.tracing.libraries import LibraryLoops
from rewriter.diagnose.tracing.marking import TRAINER_METHODS, MarkedSite
from rewriter.diagnose.tracing.results import Loop, Place, Results
from rewriter.diagnose.values import describe
from rewriter.script import stack
from rewriter.script.project import Project

_MOST_WEIGHTS = 20_000
_MOST_SPANS = 10_000


class StepLimitReached(BaseException):
    """Ends the script once the steps that were asked for have been seen, past its `except Exception`."""


@dataclass(eq=False)
class Visit:
    """One entry into a loop."""

    site: MarkedSite
    over: str | None
    began: float
    iteration: int = 0
    has_update: bool = False


Nesting = list[tuple[Visit, int]]
"""The loops around a point of the script, outermost first, each with its iteration."""


@dataclass
class _Weights:
    holder: object  # Held, so that nothing else gets its id.
    last: Nesting
    step_depth: int | None = None
    turn: int = -1
    """The iteration of a trainer in which they were last updated."""


@dataclass
class LoopDetector:
    """Hears of each iteration, update and batch, and works out which loops are training loops."""

    project: Project
    clock: Callable[[], float]
    steps: int | None
    sites: dict[str, list[MarkedSite]] = field(default_factory=dict)
    visits: dict[tuple[str, int], Visit] = field(default_factory=dict)
    _weights: dict[Hashable, _Weights] = field(default_factory=dict)
    _spans: dict[MarkedSite, list[tuple[float, float]]] = field(default_factory=dict)
    _leaders: dict[Visit, _Weights] = field(default_factory=dict)
    _stepping: set[MarkedSite] = field(default_factory=set)
    _updates: dict[tuple[str, int, str], int] = field(default_factory=dict)
    _draws: dict[tuple[str, int, str, frozenset[MarkedSite]], int] = field(default_factory=dict)
    _by_line: dict[tuple[str, int], MarkedSite] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.libraries = LibraryLoops(self.project)

    def add_sites(self, file: str, sites: list[MarkedSite]) -> None:
        self.sites[file] = sorted(sites, key=lambda site: (site.line, site.kind == "call"))
        self._by_line |= {(file, site.line): site for site in sites if site.kind != "call"}

    def enter(self, file: str, line: int, iterable: Any) -> Visit:
        if earlier := self.visits.get((file, line)):
            self._close(earlier)  # It was left by `break`.
        site = self._by_line.get((file, line)) or MarkedSite(file, line, line, "for", "")
        visit = self.visits[file, line] = Visit(site, None if iterable is None else _describe(iterable), self.clock())
        return visit

    def turn(self, visit: Visit) -> None:
        """An iteration is over."""
        visit.iteration += 1
        had_update = visit.has_update
        self._close(visit)
        if had_update and self.steps and len(self._spans[visit.site]) >= self.steps and visit.site in self._stepping:
            raise StepLimitReached

    def _close(self, visit: Visit) -> None:
        now = self.clock()
        if visit.has_update:
            spans = self._spans.setdefault(visit.site, [])
            if len(spans) < max(_MOST_SPANS, self.steps or 0):
                spans.append((visit.began, now))
        visit.began, visit.has_update = now, False

    def updated(self, holder: object, what: str, part: Hashable = None) -> None:
        place, nesting = self._look_around()
        if place is None:
            return
        self._updates[(*place, what)] = self._updates.get((*place, what), 0) + 1
        for visit, _ in nesting:
            visit.has_update = True
        # A number is a new object after each update, so only the line can stand for it.
        owner = place if holder is None or isinstance(holder, int | float) or _is_scalar(holder) else id(holder)
        key = (owner, part, tuple(visit.site for visit, _ in nesting))
        weights = self._weights.get(key)
        if weights is None and len(self._weights) < _MOST_WEIGHTS:
            weights = self._weights[key] = _Weights(holder, nesting)
        elif weights is not None:
            self._compare(weights, nesting)
        turns = self.libraries.updated(key)
        if weights and nesting and nesting[-1][0].site.kind == "call":
            self._step_of_trainer(nesting[-1][0], weights)
        elif self.steps and turns >= self.steps and not self._stepping:
            raise StepLimitReached

    def _compare(self, weights: _Weights, nesting: Nesting) -> None:
        for depth, (before, now) in enumerate(zip(weights.last, nesting, strict=True)):
            if before != now:
                if before[0] is now[0]:
                    weights.step_depth = max(depth, weights.step_depth or 0)
                    self._stepping.add(nesting[weights.step_depth][0].site)
                break
        weights.last = nesting

    def _step_of_trainer(self, visit: Visit, weights: _Weights) -> None:
        """A trainer's loop has no mark, so each update by one of its optimizers, the leader, counts as a turn."""
        weights.step_depth = len(weights.last) - 1
        self._stepping.add(visit.site)
        leader = self._leaders.get(visit, weights)
        if leader is weights or leader.last[:-1] != weights.last[:-1] or weights.turn == visit.iteration:
            self._leaders[visit] = weights
            self.turn(visit)
        weights.turn = visit.iteration

    def drew(self, loader: str) -> None:
        place, nesting = self._look_around()
        if place is not None:
            key = (*place, loader, frozenset(visit.site for visit, _ in nesting))
            self._draws[key] = self._draws.get(key, 0) + 1

    def _look_around(self) -> tuple[tuple[str, int] | None, Nesting]:
        """Return the user's innermost line, and the loops around it."""
        place, nesting, in_trainer = None, Nesting(), False
        for frame in stack.frames():
            file, line = frame.f_code.co_filename, frame.f_lineno
            if self.project.owns(file):
                place = place or (file, line)
                around = [site for site in self.sites.get(file, ()) if site.line <= line <= site.last_line]
                calls = [site for site in around if site.kind == "call"]
                if in_trainer and calls:
                    nesting = [self._trainer_at(calls[-1])]  # The trainer calls whatever loops we have met so far.
                visits = [self.visits.get((file, site.line)) for site in around if site.kind != "call"]
                nesting = [(visit, visit.iteration) for visit in visits if visit] + nesting
                in_trainer = False
            elif frame.f_code.co_name in TRAINER_METHODS:
                in_trainer = True
        return place, nesting

    def _trainer_at(self, site: MarkedSite) -> tuple[Visit, int]:
        visit = self.visits.setdefault((site.file, -site.line), Visit(site, None, self.clock()))
        return visit, visit.iteration

    def report(self, trace: Results) -> None:
        for visit in list(self.visits.values()):
            self._close(visit)
        everything = list(self._weights.values())
        found = [(one.last, one.step_depth) for one in everything if one.step_depth is not None]
        # If no weights were updated twice, the innermost loop is the best guess.
        found = found or [(one.last, len(one.last) - 1) for one in everything[:1]]
        loops: dict[MarkedSite, Loop] = {}
        for nesting, step_depth in found:
            for depth, (visit, _) in enumerate(nesting[: step_depth + 1]):
                site = visit.site
                new = Loop(site.file, site.line, site.kind, site.code, "epoch", visit.over, self._spans.get(site, []))
                loops.setdefault(site, new)
                if depth == step_depth:
                    loops[site].role = "step"
        trace.loops = list(loops.values())
        trace.functions = self.libraries.found(has_updates=bool(self._updates))
        trace.updates = [Place(*key, count) for key, count in list(self._updates.items())]
        steps = {site for site, loop in loops.items() if loop.role == "step"}
        trace.loaders = [Place(*key[:3], count) for key, count in list(self._draws.items()) if key[3] & steps]


def _is_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and value.ndim == 0


def _describe(iterable: Any) -> str:
    if type(iterable) in (list, tuple):
        return f"{type(iterable).__name__} of {len(iterable)}"
    return f"generator {iterable.__name__}" if type(iterable).__name__ == "generator" else describe(iterable, 2)

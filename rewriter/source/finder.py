"""From signs of training, to the loops that repeat them and the loops around those."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from rewriter.script.wrapping import Wrappable, kind_of
from rewriter.source import sweeps
from rewriter.source.graph import Edge, Graph
from rewriter.source.scopes import Event, Guard, Loop, Scope
from rewriter.source.signs import Sign
from rewriter.source.sites import Site, wrappables
from rewriter.source.words import last_name, quote

_ESTIMATORS = {"library-loop", "boosting-round"}
"""Where these rules find all the training, a call such as `XGBClassifier().fit` is training too, and not set-up."""


@dataclass(frozen=True)
class Evidence:
    """One reason for taking a loop for a training loop, as `scan` shows it."""

    rule: str
    text: str
    file: Path
    line: int
    through: tuple[str, ...] = ()  # the functions between the loop and that line


@dataclass(frozen=True)
class Finding:
    """A training loop or a call of a trainer, and the evidence for it."""

    file: Path
    site: Site
    role: Literal["step", "outer", "trainer"]
    evidence: Evidence
    obstacle: str | None = None  # why it is not wrapped


@dataclass(frozen=True)
class _Fact:
    """An update, or a whole training loop, on its way out through the loops and callers around it."""

    evidence: Evidence
    is_loop: bool
    hidden_by: str | None = None


class _Lead(NamedTuple):
    """A fact, and the place at which it happens."""

    fact: _Fact
    scope: Scope
    loop: Loop | None
    guards: tuple[Guard, ...] = ()
    changed: ast.expr | None = None


def _lead(fact: _Fact, scope: Scope, event: Event, changed: ast.expr | None = None) -> _Lead:
    if changed is None and isinstance(event.node, ast.Call) and isinstance(event.node.func, ast.Attribute):
        changed = event.node.func.value
    return _Lead(fact, scope, event.loop, event.guards, changed)


class Finder:
    """Carries each sign of training outwards, through the loops and calls around it."""

    def __init__(
        self, graph: Graph, named: Sequence[tuple[Scope, Wrappable]] = (), functions: Sequence[str] = ()
    ) -> None:
        """The user has `named` some of the project's loops and calls, and some `functions` of installed libraries."""
        self._graph, self._named = graph, [*named, *_calls_into(functions, graph)]
        self._callers: dict[Scope, list[tuple[Scope, Edge]]] = defaultdict(list)
        for scope, body in graph.bodies.items():
            for edge in body.edges:
                self._callers[edge.callee].append((scope, edge))
        self._traced = self._traced_functions()
        self._indexes: dict[Scope, dict[Wrappable, int]] = {}

    def findings(self) -> list[Finding]:
        found = self._find(is_last_resort=False) or self._find(is_last_resort=True)
        return sorted(found, key=lambda one: (one.file != self._graph.roots[0].path, one.file, one.site.index))

    def _find(self, *, is_last_resort: bool) -> list[Finding]:
        trainers: dict[ast.Call, Finding] = {}
        loops: dict[Loop, _Fact] = {}
        leads = []
        signs = list(self._signs())
        strong = {sign.rule for _, _, sign in signs if not sign.is_weak}
        for scope, event, sign in signs:
            if sign.is_weak and not is_last_resort and not (strong and {sign.rule, *strong} <= _ESTIMATORS):
                continue
            evidence = Evidence(sign.rule, quote(event.node), scope.path, event.node.lineno)
            fact = _Fact(evidence, bool(sign.trainer), sign.obstacle if sign.hides_state else None)
            leads.append(_lead(fact, scope, event, sign.changed))
            if sign.trainer and isinstance(event.node, ast.Call) and event.node not in trainers:
                in_string = "it stands inside an f-string; give it a line of its own" if event.in_f_string else None
                trainers[event.node] = self._finding(scope, event.node, "trainer", evidence, sign.obstacle or in_string)
        for scope, node in self._named:
            for loop in (loop for loop in scope.loops if loop.node is node):
                loops[loop] = _Fact(Evidence("named", "given with --loop", scope.path, node.lineno), is_loop=False)
                leads.append(_Lead(replace(loops[loop], is_loop=True), scope, loop.parent))

        seen = set()
        for lead in leads:
            fact = self._climb(lead, loops, is_last_resort)
            if (key := (lead.scope, lead.guards, fact.is_loop, fact.hidden_by)) in seen:
                continue
            seen.add(key)
            fact = replace(fact, evidence=replace(fact.evidence, through=(lead.scope.name, *fact.evidence.through)))
            for caller, edge in self._callers[lead.scope]:
                if not edge.encloses or _is_switched_off(lead.guards, edge):
                    continue
                leads.append(_lead(fact, caller, edge.event))
                call = edge.event.node
                if is_last_resort and isinstance(call, ast.Call) and last_name(call.func) in ("scan", "fori_loop"):
                    obstacle = "the loop is compiled, so Python never sees its steps"
                    trainers[call] = self._finding(caller, call, "trainer", fact.evidence, obstacle)
        return list(trainers.values()) + [
            self._finding(loop.scope, loop.node, "outer" if fact.is_loop else "step", fact.evidence, fact.hidden_by)
            for loop, fact in loops.items()
        ]

    @staticmethod
    def _climb(lead: _Lead, loops: dict[Loop, _Fact], is_last_resort: bool) -> _Fact:
        """Mark the loops around a place, and return what its function amounts to."""
        fact, loop = lead.fact, lead.loop
        while loop:
            is_only_hope = is_last_resort and not loop.parent and not loop.scope.parent
            if fact.is_loop or not (
                sweeps.names_parts(loop) or (sweeps.picks_part(loop, lead.changed) and not is_only_hope)
            ):
                known = loops.get(loop, fact)
                best = fact if known.is_loop and not fact.is_loop else known
                loops[loop] = replace(best, hidden_by=known.hidden_by or fact.hidden_by)
                fact = replace(fact, is_loop=True)
            loop = loop.parent
        return fact

    def _signs(self) -> Iterable[tuple[Scope, Event, Sign]]:
        named = {node for _, node in self._named}
        for scope, body in self._graph.bodies.items():
            for event, sign in body.signs:
                if not (sign.lacks_adapter and event.node in named):
                    yield scope, event, sign
        for scope, node in self._named:
            for event in scope.events:
                if event.node is node:
                    yield scope, event, Sign(trainer="named", rule="named")

    def _traced_functions(self) -> dict[Scope, str]:
        """Return the functions that run only while a compiler traces them."""
        graph = self._graph
        plain = [scope for scope in graph.bodies if not self._callers[scope] and scope not in graph.compiled]
        is_plain = set(plain)
        for scope in plain:
            for edge in graph.bodies[scope].edges:
                if edge.callee not in is_plain and edge.callee not in graph.compiled:
                    is_plain.add(edge.callee)
                    plain.append(edge.callee)
        traced = {scope: compiler for scope, compiler in graph.compiled.items() if scope in graph.bodies}
        pending = list(traced)
        for scope in pending:
            for edge in graph.bodies[scope].edges:
                if edge.callee not in is_plain and edge.callee not in traced:
                    traced[edge.callee] = traced[scope]
                    pending.append(edge.callee)
        return traced

    def _obstacle(self, scope: Scope) -> str | None:
        if scope in self._traced:
            return f"it runs inside {self._traced[scope]}"
        if isinstance(scope.node, ast.AsyncFunctionDef):
            return f"{scope.name} is a coroutine"
        return f"{scope.name} is a generator" if scope.is_generator else None

    def _finding(
        self,
        scope: Scope,
        node: Wrappable,
        role: Literal["step", "outer", "trainer"],
        evidence: Evidence,
        obstacle: str | None,
    ) -> Finding:
        module = scope.module
        if module not in self._indexes:
            self._indexes[module] = {one: index for index, one in enumerate(wrappables(module.node))}
        site = Site(kind_of(node), node.lineno, self._indexes[module][node])
        return Finding(scope.path, site, role, evidence, obstacle or self._obstacle(scope))


def _calls_into(functions: Sequence[str], graph: Graph) -> Iterable[tuple[Scope, Wrappable]]:
    """Yield the calls that seem to lead to these functions, so that the loops around them are wrapped too."""
    wanted = {(parts[0], parts[-1]) for parts in (name.replace(":", ".").split(".") for name in functions)}
    for scope, body in graph.bodies.items() if wanted else ():
        trainers = {event.node for event, sign in body.signs if sign.lacks_adapter}
        for call in (event.node for event in scope.events if isinstance(event.node, ast.Call)):
            packages = {origin.partition(".")[0] for origin in graph.values.origins(call.func, scope)}
            if call in trainers:
                leads_there = not packages or any(package in packages for package, _ in wanted)
            else:
                leads_there = any((package, last_name(call.func)) in wanted for package in packages)
            if leads_there:
                yield scope, call


def _is_switched_off(guards: tuple[Guard, ...], edge: Edge) -> bool:
    """Whether this call's arguments rule a statement out, as `step(batch, train=False)` does."""
    constants = dict(edge.constants)
    return any(
        name in constants and (not constants[name] if wanted is ... else constants[name] != wanted)
        for name, wanted in guards
    )

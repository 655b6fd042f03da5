"""What a rule is given, and what it answers."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from rewriter.source.scopes import Event, Scope
from rewriter.source.values import Values


@dataclass(frozen=True)
class Sign:
    """One update of the weights or, with `trainer`, a call that holds a whole training loop."""

    changed: ast.expr | None = None  # the weights or the optimizer
    trainer: str | None = None
    obstacle: str | None = None  # why the runtime cannot resume inside it
    lacks_adapter: bool = False  # that is the obstacle, so `--loop` overrides it: a plug-in may have one
    hides_state: bool = False  # nor around it: the weights are out of a checkpoint's reach
    is_weak: bool = False  # counts only in a script that shows no other training
    is_whole: bool = True  # there is no need to look into what it calls
    rule: str = ""


@dataclass(frozen=True)
class Context:
    """The call or assignment that a rule is asked about, and its surroundings."""

    event: Event
    scope: Scope
    values: Values
    is_own: bool  # the call runs a function of the project's

    def origins(self, node: ast.expr) -> list[str]:
        return self.values.origins(node, self.scope)

    def imports(self, *libraries: str) -> bool:
        return not self.values.modules.libraries.isdisjoint(libraries)

    def mentions(self, name: re.Pattern[str]) -> bool:
        return any(map(name.fullmatch, self.values.modules.names))


Rule = Callable[[Context], Sign | None]
RULES: dict[str, Rule] = {}
_FALLBACKS: list[str] = []


def rule(name: str, *, is_fallback: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES[name] = function
        if is_fallback:
            _FALLBACKS.append(name)
        for last in _FALLBACKS:
            RULES[last] = RULES.pop(last)
        return function

    return register


def read_sign(context: Context) -> Sign | None:
    for name, function in RULES.items():
        if sign := function(context):
            return replace(sign, rule=name)
    return None

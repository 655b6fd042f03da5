"""What one walk leaves for the next about an object that it found unchanged, such as a model's layer."""

from __future__ import annotations

import operator
from typing import Any

from rewriter.state.baseline import EMPTY_WHEN_FALSE, Node
from rewriter.state.handler import Parts

_FEWEST_EMPTY = 4


class Plan:
    """Compares the parts by identity in one call, and takes the empty containers among them in another."""

    __slots__ = ("_empty", "_keys", "_values", "others", "seen")

    def __init__(self, node: Node, empty: dict[Any, Node]) -> None:
        values = node.values()
        self._keys, self._values = list(values), list(values.values())
        self._empty = [part.get() for part in empty.values()]
        self.seen = {id(part.get()): (part, part.get()) for part in empty.values()}
        """The entries of `Difference.seen` for the empty containers."""
        self.others = [(key, part) for key, part in node.parts.items() if type(part) is Node and key not in empty]
        """The parts that have yet to be walked."""

    def holds(self, parts: Parts) -> bool:
        """Tell whether these are the baseline's very parts, and the empty ones are still so."""
        is_same = list(parts) == self._keys and all(map(operator.is_, parts.values(), self._values))
        return is_same and not any(self._empty)


def plan_for(node: Node) -> Plan | None:
    """Return a plan if it would save time. It holds the parts, so none may be one that we must not keep alive."""
    children = {key: part for key, part in node.parts.items() if type(part) is Node}
    empty = {key: part for key, part in children.items() if _was_empty(part)}
    if len(empty) < _FEWEST_EMPTY or not node.handler.ordered or any(part.handler.weak for part in children.values()):
        return None
    return Plan(node, empty)


def _was_empty(node: Node) -> bool:
    return node.cls in EMPTY_WHEN_FALSE and not (node.parts or node.fingerprint or node.graph or node.is_member)

"""Look into a traced function."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def definitions(function: Any) -> list[Any]:
    """Return the definition of a concrete function, and of each one that it calls."""
    # A graph's own table is the only list of what it calls that needs no copy of the graph.
    called = {each.name: each.cached_definition for each in function.graph._functions.values()}
    return [function.function_def, *called.values()]


def operations(function: Any) -> Iterator[tuple[str, Any]]:
    for definition in definitions(function):
        for node in definition.node_def:
            yield node.op, node

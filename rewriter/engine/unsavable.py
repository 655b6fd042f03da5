"""Decide what to do about the objects that a snapshot could not save: replay them, let them go, or name them."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from rewriter import debug
from rewriter.engine import variables
from rewriter.engine.loops import Loop, LoopStack
from rewriter.identity.run import digest
from rewriter.process import Process
from rewriter.state.baseline import Node
from rewriter.state.handler import Unsavable
from rewriter.state.registry import HandlerRegistry

ITERATOR = "@iterator"
"""The root that holds a `for` loop's own iterator."""


class Reviewer:
    """Goes through what each snapshot left out, and remembers what it has warned of."""

    def __init__(self, process: Process, loops: LoopStack) -> None:
        self._process, self._loops = process, loops
        self._reviewed: set[object] = set()

    def review(self, loop: Loop, problems: list[tuple[Node, Any, str]]) -> str | None:
        """Warn, once, of what is lost. If the loop's iterator must be replayed, return `evidence` of its place."""
        if not problems:
            return None
        handlers = self._process.handlers
        own = driven(handlers, loop)
        outer = {key for other in self._loops.active if other is not loop for key in driven(handlers, other)}
        frames = [each.frame for each in self._loops.active]
        for node, obj, reason in problems:
            if type(obj) is types.GeneratorType and obj.gi_frame in frames:  # A library's loop, whose frame is a root.
                continue
            variable = node.lineage()[0]
            topic = (variable.key, type(obj), reason)
            if id(obj) in own or id(obj) in outer or topic in self._reviewed:
                continue
            self._reviewed.add(topic)
            if holder := self._other_holder(loop, obj) if self._is_scratch(variable) else node:
                self._process.warn(
                    "unsaved", f"{self._describe(loop, holder)} cannot be saved: {reason}; a resume may not be exact"
                )
            else:
                debug.log(f"`{node.path()}` cannot be saved, but each iteration assigns it anew: {reason}")
        return evidence(handlers, loop) if any(id(obj) in own for _, obj, _ in problems) else None

    def _is_scratch(self, variable: Node) -> bool:
        project = self._process.project
        file, scope = variables.scope_of(project, variable.parent and variable.parent.get())
        lines = [each.line for each in self._loops.active if each.frame.f_code.co_filename == file]
        return variables.is_scratch(scope, str(variable.key), lines)

    def _other_holder(self, loop: Loop, wanted: Any) -> Node | None:
        """Find a way to an object that does not go through a variable which is assigned anew in each iteration."""
        handlers = self._process.handlers
        assert loop.baseline

        def children(holder: Node) -> Iterator[Node]:
            for key, part in _parts(handlers, holder.get()).items() if holder.parent else loop.roots.items():
                if id(part) not in seen and (handler := handlers.of(part)):
                    child = Node(part, handler, holder, key)
                    if not (
                        holder.parent and holder.is_scope() and (not isinstance(key, str) or self._is_scratch(child))
                    ):
                        seen[id(part)] = child
                        yield child

        seen: dict[int, Node] = {}
        waiting = deque([loop.baseline.root])
        while waiting and id(wanted) not in seen:
            waiting += children(waiting.popleft())
        return seen.get(id(wanted))

    def _describe(self, loop: Loop, node: Node) -> str:
        project, variable = self._process.project, node.lineage()[0]
        file, scope = variables.scope_of(project, variable.parent and variable.parent.get())
        line = variables.line_of(scope, str(variable.key))
        place = f"{project.relative(file)}:{line}" if line else f"{loop.file}:{loop.line}"
        return f"`{node.path().removeprefix('@')}` at {place}"


def driven(handlers: HandlerRegistry, loop: Loop) -> dict[int, Any]:
    """Return, by id, the iterators that move when the loop's own does."""
    return sources(handlers, loop.roots.get(ITERATOR))


def sources(handlers: HandlerRegistry, iterator: Any) -> dict[int, Any]:
    """Follow iterators to the iterators that they hold, directly or through one other object."""
    found: dict[int, Any] = {}
    waiting = deque([iterator] if _is_iterator(iterator) else [])
    while waiting:
        obj = waiting.popleft()
        if id(obj) not in found:
            found[id(obj)] = obj
            for part in _parts(handlers, obj).values():
                part = part.cell_contents if type(part) is types.CellType and _parts(handlers, part) else part
                is_small = not isinstance(part, (list, tuple, dict)) or len(part) < 100
                inner = [part] if _is_iterator(part) else _parts(handlers, part).values() if is_small else ()
                waiting += filter(_is_iterator, inner)
    return found


def evidence(handlers: HandlerRegistry, loop: Loop) -> str:
    """Digest the last item of a loop whose iterator cannot be saved, so that a replay can be checked against it.

    A type handler may know that item. For a generator, the strings in its variables stand for it.
    """
    iterators = driven(handlers, loop).values()
    generators = [obj for obj in iterators if type(obj) is types.GeneratorType]
    texts = [part for obj in generators for part in _parts(handlers, obj).values() if type(part) in (str, bytes)]
    texts += filter(None, (handler.last_item(obj) for obj in iterators if (handler := handlers.of(obj))))
    return str(digest(repr(texts)))


def _is_iterator(obj: Any) -> bool:
    return hasattr(type(obj), "__next__")


def _parts(handlers: HandlerRegistry, obj: Any) -> dict[Any, Any]:
    handler = handlers.of(obj)
    with debug.suppress(Unsavable):
        return handler.read(obj) if handler else {}
    return {}

"""The state at the entry to a loop: every mutable object, named by the path that reaches it, and its parts."""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import xxhash

from rewriter import collector, debug
from rewriter.state import fingerprints
from rewriter.state.builtin.code import Scope
from rewriter.state.chunking import AtEntry
from rewriter.state.context import StateContext
from rewriter.state.copying import digest_all
from rewriter.state.graphs import finding
from rewriter.state.graphs.graph import Graph
from rewriter.state.handler import Memory, Parts, TypeHandler, Unsavable

UNNAMED = object()
"""Stands among a node's parts for an object that no path leads to for sure, such as a member of a set."""

EMPTY_WHEN_FALSE = frozenset({dict, OrderedDict, list})
"""Most of a model's objects are its layers' empty tables of hooks."""

MEMBER = "member"
"""With a position, the key of a graph's member under the node of its container."""

CHANGING = ""
"""The digest of memory that was seen to change. It is copied from then on without being hashed."""


def is_address(value: Any) -> bool:
    """Tell whether a key or a value may be the `id` of an object, which is another in each process."""
    return type(value) is int and value > 1 << 32


def may_be_id(value: Any) -> bool:
    """A closer test than `is_address`, which most large numbers of other kinds fail: objects are aligned."""
    return is_address(value) and not value % 8


def read(handler: TypeHandler, obj: Any, retries: int = 20) -> Parts:
    """Return an object's parts, although another thread may be adding to it."""
    try:
        return handler.read(obj)
    except RuntimeError as error:  # "Changed size during iteration" has no class of its own.
        if not retries or type(error) is not RuntimeError or handler.runs_user_code:
            raise
        debug.swallowed()
    return read(handler, obj, retries - 1)


class Node:
    """An object's place in the graph. Among `parts`, another mutable object is given as its node."""

    __slots__ = (
        "_ref",
        "_strong",
        "cls",
        "digest",
        "fingerprint",
        "fixed",
        "graph",
        "handler",
        "is_member",
        "is_shared",
        "key",
        "parent",
        "parts",
    )

    def __init__(self, obj: Any, handler: TypeHandler, parent: Node | None, key: Any, weak: bool = False) -> None:
        self._strong: Any = None if weak else obj
        self._ref: weakref.ref[Any] | None = weakref.ref(obj) if weak else None
        self.cls, self.handler, self.parent, self.key = type(obj), handler, parent, key
        self.parts: Parts = {}
        self.fixed: object = None
        self.fingerprint: fingerprints.Fingerprint | None = None
        """For a large container of plain data, in the place of `parts`."""
        self.graph: Graph | None = None
        """For a large container of objects. `parts` then has only the graph's outsiders."""
        self.is_member = False
        """The object is compared by its graph, so this node only names it."""
        self.digest: str | None = None
        """For memory: the hash of its bytes, or `CHANGING`."""
        self.is_shared = False
        """More than one path leads here."""

    def get(self) -> Any:
        return self._strong if self._ref is None else self._ref()

    def replace(self, obj: Any) -> None:
        self._strong, self._ref = obj, None

    def become_member(self, holder: Node, graph: Graph, position: int) -> None:
        """Leave the object to a graph, whose container has the node `holder`."""
        obj, _, self.handler = graph.member(position)
        self.replace(obj)
        self.parent, self.key, self.is_member, self.is_shared = holder, (MEMBER, position), True, False

    def values(self) -> Parts:
        """Return the parts that the object had in the baseline."""
        parts = self.parts.items()
        return {key: part.get() if type(part) is Node else part for key, part in parts if part is not UNNAMED}

    def holds_instances(self) -> bool:
        """Tell whether this is a graph of more than plain data."""
        return self.graph is not None and not self.graph.is_data

    def is_scope(self) -> bool:
        return isinstance(self.handler, Scope)

    def lineage(self) -> list[Node]:
        """Return the nodes from the variable, or the root, down to this one."""
        nodes = [self]
        parent = self.parent
        while parent is not None and not isinstance(parent.handler, Scope):
            nodes.append(parent)
            parent = parent.parent
        return nodes[::-1]

    def path(self) -> str:
        """Spell the way to the object much as the user would."""
        first, *rest = self.lineage()
        steps = (step_to(node.parent, node.key) for node in rest[:12])
        return f"{first.key}{''.join(steps)}{'...' * (len(rest) > 12)}"


def outermost_models(nodes: Iterable[Node]) -> list[Node]:
    """Return those of the nodes that are models, and not part of another."""
    models = {node: None for node in nodes if type(node.handler).weights is not TypeHandler.weights}
    return [node for node in models if models.keys().isdisjoint(node.lineage()[:-1])]


def step_to(holder: Node | None, key: Any) -> str:
    if isinstance(key, bytes):
        return f".{key.decode()}"
    if isinstance(key, str) and not (holder and issubclass(holder.cls, dict)):
        return "" if key.startswith("@") else f".{key}"
    return f"[{key[1] if isinstance(key, tuple) else key!r}]"


Description = dict[str, dict[int, Any]]
"""How another process can recognise a baseline's objects. `matching` makes it, and says what it holds."""


class Baseline:
    """The objects that `roots` lead to, as they are now. `outer` is an earlier baseline whose work may be reused."""

    def __init__(self, context: StateContext, roots: dict[str, Any], outer: Baseline | None = None) -> None:
        self.context, self.roots = context, roots
        self.has_graphs = True
        self._begin(outer)

    def do_without_graphs(self) -> None:
        """Walk again as for a state before version 4, whose paths lead through every object."""
        self.has_graphs = False
        if self._has_large_objects:
            self._begin(None)

    def _begin(self, outer: Baseline | None) -> None:
        self.nodes: dict[int, Node] = {}
        self.graphs = finding.Graphs()
        self._has_large_objects = False
        self.memories: list[Node] = []
        self.chunks: dict[Node, AtEntry] = {}
        """For large memories, what `chunk_entry.note_chunks` found."""
        self.settings: list[str] = []
        self.description: Description | None = None
        self.long_lists: dict[Node, bool] = {}
        """The lists that are too long to describe as a rule, and whether the description has them all the same."""
        self._entry_digests: dict[Node, str | None] | None = None
        self.plans: dict[Node, Any] = {}
        """Each node's `plans.Plan` or None, once a walk has found it unchanged."""
        self._visible: dict[Node, str] = {}
        self.root = Node(self.roots, _ROOTS, None, "")
        with collector.paused():
            self._walk(outer)

    def node_of(self, obj: Any) -> Node | None:
        node = self.nodes.get(id(obj))
        return node if node is not None and node.get() is obj else None

    def member(self, graph: Graph, position: int) -> Node:
        """Return a node that names a graph's member."""
        obj, cls, handler = graph.member(position)
        node = self.nodes.get(id(obj))
        if node is None or not node.is_member or node.get() is not obj:
            node = Node(obj, handler, self.graphs.nodes[graph], (MEMBER, position))
            node.cls, node.is_member = cls, True
        return node

    def fingerprint(self) -> None:
        """Give all memory a digest. A known one is trusted here; it is checked by each capture, and by a restore."""
        digests = self.context.digests
        unknown = []
        for node, obj, handler in self.live_memories():
            if node.digest is None:
                node.digest = digests.get(obj)
            if node.digest is None:
                unknown.append((node, obj, handler))
        if unknown:
            self.context.handlers.wait_for_devices()
        for (node, obj, _), digest in zip(unknown, digest_all([each[1:] for each in unknown]), strict=True):
            node.digest = digest
            digests.set(obj, digest)

    def keep_entry_digests(self) -> dict[Node, str | None]:
        """Return the memories' digests as they were at the first call. A capture or a restore replaces the nodes'."""
        if self._entry_digests is None:
            self._entry_digests = {node: node.digest for node in self.memories}
        return self._entry_digests

    @functools.cached_property
    def runs_user_code(self) -> bool:
        """Comparing these objects with their present state may call the user's code."""
        pairs = {(id(node.handler), node.cls): node.handler for node in self.nodes.values()}
        return any(self.context.handlers.runs_user_code(handler, cls) for (_, cls), handler in pairs.items())

    def visible_digests(self, memories: Iterable[Node]) -> dict[Node, str]:
        """For each unchanged memory that its arrays show only in part, hash that part.

        The rest of a storage may hold whatever the allocator had, and so differ between processes.
        """
        known, memories = self._visible, list(memories)
        unknown = [node for node in memories if node not in known]
        known.update(dict.fromkeys(unknown, ""))
        if doubtful := {node for node in unknown if node.parent and not _is_covered(node, [node.parent])}:
            holders = defaultdict(list)
            for holder in (self.root, *self.nodes.values()):
                for part in holder.parts.values():
                    if type(part) is Node and part in doubtful:
                        holders[part].append(holder)
            for node, arrays in holders.items():
                if not _is_covered(node, arrays):
                    each = sorted({array.handler.visible_digest(array.values()) for array in arrays})
                    known[node] = xxhash.xxh3_128_hexdigest("".join(each).encode())
        return {node: known[node] for node in memories if known[node]}

    def is_plainly_covered(self, memory: Node) -> bool:
        """Tell whether the array by which a memory was reached shows every byte of it."""
        return memory.parent is None or _is_covered(memory, [memory.parent])

    def live_memories(self) -> Iterator[tuple[Node, Any, Memory]]:
        for node in self.memories:
            if (obj := node.get()) is not None:
                yield node, obj, node.handler  # type: ignore[misc]

    def rename(self) -> None:
        """Give each node its shortest path again, after parts have been moved."""
        self.plans.clear()
        seen, waiting = {self.root}, [self.root]
        for node in waiting:
            for key, part in node.parts.items():
                is_named = (node.handler.ordered or type(key) is bytes) and not is_address(key)
                if is_named and type(part) is Node and part not in seen and not part.is_member:
                    part.parent, part.key = node, key
                    seen.add(part)
                    waiting.append(part)

    def _walk(self, outer: Baseline | None) -> None:
        nodes, handler_of, plain = self.nodes, self.context.handlers.of, self.context.handlers.plain
        waiting = deque([(self.root, self.roots)])
        alive = []  # What `read` made on the spot must not die, and lend its id to another, before the walk ends.
        by_address: deque[tuple[Node, Any, Any, TypeHandler]] = deque()
        finder = finding.Finder(self.context.handlers, self.graphs, nodes)

        def add(holder: Node, key: Any, value: Any, handler: TypeHandler) -> Node:
            child = nodes[id(value)] = Node(value, handler, holder, key, handler.weak)
            waiting.append((child, value))
            alive.append(value)
            return child

        while waiting or by_address:
            if not waiting:  # A key that is an `id` names an object only if nothing else does.
                node, key, value, handler = by_address.popleft()
                node.parts[key] = nodes.get(id(value)) or add(node, key, value, handler)
                node.parts[key].is_shared = True
                continue
            node, obj = waiting.popleft()
            if id(obj) in finder.index:  # Its parts may or may not be in that index, so the walk must not come to them.
                graph, position = self.graphs.locate(finder.index[id(obj)])
                node.become_member(self.graphs.nodes[graph], graph, position)
                continue
            handler = node.handler
            if isinstance(handler, Memory):
                self.memories.append(node)
            if node.cls in EMPTY_WHEN_FALSE and not obj:
                continue
            if node.cls in fingerprints.CLASSES and len(obj) >= fingerprints.SMALLEST:
                self._take_whole(node, obj, finder, outer)
                if node.fingerprint:
                    continue
            try:
                parts = node.parts = node.graph.named_outsiders() if node.graph else read(handler, obj)
                node.fixed = handler.fixed(obj)
            except Unsavable:
                debug.swallowed()
                node.parts = {}
                continue
            if (settings := handler.settings(obj)) is not None:
                self.settings.append(settings)
            for key, value in parts.items():
                if type(value) in plain:
                    continue
                child = nodes.get(id(value))
                if child is None:
                    found = handler_of(value)
                    if found is None:
                        continue
                    if not handler.ordered and type(key) is not bytes:
                        parts[key] = UNNAMED
                        continue
                    if type(key) is int and is_address(key):
                        by_address.append((node, key, value, found))
                        continue
                    child = add(node, key, value, found)
                else:
                    child.is_shared = not child.is_member
                parts[key] = child

    def _take_whole(self, node: Node, container: Any, finder: finding.Finder, outer: Baseline | None) -> None:
        """Give a large container a fingerprint or a graph, if either suits it."""
        earlier = outer.node_of(container) if outer else None
        if earlier and earlier.fingerprint and earlier.fingerprint.items and earlier.fingerprint.matches(container):
            node.fingerprint = earlier.fingerprint
            return
        if not self.has_graphs or node.cls not in finding.CLASSES:
            node.fingerprint = fingerprints.take(container)
            return
        taken = fingerprints.take(container) if fingerprints.begins_immutable(container) else None
        if taken and taken.items is not None:
            node.fingerprint = taken
            return
        self._has_large_objects = True
        if not (node.cls is dict and all(map(may_be_id, list(islice(container, 16))))):
            graph = earlier.graph if outer and earlier and earlier.graph not in outer.graphs.stale else None
            node.graph = finder.take(node, graph)


def _is_covered(memory: Node, holders: list[Node]) -> bool:
    """Tell whether every byte can be seen. Whatever holds the memory and is no array sees all of it."""
    spans = []
    for holder in holders:
        if (span := holder.handler.visible_span(holder.parts)) is None:
            return True
        spans.append(span)
    end = 0
    for start, size in sorted(spans):
        if start <= end:
            end = max(end, start + size)
    obj = memory.get()
    return obj is None or not isinstance(memory.handler, Memory) or end >= memory.handler.size(obj)


class _Roots(Scope):
    def read(self, obj: Any) -> Parts:
        return dict(obj)

    def write(self, obj: Any, parts: Parts) -> None:
        obj.update(parts)


_ROOTS = _Roots()

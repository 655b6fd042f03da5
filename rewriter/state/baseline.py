"""The state at the entry to a loop: every mutable object, named by the path that reaches it, and its parts."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rewriter import debug
from rewriter.state import bulk
from rewriter.state.code import Scope
from rewriter.state.handler import Memory, Parts, TypeHandler, Unsavable
from rewriter.state.threads import digest_all

if TYPE_CHECKING:
    from rewriter.process import Process
    from rewriter.state.matching import Matching

UNNAMED = object()
"""Stands among a node's parts for an object that no path leads to for sure, such as a member of a set."""

EMPTY_WHEN_FALSE = frozenset({dict, OrderedDict, list})
"""Most of a model's objects are its layers' empty tables of hooks."""

CHANGING = ""
"""The digest of memory that was seen to change. It is copied from then on without being hashed."""


def is_address(value: Any) -> bool:
    """Tell whether a key or a value may be the `id` of an object, which is another in each process."""
    return type(value) is int and value > 1 << 32


def read(handler: TypeHandler, obj: Any, retries: int = 20) -> Parts:
    """Return an object's parts, although another thread may be adding to it."""
    try:
        return handler.read(obj)
    except RuntimeError as error:
        if not retries or "during iteration" not in str(error):  # Python has no class for this.
            raise
    return read(handler, obj, retries - 1)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A walk allocates enough to set off a full collection, which with a framework loaded costs ten walks."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Node:
    """An object's place in the graph. Among `parts`, another mutable object is given as its node."""

    __slots__ = ("_ref", "_strong", "cls", "digest", "fixed", "handler", "is_shared", "key", "parent", "parts", "seal")

    def __init__(self, obj: Any, handler: TypeHandler, parent: Node | None, key: Any, weak: bool = False) -> None:
        self._strong: Any = None if weak else obj
        self._ref: weakref.ref[Any] | None = weakref.ref(obj) if weak else None
        self.cls, self.handler, self.parent, self.key = type(obj), handler, parent, key
        self.parts: Parts = {}
        self.fixed: object = None
        self.seal: bulk.Fingerprint | None = None
        self.digest: str | None = None
        self.is_shared = False
        """More than one path leads here."""

    def get(self) -> Any:
        return self._strong if self._ref is None else self._ref()

    def replace(self, obj: Any) -> None:
        self._strong, self._ref = obj, None

    def values(self) -> Parts:
        """Return the parts that the object had in the baseline."""
        parts = self.parts.items()
        return {key: part.get() if type(part) is Node else part for key, part in parts if part is not UNNAMED}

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


def step_to(holder: Node | None, key: Any) -> str:
    if isinstance(key, bytes):
        return f".{key.decode()}"
    if isinstance(key, str) and not (holder and issubclass(holder.cls, dict)):
        return "" if key.startswith("@") else f".{key}"
    return f"[{key[1] if isinstance(key, tuple) else key!r}]"


class Digests:
    """The last known digest of each piece of memory, which one loop's baseline leaves for the next."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], str]] = {}

    def get(self, obj: Any) -> str | None:
        entry = self._known.get(id(obj))
        return entry[1] if entry and entry[0]() is obj else None

    def set(self, obj: Any, digest: str) -> None:
        known, key = self._known, id(obj)
        try:
            known[key] = (weakref.ref(obj, lambda _: known.pop(key, None)), digest)
        except TypeError:
            debug.swallowed()
            return


class Baseline:
    def __init__(self, process: Process, roots: dict[str, Any], outer: Baseline | None = None) -> None:
        self.process, self.roots = process, roots
        self.nodes: dict[int, Node] = {}
        self.memories: list[Node] = []
        self.settings: list[str] = []
        self.matching: Matching | None = None
        self.shown: dict[Node, str] = {}
        """For memory that its arrays show only in part, the digest of that part."""
        self.root = Node(roots, _ROOTS, None, "")
        with without_collections():
            self._walk(outer)

    def node_of(self, obj: Any) -> Node | None:
        node = self.nodes.get(id(obj))
        return node if node is not None and node.get() is obj else None

    def fingerprint(self) -> None:
        """Give all memory a digest. A known one is trusted here; it is checked by each capture, and by a restore."""
        digests = self.process.digests
        unknown = []
        for node, obj, handler in self.live_memories():
            if node.digest is None:
                node.digest = digests.get(obj)
            if node.digest is None:
                unknown.append((node, obj, handler))
        if unknown:
            self.process.handlers.wait_for_devices()
        for (node, obj, _), digest in zip(unknown, digest_all([each[1:] for each in unknown]), strict=True):
            node.digest = digest
            digests.set(obj, digest)

    def live_memories(self) -> Iterator[tuple[Node, Any, Memory]]:
        for node in self.memories:
            if (obj := node.get()) is not None:
                yield node, obj, node.handler  # type: ignore[misc]

    def rename(self) -> None:
        """Give each node its shortest path again, after parts have been moved."""
        seen, waiting = {self.root}, [self.root]
        for node in waiting:
            for key, part in node.parts.items():
                is_named = (node.handler.ordered or type(key) is bytes) and not is_address(key)
                if is_named and type(part) is Node and part not in seen:
                    part.parent, part.key = node, key
                    seen.add(part)
                    waiting.append(part)

    def _walk(self, outer: Baseline | None) -> None:
        nodes, handler_of, plain = self.nodes, self.process.handlers.of, self.process.handlers.plain
        waiting = deque([(self.root, self.roots)])
        alive = []  # What `read` made on the spot must not die, and lend its id to another, before the walk ends.
        by_address: deque[tuple[Node, Any, Any, TypeHandler]] = deque()

        def add(holder: Node, key: Any, value: Any, handler: TypeHandler) -> Node:
            child = nodes[id(value)] = Node(value, handler, holder, key, handler.weak)
            waiting.append((child, value))
            alive.append(value)
            if isinstance(handler, Memory):
                self.memories.append(child)
            return child

        while waiting or by_address:
            if not waiting:  # A key that is an `id` names an object only if nothing else does.
                node, key, value, handler = by_address.popleft()
                node.parts[key] = nodes.get(id(value)) or add(node, key, value, handler)
                node.parts[key].is_shared = True
                continue
            node, obj = waiting.popleft()
            handler = node.handler
            if node.cls in EMPTY_WHEN_FALSE and not obj:
                continue
            if node.cls in bulk.CLASSES and len(obj) >= bulk.SMALLEST:
                node.seal = _seal(obj, outer)
                if node.seal:
                    continue
            try:
                parts = node.parts = read(handler, obj)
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
                    child.is_shared = True
                parts[key] = child


def _seal(container: Any, outer: Baseline | None) -> bulk.Fingerprint | None:
    earlier = outer.node_of(container) if outer else None
    if earlier and earlier.seal and earlier.seal.holds(container):
        return earlier.seal
    return bulk.seal(container)


class _Roots(Scope):
    def read(self, obj: Any) -> Parts:
        return dict(obj)

    def write(self, obj: Any, parts: Parts) -> None:
        obj.update(parts)


_ROOTS = _Roots()

"""Find the members of a baseline's graphs, and find a member again by its address."""

from __future__ import annotations

import marshal
import operator
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count, repeat
from typing import Any, TypeAlias

import xxhash

from rewriter import debug
from rewriter.state import stable_ids
from rewriter.state.fingerprints import SMALLEST
from rewriter.state.graphs import readers
from rewriter.state.graphs.graph import ALONE, PIECE, Changes, Graph, Group, whole_digest
from rewriter.state.graphs.readers import UNSET, Column, Reader, flat_hashes, row_hashes
from rewriter.state.handler import Unsavable
from rewriter.state.registry import HandlerRegistry

Node: TypeAlias = Any
"""A `baseline.Node`. That module imports this one."""

CLASSES = frozenset({list, tuple, deque, dict})
PLAIN_CONTAINERS = (list, tuple, dict, set)
FEWEST = 20_000
"""Fewer objects in all get nodes, unless they are mere data, so that `matching` can put them back in order."""


class Graphs:
    """The graphs of one baseline. A member's *code* is its position plus the sizes of the graphs before its own."""

    def __init__(self) -> None:
        self.nodes: dict[Graph, Node] = {}
        """The node of each graph's container."""
        self.offsets: dict[Graph, int] = {}
        self.stale: set[Graph] = set()
        """Those that the last snapshot has written to, which no inner loop may reuse even if all is put back.

        A restore makes copies of some of their parts, so the resumed process would find them changed.
        """
        self._order: list[Graph] = []
        self._starts: list[int] = []
        self.size = 0

    def add(self, graph: Graph, node: Node) -> None:
        self.nodes[graph], self.offsets[graph] = node, self.size
        self._order.append(graph)
        self._starts.append(self.size)
        self.size += graph.size

    def release(self) -> None:
        """Let go of all members, in a forked child that will take a baseline of its own."""
        for graph in self.nodes:
            graph.groups.clear()
            graph.pieces.clear()
        self.stale = set(self.nodes)

    def locate(self, code: int) -> tuple[Graph, int]:
        graph = self._order[bisect_right(self._starts, code) - 1]
        return graph, code - self.offsets[graph]

    def having(self, codes: Sequence[int]) -> list[Graph]:
        """Return the graphs of the members with these codes. Negative ones are passed over."""
        return [
            self._order[after - 1] for after in sorted(set(map(bisect_right, repeat(self._starts), codes))) if after
        ]

    def index(self, changes: dict[Graph, Changes]) -> dict[int, int]:
        """Return the code, by its address, of each member that a walk can come upon from outside its graph."""
        index: dict[int, int] = {}
        for graph, offset in self.offsets.items():
            graph.add_to(index, offset, changes[graph])
        return index

    def search(self, addresses: set[int]) -> Iterator[tuple[int, int]]:
        """Yield those of the addresses that are members', each with its code. This looks at every member."""
        for graph, offset in self.offsets.items() if addresses else ():
            for position in compress(count(), map(addresses.__contains__, map(id, graph.members()))):
                yield id(graph.member(position)[0]), offset + position


class Finder:
    """Serves one walk of a baseline, whose `nodes` so far it is given."""

    def __init__(self, handlers: HandlerRegistry, graphs: Graphs, nodes: Mapping[int, Node]) -> None:
        self._handlers, self._graphs, self._nodes = handlers, graphs, nodes
        self.index: dict[int, int] = {}
        """As `Graphs.index` gives it."""
        self._readers: dict[type, Reader | None] = {}
        self._met = 0
        """How many objects the containers so far have led to, apart from those of mere data."""

    def take(self, node: Node, earlier: Graph | None) -> Graph | None:
        """Return the graph of a large container, if it is worth one. An outer loop's serves if nothing has changed."""
        if earlier and earlier.linked <= self._graphs.nodes.keys():
            changes = earlier.changes()
            if not (changes.positions or changes.is_reordered):
                earlier.add_to(self.index, self._graphs.size, changes)
                self._graphs.add(earlier, node)
                self._met += 0 if earlier.is_data else earlier.size
                return earlier
            del changes
        known = len(self.index)
        self._node, self._graph, self._offset = node, Graph(node.get()), self._graphs.size
        self._is_data = True
        with debug.suppress(Unsavable, TypeError, RuntimeError):  # The ordinary walk copes with odd and busy objects.
            graph = self._find()
            graph.is_data = self._is_data
            self._met += 0 if self._is_data else graph.size
            is_large = graph.size >= min(FEWEST, SMALLEST) and self._met >= FEWEST
            if self._is_data or is_large or (graph.linked and len(node.get()) >= FEWEST):
                self._graphs.add(graph, node)
                return graph
        while len(self.index) > known:
            self.index.popitem()
        return None

    def _find(self) -> Graph:
        graph, self._shape, values = self._graph, xxhash.xxh3_128(), xxhash.xxh3_128()
        self._outsiders: dict[int, int] = {}

        def follow(column: Column, block: int, piece: tuple[Any, ...] | None = None) -> None:
            column.fill(repeat(None))
            values.update(marshal.dumps(column.values, 2))
            self._shape.update(marshal.dumps((column.sizes, column.mask), 2))
            if column.held:
                self._sort(column.held, block, piece)

        for block, piece in enumerate(graph.pieces):
            follow(Column([len(piece)], list(piece)), block, piece)
        graph.listed = graph.size
        for group in graph.groups:  # It grows meanwhile.
            columns = group.reader.columns(group.objects)
            group.is_flat = group.cls in (list, dict) and all(column.is_flat for column in columns)
            if not issubclass(group.cls, tuple):
                group.hashes = flat_hashes(group.objects) if group.is_flat else row_hashes(columns, len(group.objects))
            for column in columns:
                if not column.is_local:
                    follow(column, group.block)
        graph.shape = self._shape.hexdigest()
        graph.digest = whole_digest(graph.shape, values.hexdigest())
        return graph

    def _sort(self, held: list[Any], block: int, piece: tuple[Any, ...] | None) -> None:
        """Sort parts into new members, known ones, outsiders and constants. A container's items have a `piece`."""
        shared = bytes(map((ALONE + 1 + (piece is not None)).__lt__, map(sys.getrefcount, held)))
        types = list(map(type, held))
        classes = dict(zip(dict.fromkeys(types), count()))
        if len(classes) > 1:
            self._shape.update(marshal.dumps(list(map(classes.__getitem__, types)), 2))
        for cls in classes:
            objects, flags = held, shared
            if len(classes) > 1:
                mask = list(map(operator.is_, types, repeat(cls)))
                objects, flags = list(compress(held, mask)), bytes(compress(shared, mask))
            reader = self._reader(cls)
            if cls in self._handlers.plain:
                self._add_constants(objects)
                continue
            self._shape.update(stable_ids.class_name(cls).encode())
            if reader is None or reader.accepts or any(flags):
                objects = self._new_among(objects, flags, reader, is_listed=piece is not None)
            if reader and objects:
                self._add_groups(objects, reader, block, piece)

    def _reader(self, cls: type) -> Reader | None:
        if cls not in self._readers:
            self._readers[cls] = readers.for_class(cls, self._handlers)
        return self._readers[cls]

    def _add_constants(self, objects: list[Any]) -> None:
        self._graph.constants += dict(zip(map(id, objects), objects, strict=True)).values()
        try:
            self._shape.update(marshal.dumps(objects, 2))
        except ValueError:  # It takes NumPy's numbers. Others, such as dates, are not compared between processes.
            debug.swallowed()
            self._is_data = False

    def _new_among(self, objects: list[Any], shared: bytes, reader: Reader | None, is_listed: bool) -> list[Any]:
        """Return the objects that become members now, and note what the others are."""
        index, offset, graph = self.index, self._offset, self._graph
        new: list[Any] = []
        links: list[tuple[int, int | None]] = []
        for place, (obj, is_shared) in enumerate(zip(objects, shared, strict=True)):
            address = id(obj)
            if is_shared and (code := index.get(address)) is not None:
                if code < offset:
                    other, position = self._graphs.locate(code)
                    graph.linked.add(other)
                    code = offset + position
                links.append((place, code - offset))
            elif address in self._outsiders:
                links.append((place, ~self._outsiders[address]))
            elif (
                reader is None
                or (is_shared and self._is_outside(obj, is_listed))
                or (reader.accepts and not reader.accepts(obj))
            ):
                links.append((place, self._add_outsider(obj)))
            else:
                if is_shared:
                    index[address] = offset + graph.size + len(new)
                new.append(obj)
        if links:
            self._shape.update(marshal.dumps(links, 2))
        return new

    def _is_outside(self, obj: Any, is_listed: bool) -> bool:
        """What the members share with the rest of the script, such as its settings, is left to the ordinary walk.

        But a variable that merely holds a member, as `for` leaves one behind, changes nothing about the graph.
        """
        if id(obj) in self._handlers.excluded:
            return True
        node = self._nodes.get(id(obj))
        if node is None or node.graph or node is self._node:
            return node is not None
        return not (is_listed or any(self.index.get(id(each.get()), -1) >= self._offset for each in node.lineage()))

    def _add_outsider(self, obj: Any) -> int | None:
        if obj is UNSET or self._handlers.of(obj) is None:
            self._add_constants([obj])
            return None
        self._is_data = False
        if id(obj) not in self._outsiders:
            self._outsiders[id(obj)] = len(self._graph.outsiders)
            self._graph.outsiders.append(obj)
        return ~self._outsiders[id(obj)]

    def _add_groups(self, objects: Sequence[Any], reader: Reader, block: int, piece: tuple[Any, ...] | None) -> None:
        graph, cls = self._graph, type(objects[0])
        if self._handlers.of(cls) is not None:  # A project's class has state of its own.
            self._add_outsider(cls)
        self._is_data &= cls in PLAIN_CONTAINERS or cls in self._handlers.in_bulk
        is_whole = piece is not None and len(objects) == len(piece)
        usual = ALONE + 1 + (piece is not None and not is_whole)
        for start in range(0, len(objects), PIECE):
            some = piece if piece and is_whole else tuple(objects[start : start + PIECE])
            graph.groups.append(Group(graph.size, some, cls, reader, block, usual))
            graph.size += len(some)

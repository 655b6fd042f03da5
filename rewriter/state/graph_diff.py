"""The graphs' part in a difference: which members get records, and containers of members as lists of their codes."""

from __future__ import annotations

import math
import sys
from array import array
from collections.abc import Iterator
from itertools import compress, count, repeat
from typing import Any, Protocol

from rewriter.state.baseline import Baseline, Node
from rewriter.state.graphs import finding
from rewriter.state.graphs.graph import Graph, pieces_of
from rewriter.state.handler import Memory, Parts

NO_MEMBER = -1
"""The code of an item that is saved by itself."""


class _Builder(Protocol):
    """A `diff.DiffBuilder`."""

    baseline: Baseline

    def number(self, node: Node) -> int: ...
    def record(self, node: Node) -> dict[str, Any]: ...
    def tokens(self, node: Node, parts: Parts) -> Parts: ...
    def encode_parts(self, node: Node, parts: Parts, under: str) -> Parts: ...
    def write_member(self, node: Node) -> None: ...


def little_endian(codes: array[int]) -> array[int]:
    if sys.byteorder == "big":
        codes.byteswap()
    return codes


def _can_be_made_anew(graph: Graph) -> bool:
    """Not if it has arrays: a view or a tensor elsewhere may use their bytes, and could not be led to the new ones."""
    return graph.is_data and all(group.cls in finding.PLAIN_CONTAINERS for group in graph.groups)


class GraphDiff:
    """Compares every graph at once. One has records only if the walk comes to its container, or to a member."""

    def __init__(self, builder: _Builder, *, for_storing: bool) -> None:
        self._builder, self._graphs = builder, builder.baseline.graphs
        self._changes = {graph: graph.changes() for graph in self._graphs.nodes}
        self.index = self._graphs.index(self._changes)
        self.replaced: set[int] = set()
        """The addresses of what graphs hold and is saved as new."""
        self.whole: set[Graph] = set()
        """Plain data that has changed and is saved as new, so that set-up need not make it the same again."""
        most = finding.FEWEST if builder.baseline.context.relies_on_set_up else math.inf
        for graph, changes in self._changes.items() if for_storing else ():
            if (changes.positions or changes.is_reordered) and graph.size < most and _can_be_made_anew(graph):
                self.whole.add(graph)
                self.replaced.update(map(id, graph.members()))
                if type(graph.container) is tuple:
                    self.replaced.add(id(graph.container))
        self._drop_replaced()
        self._members: dict[int, Node] = {}
        self._written: set[Node] = set()
        self._reached: set[Graph] = set()
        self.waiting: list[Graph] = []
        """The graphs that have been reached, and are yet to be given to `record`."""

    def reach_outsiders(self) -> None:
        """One that cannot be written in place is saved as a new object, so the members that hold it have changed."""
        builder = self._builder
        for graph, node in self._graphs.nodes.items():
            for key, token in builder.tokens(node, graph.named_outsiders()).items():
                if type(token) is Node and token is not node.parts[key] and not token.is_member:
                    self.replaced.add(id(token.get()))
            if self.replaced and graph not in self.whole:
                graph.replace(self.replaced, self._changes[graph])
                graph.add_to(self.index, self._graphs.offsets[graph], self._changes[graph])
                self._drop_replaced()

    def _drop_replaced(self) -> None:
        for address in self.replaced:
            self.index.pop(address, None)

    def reach(self, graph: Graph) -> None:
        if graph not in self._reached and graph not in self.whole:
            self._reached.add(graph)
            self.waiting.append(graph)

    def member(self, code: int) -> Node:
        """Return a member's node, and count its graph as reached."""
        graph, position = self._graphs.locate(code)
        self.reach(graph)
        return self._node(graph, position)

    def _node(self, graph: Graph, position: int) -> Node:
        code = self._graphs.offsets[graph] + position
        if code not in self._members:
            self._members[code] = self._builder.baseline.member(graph, position)
        return self._members[code]

    def memories(self) -> Iterator[tuple[Node, Any]]:
        """Yield the members that own bytes which something else may be using."""
        for graph, position in map(self._graphs.locate, self.index.values()):
            obj, _, handler = graph.member(position)
            if isinstance(handler, Memory):
                yield self._node(graph, position), obj

    def record(self, graph: Graph) -> None:
        builder, node, changes = self._builder, self._graphs.nodes[graph], self._changes[graph]
        builder.record(node).update(digest=graph.digest, shape=graph.shape)
        if changes.positions or changes.is_reordered:
            builder.record(node)["stale"] = True
        for other in sorted(graph.linked, key=self._graphs.offsets.__getitem__):
            self.reach(other)
        if changes.is_reordered and not node.handler.frozen:
            self._write_pieces(node, changes.pieces, changes.length)
        for position in changes.positions:
            member = self._node(graph, position)
            if not member.handler.frozen and member not in self._written:
                self._written.add(member)  # Graphs may overlap.
                builder.write_member(member)

    def note_stale(self) -> None:
        """A process that resumes learns the same from the records."""
        changes = self._changes.items()
        self._graphs.stale = {graph for graph, found in changes if found.positions or found.is_reordered}

    def write_listing(self, node: Node, container: Any) -> bool:
        """Save any other large container by codes, if it holds members. Tell whether it does."""
        pieces = dict(enumerate(pieces_of(container))) if self.index else {}
        if all(self.index.keys().isdisjoint(map(id, piece)) for piece in pieces.values()):
            return False
        self._write_pieces(node, pieces, len(pieces))
        return True

    def _write_pieces(self, node: Node, pieces: dict[int, tuple[Any, ...]], length: int) -> None:
        builder, graphs, packed = self._builder, self._graphs, {}
        used: dict[int, int] = {}
        for number, piece in pieces.items():
            codes = array("i", map(self.index.get, map(id, piece), repeat(NO_MEMBER)))
            others = {place: piece[place] for place in compress(count(), map(NO_MEMBER.__eq__, codes))}
            for graph in graphs.having(codes):
                self.reach(graph)
                used[graphs.offsets[graph]] = builder.number(graphs.nodes[graph])
            packed[number] = (little_endian(codes).tobytes(), builder.encode_parts(node, others, "@"))
        builder.record(node).update(pieces=packed, length=length, graphs=used)

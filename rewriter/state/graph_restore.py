"""The graphs' part in a restore."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

from rewriter.state.baseline import Baseline, Node
from rewriter.state.diff import Record
from rewriter.state.graph_diff import NO_MEMBER, little_endian
from rewriter.state.graphs.graph import Graph, Group
from rewriter.state.handler import Inexact, Parts


def find_member(baseline: Baseline, holder: Node, record: Record, position: int) -> Node | None:
    """Return the member at a position. In a graph of another shape, only the container's own items are known."""
    graph = holder.graph
    if graph and position < (graph.size if graph.shape == record.get("shape", graph.shape) else graph.listed):
        return baseline.member(graph, position)
    return None


def check(records: list[Record], nodes: dict[int, Node]) -> None:
    """Raise if a record cannot be written, because set-up has made a graph or a member otherwise."""
    for number, record in enumerate(records):
        for needed in (*record.get("graphs", {}).values(), *[number][: "pieces" in record and "shape" in record]):
            node = nodes.get(needed)
            if not (node and node.graph and node.graph.shape == records[needed]["shape"]):
                name = node.path() if node else records[needed]["at"][1]
                raise Inexact(f"the contents of `{name}` changed")
        if (
            "fixed" in record
            and number in nodes
            and record["fixed"] != nodes[number].handler.fixed(nodes[number].get())
        ):
            raise Inexact(f"an array in `{nodes[number].lineage()[-2].path()}` has changed its shape or type in place")


def with_key(key: str, records: list[Record], nodes: dict[int, Node]) -> dict[int, Graph]:
    """Return the graphs whose records have this key, by the record's number."""
    return {number: node.graph for number, node in nodes.items() if node.graph and key in records[number]}


def listed_parts(
    record: Record,
    container: Any,
    node: Node | None,
    members_of: Callable[[int], list[Any]],
    resolve: Callable[[Parts], Parts],
) -> Parts:
    """Return the parts of a container that was saved in pieces.

    `members_of` takes the number of a graph's record. `resolve` makes the items that are no members.
    """
    offsets = sorted(record["graphs"])
    members = [members_of(record["graphs"][offset]) for offset in offsets]

    def piece(number: int) -> Sequence[Any]:
        if number not in record["pieces"]:
            assert node and node.graph
            return node.graph.pieces[number]
        packed, others = record["pieces"][number]
        items = resolve(others)
        for place, code in enumerate(little_endian(array("i", packed))):
            if code != NO_MEMBER:
                which = bisect_right(offsets, code) - 1
                items[place] = members[which][code - offsets[which]]
        return [items[place] for place in range(len(items))]

    return _parts_of(container, map(piece, range(record["length"])))


def _parts_of(container: Any, pieces: Iterable[Sequence[Any]]) -> Parts:
    """A dictionary's keys and values go by position, which its handler takes for keys of any kind."""
    items = enumerate(chain.from_iterable(pieces))
    return {(place % 2, place // 2): item for place, item in items} if type(container) is dict else dict(items)


class Undo:
    """Takes back what the script's code does to graphs during a restore. A hash alone could not."""

    def __init__(self, baseline: Baseline, graphs: Iterable[Graph]) -> None:
        """Nothing in the saved state leads to any graph but these."""
        self._nodes = {graph: baseline.graphs.nodes[graph] for graph in graphs}
        self._kept: dict[Group, tuple[array[int], list[Any], list[Any]]] = {}

    def keep(self) -> None:
        """Note the members' parts, end to end, before such code runs."""
        for group in (group for graph in self._nodes for group in graph.groups):
            handler = group.reader.handler_of(group.objects[0])
            if not (handler.frozen or handler.weak) and {group.cls}.issuperset(map(type, group.objects)):
                parts = list(map(handler.read, group.objects))
                starts = array("q", accumulate(map(len, parts), initial=0))
                self._kept[group] = (starts, list(chain(*parts)), list(chain(*map(dict.values, parts))))

    def write(self, patched: set[Node]) -> None:
        """Put back all that has changed, but for the `patched` nodes, which the snapshot will overwrite."""
        written = {id(node.get()) for node in patched if node.is_member}
        for graph, node in self._nodes.items():
            changes = graph.changes()
            if changes.is_reordered and node not in patched:
                node.handler.write(graph.container, _parts_of(graph.container, graph.pieces))
            for position in changes.positions:
                if id(graph.member(position)[0]) not in written:
                    self._write_member(graph, position, node)

    def _write_member(self, graph: Graph, position: int, node: Node) -> None:
        group = graph.group_of(position)
        if group not in self._kept:
            raise Inexact(f"the code that the restore had to run changed `{node.path()}`")
        (starts, keys, values), index = self._kept[group], position - group.start
        span = slice(starts[index], starts[index + 1])
        obj, _, handler = graph.member(position)
        handler.write(obj, dict(zip(keys[span], values[span], strict=True)))

"""Compare memory by the elements that its arrays show. The rest of a storage may hold whatever the allocator had."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import xxhash

from rewriter.state.baseline import Baseline, Node
from rewriter.state.handler import Memory


def digests(baseline: Baseline, memories: Iterable[Node]) -> dict[Node, str]:
    """Return a digest for each of these unchanged memories that the baseline's arrays show only in part."""
    known, memories = baseline.shown, list(memories)
    unknown = [node for node in memories if node not in known]
    known.update(dict.fromkeys(unknown, ""))
    if doubtful := {node for node in unknown if node.parent and not _is_covered(node, [node.parent])}:
        holders = defaultdict(list)
        for holder in (baseline.root, *baseline.nodes.values()):
            for part in holder.parts.values():
                if type(part) is Node and part in doubtful:
                    holders[part].append(holder)
        for node, arrays in holders.items():
            if not _is_covered(node, arrays):
                each = sorted({array.handler.visible_digest(array.values()) for array in arrays})
                known[node] = xxhash.xxh3_128_hexdigest("".join(each).encode())
    return {node: known[node] for node in memories if known[node]}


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

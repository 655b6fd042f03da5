"""Take a snapshot: the difference from a baseline, copied so that training can go on while it is written."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rewriter import collector
from rewriter.cpython import switch
from rewriter.state import matching, shares, stable_ids
from rewriter.state.baseline import Baseline, Node, outermost_models
from rewriter.state.chunking import LARGE
from rewriter.state.copying import Buffers, Copying, Lent
from rewriter.state.diff import DiffBuilder, Difference, is_change
from rewriter.state.handler import Memory, Shard, WeightName, layout_of, view_memory
from rewriter.store import ChunkedTensor, Tensor
from rewriter.store.export import SHARD, spare_name

VERSION = 4
_SMALL = 1024
"""Memory below this size lies in the pickle, unless it is a model's: an entry in a header would outweigh it."""
_MOST_SPARE_BYTES = 64 << 10
"""Weights that have not changed are stored all the same, for `export --full`, if together they are no larger."""


@dataclass
class Snapshot:
    objects: bytes
    """The pickle of the records and the global state."""
    tensors: list[Tensor | ChunkedTensor]
    variables: list[dict[str, Any]] = field(default_factory=list)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """With `variables`, what the `checkpoints` commands show and export without unpickling."""
    problems: list[tuple[Node, Any, str]] = field(default_factory=list)
    """What could not be saved, and why."""
    lent: Lent = field(default_factory=list)
    """The buffers behind `tensors`, for `Buffers.give_back`."""


def capture(baseline: Baseline, buffers: Buffers | None = None, spell_out: int = 0) -> Snapshot:
    """Save what differs from the baseline, and the process-wide state such as the global RNGs.

    With `buffers`, the snapshot is one of a series that goes to the store, and may hold large arrays in chunks.
    """
    context = baseline.context
    context.wait_for_tasks()
    context.handlers.wait_for_devices()
    for prepare in context.handlers.before_capture:
        prepare()
    global_state = context.read_global_state()
    with collector.paused(), (buffers or Buffers()).copying(early=lambda: not baseline.runs_user_code) as copying:
        return _capture(baseline, global_state, copying, spell_out, in_chunks=buffers is not None)


def _capture(
    baseline: Baseline, global_state: dict[str, Any], copying: Copying, spell_out: int, *, in_chunks: bool
) -> Snapshot:
    baseline.keep_entry_digests()
    discard = copying.discard_early if copying.began_early else None
    builder = DiffBuilder(baseline, spell_out=spell_out, before_user_code=discard)
    found = builder.run()
    weights = _weights(found, baseline.context.handlers.model_finders)
    exported = {id(layout_of(weight)[0]): None for model in weights.values() for weight in model.values()}
    _share_memory(builder)
    notes = {"shares": shares.take(builder)} if baseline.context.takes_shares else {}
    sharded = shares.memory_records(notes["shares"]) if notes else ()

    def split(node: Node, obj: Any, data: memoryview) -> ChunkedTensor | None:
        name, is_weight = names[id(obj)], id(obj) in exported or found.numbers[node] in sharded
        entry = baseline.chunks.get(node)
        cut = baseline.context.chunker.split(name, data, entry, is_weight=is_weight, let_go=copying.let_go)
        return cut and ChunkedTensor(name, *_shape(found, node, obj, len(data)), *cut)

    tensors: dict[str, Tensor | ChunkedTensor | None] = {}
    names: dict[int, str] = {}
    sources: list[tuple[Memory, Any, int]] = []
    stored: list[Node] = []
    fetched: list[tuple[Node, Any]] = []
    sizes: dict[Node, int] = {}
    for node, obj in found.memories:
        handler, record = node.handler, builder.record(node)
        assert isinstance(handler, Memory)
        if "lender" in record:
            continue
        size, address = handler.size(obj), handler.address(obj)
        if not size or (size < _SMALL and address is not None and id(obj) not in exported):
            record["bytes"] = bytes(view_memory(address or 0, size))
        else:
            name = node.path()
            name = names[id(obj)] = record["tensor"] = f"{name}#{found.numbers[node]}" if name in tensors else name
            is_large = in_chunks and size >= LARGE
            chunked = tensors[name] = split(node, obj, view_memory(address, size)) if is_large and address else None
            if chunked:
                size = sum(chunk.size for chunk in chunked.chunks.values())
            else:
                sources.append((handler, obj, size))
                stored.append(node)
                if is_large and not address:
                    fetched.append((node, obj))
        variable = node.lineage()[0]
        sizes[variable] = sizes.get(variable, 0) + size
    spares = _spares(found, exported)
    lent = copying.copy([*sources, *spares.values()])

    for node, (_, obj, size), (_, data) in zip(stored, sources, lent, strict=False):
        tensors[names[id(obj)]] = Tensor(names[id(obj)], *_shape(found, node, obj, size), data)
    for name, (_, data) in zip(spares, lent[len(sources) :], strict=True):
        tensors[name] = Tensor(name, "U8", (len(data),), data)
    records = found.records
    unchanged = [
        n for n, number in found.numbers.items() if "digest" in records[number] and isinstance(n.handler, Memory)
    ]
    for node, digest in baseline.visible_digests(unchanged).items():
        builder.record(node)["shown"] = digest
    changed = (node for node, number in found.numbers.items() if "at" in records[number] and is_change(records[number]))
    saved = {"version": VERSION, "records": records, "ambient": global_state, "ids": found.ids, **notes}
    saved["cpython"], saved["graphs"] = switch.is_on(), baseline.has_graphs
    objects = stable_ids.dumps({**saved, "description": matching.describe(baseline, changed)})
    models = {
        model: {str(key): _entry(found, names, key, weight) for key, weight in layouts.items()}
        for model, layouts in weights.items()
    }
    if fetched:  # A device's bytes can be looked at only once they are here.
        copying.finish()
    for node, obj in fetched:
        whole = tensors[names[id(obj)]]
        tensors[names[id(obj)]] = (whole and split(node, obj, whole.data)) or whole
    return Snapshot(
        objects, list(filter(None, tensors.values())), _variables(found, sizes), models, found.problems, lent
    )


def _spares(found: Difference, weights: Iterable[int]) -> dict[str, tuple[Memory, Any, int]]:
    """Return the memory of the weights that have not changed, by name, or none if it is too much."""
    spares, room = {}, _MOST_SPARE_BYTES
    for node, obj in filter(None, map(found.seen.get, weights)):
        digest = node in found.numbers and found.records[found.numbers[node]].get("digest")
        if digest and isinstance(node.handler, Memory) and (size := node.handler.size(obj)):
            spares[spare_name(digest)], room = (node.handler, obj, size), room - size
            if room < 0:
                return {}
    return spares


def _entry(found: Difference, names: dict[int, str], key: str, weight: Any) -> dict[str, Any]:
    """Say where a weight lies: in a tensor of this snapshot, or in whichever earlier one has bytes with this digest."""
    memory, *layout = layout_of(weight)
    entry = dict(zip(("tensor", "dtype", "shape", "offset", "strides"), (names.get(id(memory)), *layout), strict=True))
    if entry["tensor"] is None and id(memory) in found.seen:
        number = found.numbers.get(found.seen[id(memory)][0])
        record = {} if number is None else found.records[number]
        entry |= {"dtype": "view"} if "lender" in record else {"digest": record.get("digest")}
    if type(weight) is Shard and weight.whole is not None:
        entry |= {"dtype": SHARD, "of": entry["dtype"], "whole": weight.whole, "start": weight.start}
    if type(key) is WeightName:
        entry["plain"] = key.plain
    return entry


def _weights(found: Difference, finders: list[Callable[[Any], Any]]) -> dict[str, Mapping[str, Any]]:
    """Find the models that are not part of another."""
    models = dict(found.models)
    weights: dict[str, Mapping[str, Any]] = {}
    for node in outermost_models(models):
        if layouts := node.handler.weights(models[node]):
            weights.setdefault(node.path(), layouts)
    scopes = [node.handler.read(obj) for node, obj in found.seen.values() if node.is_scope()] if finders else []
    for name, value in (variable for scope in scopes for variable in scope.items()):
        if id(value) not in found.seen:
            continue
        node, _ = found.seen[id(value)]
        if not node.is_scope() and node not in models and isinstance(name, str) and name not in weights:
            layouts = next(filter(None, (find(value) for find in finders)), None)
            if layouts and not name.startswith("@"):
                weights[name] = layouts
    return weights


def _shape(found: Difference, node: Node, obj: Any, size: int) -> tuple[str, tuple[int, ...]]:
    """Type the bytes as the array that covers them does, if one does."""
    for array in (node, node.parent):
        holder = array.get() if array else None
        layout = array.handler.layout(holder) if array and id(holder) in found.seen else None
        if layout and layout[0] is obj:
            _, dtype, shape, offset, strides = layout
            if not offset and (tuple(strides), size) == _packed(dtype, tuple(shape)):
                return dtype, tuple(shape)
    return "U8", (size,)


@functools.lru_cache(1024)
def _packed(dtype: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Return the strides and the size of an array with no gaps."""
    width = 1 if dtype == "BOOL" else int("".join(filter(str.isdigit, dtype.split("_")[0]))) // 8
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), math.prod(shape) * width


def _share_memory(builder: DiffBuilder) -> None:
    """Let new memory that lies inside another object's refer to that, so that the two go on sharing it."""
    found = builder.result
    new = {node: obj for node, obj in found.memories if "make" in builder.record(node)}
    borrowers = {
        node: obj for node, obj in new.items() if isinstance(node.handler, Memory) and node.handler.borrowed(obj)
    }
    if not borrowers:
        return
    spans = [
        (address, address + node.handler.size(obj), node)
        for node, obj in (*found.seen.values(), *builder.graphs.memories())
        if isinstance(node.handler, Memory) and node.handler.lends and (address := node.handler.address(obj))
    ]
    spans.sort(key=lambda span: (span[0], -span[1], span[2] in borrowers))
    widest = spans[0] if spans else None
    for start, end, node in spans[1:]:
        assert widest
        if end > widest[1]:
            widest = (start, end, node)
        elif node in borrowers and end > start:
            builder.record(node)["lender"] = (builder.number(widest[2]), start - widest[0], end - start)


def _variables(found: Difference, sizes: dict[Node, int]) -> list[dict[str, Any]]:
    """List the user's variables under which something is stored."""
    listed: dict[str, dict[str, Any]] = {}

    def add(name: Any, cls: type, size: int) -> None:
        if isinstance(name, str) and not name.startswith("@"):
            listed.setdefault(name, {"name": name, "type": cls.__name__, "bytes": 0})["bytes"] += size

    for node, number in found.numbers.items():
        record = found.records[number]
        if node.is_scope():
            for key, value in record.get("set", {}).items():
                if type(value) is not list:
                    add(key, type(value), 0)
        elif "make" in record and node.parent and node.parent.is_scope():
            add(node.key, node.cls, 0)
        elif "at" in record and not record.keys().isdisjoint(("set", "all", "copy", "pieces")):
            variable = node.lineage()[0]
            add(variable.key, variable.cls, 0)
    for variable, size in sizes.items():
        add(variable.key, variable.cls, size)
    return list(listed.values())

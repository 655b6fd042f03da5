"""What a snapshot notes so that it can be restored on another number of ranks.

A handler's `share` describes what this rank holds of an object: `Shard`s of arrays, and plain values. The snapshot
keeps that note under the object's path. At such a restore, `reshard` gets the notes of all the old ranks.

Beside a handler's own keys, a note may have these:

| Key | Meaning |
|---|---|
| `PROBLEM` | Why the object cannot go on with other ranks from here |
| `ITEMS` | The object is a source of samples, and has given so many items in its present pass |
| `WRAPS` | The model inside a wrapper, such as DDP's, that a script may leave out when it runs alone |
| `STREAM` | A generator of the project's that draws from no source of samples that we know |
| `RNG` | An RNG, which each rank may well have in another state |
"""

from __future__ import annotations

import functools
from types import GeneratorType
from typing import Any, NamedTuple

import xxhash

from rewriter import debug
from rewriter.messages import told
from rewriter.state.baseline import Node, step_to
from rewriter.state.diff import DiffBuilder, Record
from rewriter.state.handler import Memory, Shard, TypeHandler, Unsavable, WeightName, layout_of
from rewriter.state.registry import HandlerRegistry
from rewriter.store import LoopSnapshot
from rewriter.store.export import spare_name

VERSION = 1
PROBLEM, ITEMS, WRAPS, STREAM, RNG = "@problem", "@items", "@wraps", "@stream", "@rng"
_DEEPEST_ITERATOR = 6


class Piece(NamedTuple):
    """A `Shard` as an old rank stored it."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]
    whole: tuple[int, ...] | None
    start: tuple[int, ...]
    is_summand: bool
    size: int
    """The bytes of the memory in which it lies."""
    data: memoryview | None
    """That memory, or None if it had not changed since the loop began."""
    digest: str | None


class Note(NamedTuple):
    """One old rank's share of one object."""

    number: int
    """That of the object's record."""
    values: dict[str, Any]
    """Plain values, and a `Piece` for each `Shard`."""


def take(builder: DiffBuilder) -> dict[str, Any]:
    """Return the notes on all the objects that a capture has reached."""
    found, context = builder.result, builder.baseline.context
    shares: dict[int, dict[str, Any]] = {}
    for address, (node, obj) in found.seen.items():
        if type(node.handler).share is not TypeHandler.share and (share := _share(node, obj)):
            shares[address] = share
        elif node.handler.is_rng:
            shares[address] = {RNG: True}
    for address, (_, obj) in found.seen.items():
        is_own = type(obj) is GeneratorType and obj.gi_frame and context.project.owns(obj.gi_code.co_filename)
        if is_own and not _draws_samples(context.handlers, obj, shares):
            shares[address] = {STREAM: True}
    notes = {}
    for address, share in shares.items():
        node = found.seen[address][0]
        values = {key: value for key, value in share.items() if type(value) is not Shard}
        shards = {key: value for key, value in share.items() if type(value) is Shard}
        if not all(id(shard.layout[0]) in found.seen for shard in shards.values()):
            values, shards = {PROBLEM: f"`{node.path()}` has shards that are not saved"}, {}
        pieces = {key: _locate(builder, shard) for key, shard in shards.items()}
        if WRAPS in values and id(values[WRAPS]) not in found.seen:  # The user has excluded it.
            continue
        if WRAPS in values:
            values[WRAPS] = _inside(builder, values[WRAPS])
        notes[_full_path(node)] = (builder.number(node), values, pieces)
    return {"version": VERSION, "notes": notes}


def memory_records(taken: dict[str, Any]) -> set[int]:
    """Return the records of the memory in which the shards lie that `take` has noted."""
    return {place[0] for _, _, pieces in taken["notes"].values() for place in pieces.values()}


def _share(node: Node, obj: Any) -> dict[str, Any] | None:
    """A failure here must cost only the change of ranks, and not the checkpoint."""
    try:
        return node.handler.share(obj)
    except Exception as error:
        debug.swallowed()
        return {PROBLEM: f"noting a rank's share of `{node.path()}` raised {told(error)}"}


def _locate(builder: DiffBuilder, shard: Shard) -> tuple[Any, ...]:
    node, memory = builder.result.seen[id(shard.layout[0])]
    assert isinstance(node.handler, Memory)
    return builder.number(node), *shard.layout[1:], *shard[1:], node.handler.size(memory)


def _inside(builder: DiffBuilder, model: Any) -> tuple[int, dict[str, int]]:
    """Return the records of a wrapped model and of its weights' memory, whose paths may lead through the wrapper."""
    seen = builder.result.seen
    weights = {name: id(memory) for name, memory in memories_of(seen[id(model)][0].handler, model).items()}
    numbers = {name: builder.number(seen[address][0]) for name, address in weights.items() if address in seen}
    return builder.number(seen[id(model)][0]), numbers


def memories_of(handler: TypeHandler, model: Any) -> dict[str, object]:
    """Return the memory of each of a model's weights, by a name that wrappers do not change."""
    weights = (handler.weights(model) or {}).items()
    return {name.plain if isinstance(name, WeightName) else name: layout_of(each)[0] for name, each in weights}


def _draws_samples(handlers: HandlerRegistry, iterator: Any, shares: dict[int, dict[str, Any]]) -> bool:
    level = [iterator]
    for _ in range(_DEEPEST_ITERATOR):
        if any(ITEMS in shares.get(id(each), ()) for each in level):
            return True
        parts: list[Any] = []
        for each in level:
            with debug.suppress(Unsavable):
                parts += handler.read(each).values() if (handler := handlers.of(each)) else ()
        level = [part for part in parts if hasattr(type(part), "__next__")]
    return False


def _full_path(node: Node) -> str:
    """Like `Node.path`, but with the scope and every step, so that no two objects have the same."""
    steps = []
    while node.parent is not None:
        steps.append(step_to(node.parent, node.key) or f".{node.key}")
        node = node.parent
    return "".join(reversed(steps))


def read(saved: dict[str, Any], snapshot: LoopSnapshot) -> dict[str, Note]:
    """Return the notes of one old rank's snapshot by path. `saved` is its unpickled objects."""
    tensors = {tensor.name: tensor for tensor in snapshot.tensors}
    digests = tensor_digests(snapshot)

    @functools.cache  # Chunks are joined once, however many shards lie in them.
    def stored(name: str) -> memoryview | None:
        return tensors[name].data if name in tensors else None

    def piece(number: int, *place: Any) -> Piece:
        record = saved["records"][number]
        if "bytes" in record:
            data = memoryview(bytearray(record["bytes"]))
        else:
            data = stored(record.get("tensor") or spare_name(record.get("digest")))  # type: ignore[assignment]
        return Piece(*place, data, digest_in(record, digests))  # type: ignore[call-arg]

    return {
        path: Note(number, values | {key: piece(*place) for key, place in pieces.items()})
        for path, (number, values, pieces) in saved["shares"]["notes"].items()
    }


def tensor_digests(snapshot: LoopSnapshot) -> dict[str, str]:
    return snapshot.stored.digests() if snapshot.stored else {}


def digest_in(record: Record, digests: dict[str, str]) -> str | None:
    """Return the digest of a record's memory, whether it is stored or left out."""
    if "bytes" in record:
        return xxhash.xxh3_128_hexdigest(record["bytes"])
    return digests.get(record["tensor"]) if "tensor" in record else record.get("digest")

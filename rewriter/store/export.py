"""Gathering a model's weights from the snapshots of a checkpoint into one plain safetensors file."""

import functools
import itertools
import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rewriter.errors import DetrainError
from rewriter.store import disk
from rewriter.store.problems import Damaged
from rewriter.store.snapshot import LoopSnapshot, StoredSnapshot, Tensor
from rewriter.store.tensorfile import ITEM_SIZES, TensorFile, aligned_order

_CODES: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}

SHARD = "shard"
"""The `dtype` of a view that is one rank's part of a weight. It has the real one in `of`."""


def spare_name(digest: str | None) -> str:
    """Name the tensor that holds a small weight which had not changed."""
    return f"@unchanged {digest}"


class Source(NamedTuple):
    """One rank's weight, as the runtime described it, and the snapshot that holds it. None if it is left to set-up."""

    view: dict[str, Any]
    snapshot: int | None

    @property
    def is_trained(self) -> bool:
        return self.snapshot is not None and self.view["tensor"] != spare_name(self.view.get("digest"))

    @property
    def is_missing(self) -> bool:
        return self.snapshot is None and math.prod(self.view.get("shape", ())) > 0


def find_models(
    snapshots: Sequence[StoredSnapshot], loaded: Sequence[LoopSnapshot] = ()
) -> dict[str, dict[str, Source]]:
    """Return each model's weights by `state_dict` key, as of the last snapshot that has the model.

    An array that was saved in chunks before it became a weight is found only by its bytes, in the `loaded` snapshots.
    """
    models: dict[str, dict[str, Source]] = {}
    by_digest: dict[str, tuple[int, str]] = {}

    def locate(view: dict[str, Any] | None, index: int, before: Source | None) -> Source:
        if view is None:
            return before or Source({}, None)
        if "digest" not in view:
            return Source(view, index)
        # By content and not by name: in an earlier snapshot the variable may have held another model.
        chunked = ((at, each) for at, snapshot in enumerate(loaded[:index]) for each in snapshot.chunked())
        alike = ((at, each.name) for at, each in chunked if view["digest"] and each.whole_digest == view["digest"])
        holder, name = by_digest.get(view["digest"]) or next(alike, (None, None))
        return Source(view | {"tensor": name}, holder)

    for index, snapshot in enumerate(snapshots):
        for name, digest in snapshot.digests().items():
            if name != spare_name(digest) or digest not in by_digest:
                by_digest[digest] = index, name
        for name, views in snapshot.meta.get("models", {}).items():
            before = models.get(name, {})
            models[name] = {key: locate(view, index, before.get(key)) for key, view in views.items()}
    return models


class Model:
    """One model in a checkpoint. `ranks` has its weights on the rank whose copy is wanted, and then on the others."""

    def __init__(self, ranks: dict[int, dict[str, Source]]) -> None:
        first, *_ = ranks
        self.sources = {
            key: {rank: each[key] for rank, each in ranks.items() if key in each}
            if source.view.get("dtype") == SHARD
            else {first: source}
            for key, source in ranks[first].items()
        }
        """For each weight, its sources by rank: one, or one for each shard."""

    def is_trained(self, key: str) -> bool:
        return any(source.is_trained for source in self.sources[key].values())

    def missing(self, key: str) -> list[str | None]:
        """Return the digests of a weight's memory that the checkpoint leaves to set-up."""
        return [source.view.get("digest") for source in self.sources[key].values() if source.is_missing]

    def plain_name(self, key: str) -> str:
        """Return a weight's key in the model without wrappers such as DDP's."""
        return str(next(iter(self.sources[key].values())).view.get("plain", key))

    def gather(
        self, keys: Iterable[str], chains: Mapping[int, list[LoopSnapshot]], remade: Mapping[str, memoryview]
    ) -> list[Tensor]:
        """Return whole weights, each laid out in row order. `remade` has the memory that is missing, by digest."""
        held = {rank: [{t.name: t for t in each.tensors} for each in chain] for rank, chain in chains.items()}

        @functools.cache  # Chunks are joined once, however many weights lie in them.
        def stored(rank: int, snapshot: int, name: str) -> memoryview:
            return held[rank][snapshot][name].data

        def read(key: str, rank: int, source: Source) -> memoryview:
            view = source.view
            if not math.prod(view["shape"]):
                return memoryview(b"")
            if source.snapshot is not None and view["tensor"] not in held[rank][source.snapshot]:
                raise Damaged(f"the checkpoint lacks the tensor that holds {key}; export from another one")
            memory = (
                remade[view["digest"]] if source.snapshot is None else stored(rank, source.snapshot, view["tensor"])
            )
            return in_row_order(memory, ITEM_SIZES[_dtype(key, view)], view["shape"], view["offset"], view["strides"])

        tensors = []
        for key in keys:
            view = next(iter(self.sources[key].values())).view
            dtype = _dtype(key, view)
            parts = [(source.view, read(key, rank, source)) for rank, source in self.sources[key].items()]
            data = _joined(key, parts, ITEM_SIZES[dtype]) if view["dtype"] == SHARD else parts[0][1]
            tensors.append(Tensor(key, dtype, tuple(view.get("whole", view["shape"])), data))
        return tensors


def _dtype(key: str, view: dict[str, Any]) -> str:
    dtype: str = view["of"] if view["dtype"] == SHARD else view["dtype"]
    if dtype not in ITEM_SIZES:
        raise DetrainError(
            f"{key} is not a plain tensor ({dtype}), so the model cannot be exported; "
            "resume the run and save the model from the script"
        )
    return dtype


def _joined(key: str, shards: list[tuple[dict[str, Any], memoryview]], item: int) -> memoryview:
    """Put shards together. Each is a box in the whole, or, with one number as its start, a stretch of its elements."""
    whole = shards[0][0]["whole"]
    distinct = {tuple(view["start"]): (view, data) for view, data in reversed(shards) if data.nbytes}
    if sum(data.nbytes for _, data in distinct.values()) != math.prod(whole) * item:
        raise DetrainError(f"not every shard of {key} is in the checkpoint; save the model from the script")
    result = memoryview(bytearray(math.prod(whole) * item))
    for start, (view, data) in distinct.items():
        outer = whole if len(start) == len(whole) else [math.prod(whole)]
        strides = [math.prod(outer[axis + 1 :]) * item for axis in range(len(outer))]
        # The shard's rows lie side by side from the last axis on which it is cut.
        cut = max((axis for axis, length in enumerate(view["shape"]) if length != outer[axis]), default=0)
        size = math.prod(view["shape"][cut:]) * item
        first = sum(map(operator.mul, start, strides))
        for number, row in enumerate(itertools.product(*map(range, view["shape"][:cut]))):
            goal = first + sum(map(operator.mul, row, strides))
            if not 0 <= goal <= len(result) - size:
                raise Damaged(f"a shard of {key} lies outside the weight; export from another checkpoint")
            result[goal : goal + size] = data[number * size : (number + 1) * size]
    return result


def in_row_order(
    storage: memoryview, item: int, shape: Sequence[int], offset: int, strides: Sequence[int]
) -> memoryview:
    """Return the bytes of a view of `storage`, copied only if they lie in another order. Strides count elements."""
    count = math.prod(shape)
    if count == 0:
        return memoryview(b"")
    packed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # Length, stride in the storage and stride in the result, shortest axis first.
    axes = sorted(axis for axis in zip(shape, strides, packed, strict=True) if axis[0] > 1)
    end = offset + item * (1 + sum((length - 1) * stride for length, stride, _ in axes))
    if offset < 0 or end > storage.nbytes or any(stride < 0 for _, stride, _ in axes):
        raise Damaged("a weight lies outside the tensor that should hold it; export from another checkpoint")
    if all(stride == wanted for _, stride, wanted in axes):
        return storage[offset:end]
    source = storage[offset:end].cast(_CODES[item])
    result = memoryview(bytearray(count * item))
    target = result.cast(_CODES[item])
    # The longest axis moves in one strided copy, which leaves the fewest turns to Python.
    length, stride, step = axes.pop()
    for index in itertools.product(*(range(axis[0]) for axis in axes)):
        start = sum(at * axis[1] for at, axis in zip(index, axes, strict=True))
        goal = sum(at * axis[2] for at, axis in zip(index, axes, strict=True))
        if stride:
            row = source[start : start + length * stride : stride]
        else:
            row = memoryview(source[start : start + 1].tobytes() * length).cast(_CODES[item])
        target[goal : goal + length * step : step] = row
    return result


def write_tensors(path: Path, tensors: list[Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file, all or nothing."""
    aside = path.with_name(f"{path.name}.{disk.token()}.tmp")
    try:
        with TensorFile(aside, tensors, metadata) as file:
            for tensor in aligned_order(tensors):
                file.add(tensor)
            file.finish()
        os.replace(aside, path)
    finally:
        disk.remove(aside)
    disk.sync_folder(path.parent)

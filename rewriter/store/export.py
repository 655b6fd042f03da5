"""Gathering a model's weights from the snapshots of a checkpoint into one plain safetensors file."""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from rewriter.errors import DetrainError
from rewriter.store import disk
from rewriter.store.problems import Damaged
from rewriter.store.snapshot import LoopSnapshot, StoredSnapshot, Tensor
from rewriter.store.tensorfile import ITEM_SIZES, TensorFile, aligned_order

_CODES: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}

# Which snapshot holds a weight, and the runtime's description of the view. None if the weight is left to set-up.
Source = tuple[int, dict[str, Any]] | None


def find_models(snapshots: Sequence[StoredSnapshot]) -> dict[str, dict[str, Source]]:
    """Return each model's weights by `state_dict` key, as of the last snapshot that has the model."""
    models: dict[str, dict[str, Source]] = {}
    by_digest: dict[str, tuple[int, str]] = {}

    def locate(view: dict[str, Any] | None, index: int, before: Source) -> Source:
        if view is None:
            return before
        if "digest" not in view:
            return index, view
        # By content and not by name: in an earlier snapshot the variable may have held another model.
        holder = by_digest.get(view["digest"])
        return holder and (holder[0], view | {"tensor": holder[1]})

    for index, snapshot in enumerate(snapshots):
        by_digest.update((tensor.extent.digest, (index, tensor.name)) for tensor in snapshot.tensors)
        for name, views in snapshot.meta.get("models", {}).items():
            before = models.get(name, {})
            models[name] = {key: locate(view, index, before.get(key)) for key, view in views.items()}
    return models


def gather(snapshots: list[LoopSnapshot], weights: dict[str, Source]) -> list[Tensor]:
    """Return the weights that are stored, each laid out in row order under its key."""
    held = [{tensor.name: tensor.data for tensor in snapshot.tensors} for snapshot in snapshots]
    tensors = []
    for key, source in weights.items():
        if source is None:
            continue
        index, view = source
        if view["dtype"] not in ITEM_SIZES:
            raise DetrainError(
                f"{key} is not a plain tensor ({view['dtype']}), so the model cannot be exported; "
                "resume the run and save the model from the script"
            )
        if view["tensor"] not in held[index]:
            raise Damaged(f"the checkpoint lacks the tensor that holds {key}; export from another one")
        shape, item = tuple(view["shape"]), ITEM_SIZES[view["dtype"]]
        data = in_row_order(held[index][view["tensor"]], item, shape, view["offset"], view["strides"])
        tensors.append(Tensor(key, view["dtype"], shape, data))
    return tensors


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

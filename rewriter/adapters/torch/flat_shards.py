"""Where the first FSDP's shards lie in the whole, for `export` and for another number of ranks.

Each unit has one flat parameter, cut into equal stretches. With `use_orig_params` the optimizer sees instead each
weight's part of this rank's stretch, which may be empty and then has no state. All of this is private to FSDP.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch

from rewriter.adapters.torch import pieces
from rewriter.adapters.torch.models import OptimizerHandler
from rewriter.plugin import PROBLEM, Host, Inexact, Piece, Shard

_PADDING = 42
"""What FSDP puts between the weights, and after them, with `use_orig_params`."""
Place = tuple[int, int, int]
"""Of a stretch: the length of the whole, its start, and its length without the padding."""


class Units:
    """Knows the unit of each flat parameter, and of each original one."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, handle: Any) -> None:
        for parameter in (handle.flat_param, *(handle.flat_param._params or ())):
            self._handles[id(parameter)] = handle

    def handle_of(self, parameter: Any) -> Any:
        is_sharded = vars(parameter).keys() & {"_is_flat_param", "_fsdp_flattened"}
        return self._handles.get(id(parameter)) if is_sharded else None

    def place(self, parameter: Any) -> Place:
        handle = self.handle_of(parameter)
        flat = handle.flat_param
        if parameter is not flat:
            index = next(index for index, each in enumerate(flat._params) if each is parameter)
            info = flat._shard_param_infos[index]
            return flat._numels[index], info.intra_param_start_idx or 0, info.numel_in_shard or 0
        # The padding at the end depends on the number of ranks, so it is no part of the whole.
        ends = zip(itertools.accumulate(flat._numels_with_padding), flat._is_padding_mask, strict=True)
        whole, length = max(end for end, is_padding in ends if not is_padding), flat._sharded_size.numel()
        start = handle.rank * length if handle.uses_sharded_strategy else 0
        return whole, start, max(0, min(length, whole - start))

    def shard(self, tensor: Any, place: Place, offset: int = 0) -> Shard:
        """Describe a stretch that begins `offset` elements into a contiguous tensor."""
        whole, start, length = place
        first = (tensor.storage_offset() + offset) * tensor.element_size()
        return Shard((tensor.untyped_storage(), pieces.CODES[tensor.dtype], (length,), first, (1,)), (whole,), (start,))

    def weights(self, handle: Any) -> Iterator[tuple[Any, str, Shard]]:
        """Yield the module, the name and this rank's part of each weight in a unit."""
        flat, found = handle.flat_param, {}
        for (name, module, _), shape, info in zip(
            flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True
        ):
            place = (0, info.intra_param_start_idx or 0, info.numel_in_shard or 0)
            found[module, name] = self.shard(flat, place, info.offset_in_shard or 0)._replace(whole=tuple(shape))
            yield module, name, found[module, name]
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            yield module, name, found[first_module, first_name]

    def share(self, flat: Any) -> dict[str, Any]:
        place = self.place(flat)
        note: dict[str, Any] = {"": self.shard(flat, place), "padding": _PADDING if flat._params else 0}
        if flat.grad is not None:
            note["grad"] = self.shard(flat.grad, place)
            note["with grad"] = [index for index, each in enumerate(flat._params or ()) if each.grad is not None]
        return note

    def reshard(self, flat: Any, notes: list[dict[str, Any]]) -> None:
        handle, place = self.handle_of(flat), self.place(flat)
        self.fill(flat, place, pieces.of(notes, ""))
        if gradients := pieces.of(notes, "grad"):
            flat.grad = torch.zeros_like(flat) if flat.grad is None else flat.grad
            self.fill(flat.grad, place, gradients)
        else:
            flat.grad = None
        if flat._params:
            flat._is_grad_none_mask[:] = [False] * len(flat._params)
            handle._use_sharded_grad_views()
            with_grad = {index for note in notes for index in note.get("with grad", ())}
            for index, parameter in enumerate(flat._params):
                parameter.grad = parameter.grad if index in with_grad else None

        def gather() -> torch.Tensor:
            if not handle.uses_sharded_strategy:
                return flat
            stretches = [torch.empty_like(flat, device=handle.device) for _ in range(handle.world_size)]
            torch.distributed.all_gather(stretches, flat.detach().to(handle.device), group=handle.process_group)
            return torch.cat(stretches)

        pieces.check_unchanged(gather, pieces.of(notes, ""), notes[0]["padding"])

    @staticmethod
    def fill(tensor: Any, place: Place, found: list[Piece]) -> None:
        whole, start, length = place
        pieces.fill(tensor.detach().view(-1)[:length], (start,), (whole,), found)


class FlatOptimizer(OptimizerHandler):
    """Ranks differ in which weights have state, so another number of ranks builds all the state from the notes."""

    def __init__(self, host: Host, units: Units) -> None:
        super().__init__(host)
        self._units = units

    def _is_flat(self, obj: Any) -> bool:
        return any(map(self._units.handle_of, self.parameters(obj)))

    def ranked_parts(self, obj: Any) -> Collection[Any]:
        return ("state",) if self._is_flat(obj) else ()

    def share(self, obj: Any) -> dict[str, Any] | None:
        if not self._is_flat(obj):
            return super().share(obj)
        note: dict[str, Any] = {}
        for index, parameter in enumerate(self.parameters(obj)):
            place = self._units.place(parameter) if self._units.handle_of(parameter) else None
            for name, value in obj.state.get(parameter, {}).items() if parameter.numel() else ():
                if value is None or type(value) in (bool, int, float):
                    note[f"{index} {name}"] = value
                elif not torch.is_tensor(value) or (place and value.ndim and value.shape != parameter.shape):
                    return {PROBLEM: f"the optimizer's `{name}` is not one number for each element of a weight"}
                elif place and value.ndim:
                    note[f"{index} {name}"] = self._units.shard(value, place)
                else:
                    note[f"{index} {name}"] = self.copy_of(value)
                    note[f"{index} {name} on the CPU"] = value.is_cpu
        return note | {"@flat": True}

    def reshard(self, obj: Any, notes: list[dict[str, Any]]) -> None:
        if self._is_flat(obj) != ("@flat" in notes[0]):
            raise Inexact("has sharded weights on only one of the two numbers of ranks")
        merged = {key: value for note in reversed(notes) for key, value in note.items()}
        parameters = self.parameters(obj)
        for key, value in merged.items() if merged.pop("@flat", False) else ():
            index, name = key.split(" ", 1)
            parameter = parameters[int(index)]
            if key.endswith(" on the CPU") or not parameter.numel():
                continue
            state = obj.state[parameter]
            if type(value) is not Piece:
                state[name] = value
            elif value.whole is None and value.data is not None:
                device = "cpu" if merged[f"{key} on the CPU"] else parameter.device
                state[name] = pieces.stored(value).to(device, copy=True)
            elif value.whole is not None:
                found = pieces.of(notes, key)
                if name not in state and any(each.data is None and math.prod(each.shape) for each in found):
                    raise Inexact(f"no longer starts with a `{name}`")
                if name not in state:
                    state[name] = torch.zeros_like(parameter, dtype=pieces.DTYPES[value.dtype])
                self._units.fill(state[name], self._units.place(parameter), found)

"""A `DTensor`, as `fully_shard` makes them, says which box of the whole tensor a rank holds.

Nothing public gives the box's place, hence the private function that `install` names.
"""

from __future__ import annotations

import importlib
from collections.abc import Collection
from typing import Any

from rewriter.adapters.torch import pieces
from rewriter.adapters.torch.tensors import WrapperHandler
from rewriter.plugin import PROBLEM, Host, Shard, require


def install(host: Host, module: Any) -> None:
    places = importlib.import_module(f"{module.__name__}._utils")
    require(places, "compute_local_shape_and_global_offset")
    host.register(module.DTensor, Distributed(host, module, places.compute_local_shape_and_global_offset))


class Distributed(WrapperHandler):
    def __init__(self, host: Host, module: Any, locate: Any) -> None:
        self._host, self._plain, self._locate = host, (module.Shard, module.Replicate), locate
        self._places: dict[Any, Any] = {}

    def _place(self, obj: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shape of this rank's shard, and where it begins."""
        key = obj.shape, obj.device_mesh, tuple(obj.placements)
        if key not in self._places:
            self._places[key] = tuple(tuple(map(int, each)) for each in self._locate(*key))
        return self._places[key]

    def share(self, obj: Any) -> dict[str, Any] | None:
        if any(placement.is_partial() for placement in obj.placements):
            return None if obj.numel() == 1 else {PROBLEM: "a DTensor holds sums that the ranks have yet to reduce"}
        local = obj._local_tensor
        layout = (handler := self._host.handler_of(local)) and handler.layout(local)
        if not layout or not all(type(placement) in self._plain for placement in obj.placements):
            return {PROBLEM: f"a DTensor of {type(local).__name__} with {obj.placements} cannot be resharded"}
        return {"": Shard(layout, tuple(obj.shape), self._place(obj)[1])}

    def ranked_parts(self, obj: Any) -> Collection[Any]:
        return ("_local_tensor",)

    def reshard(self, obj: Any, notes: list[dict[str, Any]]) -> None:
        shape, start = self._place(obj)
        if obj._local_tensor.shape != shape:  # It was made inside the loop, and has come back as the donor had it.
            obj._local_tensor = obj._local_tensor.new_empty(shape)
        found = pieces.of(notes, "")
        pieces.fill(obj._local_tensor, start, obj.shape, found)
        pieces.check_unchanged(obj.detach().full_tensor, found)

"""The first FSDP, `FullyShardedDataParallel`. A rank saves its shard of each flat parameter, and its gradient.

The wrapper's other attributes are machinery that the first pass builds, and the modules' weights between passes are
views of a buffer that has been freed. Nothing public tells these apart, hence the private names.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._flat_param import FlatParamHandle

from rewriter.adapters.torch import flat_shards, models
from rewriter.plugin import IGNORED, Host, Parts, SaveLater, Shard, TypeHandler, Weight, debug, require


def install(host: Host) -> None:
    require(FlatParamHandle, "_free_unsharded_flat_param")
    units = flat_shards.Units(host)
    flat = Flat(units)
    ordinary: Any = None

    def choose(tensor: Any) -> TypeHandler | None:
        if _is_flat(tensor):
            return flat
        return IGNORED if type(tensor) is torch.Tensor and _is_flat(tensor._base) else ordinary(tensor)

    def wrap(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal ordinary
        # Only now, so that scripts without it do not pay for the test.
        if ordinary is None:
            ordinary = host.register(torch.Tensor, choose)
            host.register(torch.optim.Optimizer, flat_shards.FlatOptimizer(host, units))
        original(wrapper, *args, **kwargs)
        if wrapper._handle:
            require(wrapper._handle.flat_param, "_is_flat_param")
            units.add(wrapper._handle)

    host.wrap(FullyShardedDataParallel, "__init__", wrap)
    host.register(FullyShardedDataParallel, FlatWrapper(host, units))
    host.register(FlatParamHandle, IGNORED)


def _is_flat(tensor: Any) -> bool:
    return "_is_flat_param" in getattr(tensor, "__dict__", ())


class Flat(TypeHandler):
    def __init__(self, units: flat_shards.Units) -> None:
        self._units = units

    def read(self, obj: Any) -> Parts:
        return {"@": obj.untyped_storage(), "grad": obj.grad, "none": getattr(obj, "_is_grad_none_mask", None)}

    def unreadable(self, obj: Any) -> str | None:
        if obj.grad is not None and obj.grad.shape != obj.shape:
            raise SaveLater("FSDP holds gradients that it has yet to reduce")
        return None

    def write(self, obj: Any, parts: Parts) -> None:
        obj.grad = parts["grad"]

    def share(self, obj: Any) -> dict[str, Any]:
        return self._units.share(obj)

    def ranked_parts(self, obj: Any) -> Collection[Any]:
        return "@", "grad"

    def reshard(self, obj: Any, notes: list[dict[str, Any]]) -> None:
        self._units.reshard(obj, notes)


class FlatWrapper(TypeHandler):
    def __init__(self, host: Host, units: flat_shards.Units) -> None:
        self._host, self._units = host, units

    def weights(self, obj: Any) -> dict[str, Weight | Shard] | None:
        return models.weights_of(self._host, obj)

    def flattened(self, obj: Any) -> list[tuple[Any, str, Any]]:
        """Return the module, the name and the shard of each weight that this wrapper has taken into its own."""
        with debug.suppress(AttributeError, KeyError, ValueError):  # Only `export` is the worse for it.
            return list(self._units.weights(obj._handle)) if obj._handle else []
        return [(obj, "", (obj, "FlatParameter", (), 0, ()))]

    def read(self, obj: Any) -> Parts:
        flat = obj._handle and obj._handle.flat_param
        return {"_modules": obj._modules, "training": obj.training, "_flat_param": flat, "@always written": []}

    def write(self, obj: Any, parts: Parts) -> None:
        obj.training = parts["training"]
        # An evaluation above the loop leaves the root gathered, and that copy has the weights of before.
        if obj._handle and hasattr(obj._handle.flat_param, "_full_param_padded"):
            obj._handle._free_unsharded_flat_param()

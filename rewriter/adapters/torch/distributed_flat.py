"""The first FSDP, `FullyShardedDataParallel`. A rank saves its shard of each flat parameter, and its gradient.

The wrapper's other attributes are machinery that the first pass builds, and the modules' weights between passes are
views of a buffer that has been freed. Nothing public tells these apart, hence the private names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._flat_param import FlatParamHandle

from rewriter.patching.patcher import require
from rewriter.state.handler import NotNow, Parts, TypeHandler
from rewriter.state.registry import HANDLE

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    require(FlatParamHandle, "_free_unsharded_flat_param")
    handlers, flat = process.handlers, Flat()
    ordinary: Any = handlers._registered[torch.Tensor]

    def choose(tensor: Any) -> TypeHandler | None:
        if _is_flat(tensor):
            return flat
        return HANDLE if type(tensor) is torch.Tensor and _is_flat(tensor._base) else ordinary(tensor)

    def wrap(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
        handlers.register(torch.Tensor, choose)  # Only now, so that scripts without it do not pay for the test.
        original(wrapper, *args, **kwargs)
        if wrapper._handle:
            require(wrapper._handle.flat_param, "_is_flat_param")

    process.patcher.wrap(FullyShardedDataParallel, "__init__", wrap)
    handlers.register(FullyShardedDataParallel, Wrapper())
    handlers.register(FlatParamHandle, HANDLE)


def _is_flat(tensor: Any) -> bool:
    return "_is_flat_param" in getattr(tensor, "__dict__", ())


class Flat(TypeHandler):
    def read(self, obj: Any) -> Parts:
        return {"@": obj.untyped_storage(), "grad": obj.grad, "none": getattr(obj, "_is_grad_none_mask", None)}

    def unreadable(self, obj: Any) -> str | None:
        if obj.grad is not None and obj.grad.shape != obj.shape:
            raise NotNow("FSDP holds gradients that it has yet to reduce")
        return None

    def write(self, obj: Any, parts: Parts) -> None:
        obj.grad = parts["grad"]


class Wrapper(TypeHandler):
    def read(self, obj: Any) -> Parts:
        flat = obj._handle and obj._handle.flat_param
        return {"_modules": obj._modules, "training": obj.training, "_flat_param": flat, "@always written": []}

    def write(self, obj: Any, parts: Parts) -> None:
        obj.training = parts["training"]
        # An evaluation above the loop leaves the root gathered, and that copy has the weights of before.
        if obj._handle and hasattr(obj._handle.flat_param, "_full_param_padded"):
            obj._handle._free_unsharded_flat_param()

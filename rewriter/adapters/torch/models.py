"""Modules and optimizers are ordinary instances; this adds what `export` and a run's identity need of them."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from rewriter.plugin import (
    CONSTANT,
    Host,
    Instance,
    Parts,
    Recreated,
    Shard,
    TypeHandler,
    Weight,
    WeightName,
    debug,
    imported,
)

_MACHINERY = (
    "torch._C torch._dynamo torch._functorch torch._inductor torch._ops torch.autograd.profiler torch.cuda.graphs "
    "torch.distributed.device_mesh torch.distributed.distributed_c10d torch.fx.graph torch.jit "
    "torch.nn.attention torch.profiler"
)
"""Compiled code and its caches, profilers, and descriptions of this launch. The next step makes any of them again."""
_TABLES = {"_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"}
_UNNAMED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""The wrappers that keep their child's name out of a `state_dict`."""
SHARDED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""FSDP2's weights, by the `id` of the gathered copies that an evaluation leaves in their modules."""


def install(host: Host) -> None:
    host.register_external(*_MACHINERY.split())
    host.register("torch.nn.attention.flex_attention", None)  # A block mask is made of tensors.
    host.register(torch.nn.Module, ModuleHandler(host))
    host.register(torch.optim.Optimizer, OptimizerHandler(host))
    # TorchScript is being removed from PyTorch.
    for name, handler in {
        "ScriptModule": Scripted(),
        "ScriptFunction": TypeHandler(),
        "ScriptObject": CONSTANT,
    }.items():
        if cls := getattr(getattr(torch, "jit", None), name, None) or getattr(torch, name, None):
            host.register(cls, handler)
    for limits in (torch.finfo, torch.iinfo):
        host.register(limits, Recreated(lambda obj: (type(obj), (getattr(torch, obj.dtype),))))
    # An operator's class is private, and its text is its path under `torch.ops`.
    for operator in (torch.ops.aten.add, torch.ops.aten.add.Tensor):
        host.register(type(operator), Recreated(lambda obj: (imported, ("torch", f"ops.{obj}"))))


class ModuleHandler(Instance):
    def __init__(self, host: Host) -> None:
        self._host = host

    def weights(self, obj: Any) -> dict[str, Weight | Shard] | None:
        return weights_of(self._host, obj)


def weights_of(host: Host, model: Any) -> dict[str, Weight | Shard] | None:
    """Find what `state_dict` would give. That would run the script's hooks, and for shards talk to the other ranks."""
    found: dict[str, Weight | Shard] = {}
    flattened: dict[int, dict[str, Any]] = {}
    waiting = [("", "", model)]
    for prefix, plain, module in waiting:
        own = vars(module)
        if not own.keys() >= _TABLES:  # Only `export` is the worse for it.
            return None
        if "_fsdp_wrapped_module" in own["_modules"] and (find := getattr(host.handler_of(module), "flattened", None)):
            for holder, name, shard in find(module):
                flattened.setdefault(id(holder), {})[name] = shard
        weights = flattened.get(id(module), {}).copy()
        buffers = {name: b for name, b in own["_buffers"].items() if name not in own["_non_persistent_buffers_set"]}
        for name, held in (*own["_parameters"].items(), *buffers.items()):
            tensor = SHARDED.get(id(held), held) if SHARDED else held
            if name not in weights and name != "_flat_param" and (handler := host.handler_of(tensor)):
                # A tensor with no plain layout is listed by its class, so that `export` refuses it by name.
                weights[name] = (
                    handler.layout(tensor) or _shard(handler, tensor) or (tensor, type(tensor).__name__, (), 0, ())
                )
        for name, weight in weights.items():
            found[prefix + name if prefix == plain else WeightName(prefix + name, plain + name)] = weight
        if len(waiting) < 100_000:  # A module that holds its parent would never end.
            is_parallel = isinstance(module, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel))
            for name, child in own["_modules"].items():
                step = "" if name in _UNNAMED else f"{name}."
                if child is not None:
                    waiting.append((prefix + step, plain + step * (not is_parallel and name != "_orig_mod"), child))
    return found


def _shard(handler: TypeHandler, tensor: Any) -> Shard | None:
    with debug.suppress(Exception):  # Only `export` is the worse for it.
        return (handler.share(tensor) or {}).get("")
    return None


class Scripted(TypeHandler):
    """TorchScript keeps a module's attributes in C++."""

    def read(self, obj: Any) -> Parts:
        tensors = (*obj.named_parameters(), *obj.named_buffers())
        return {**dict(tensors), **{f"@{name}": module.training for name, module in obj.named_modules()}}

    def write(self, obj: Any, parts: Parts) -> None:
        modules, now = dict(obj.named_modules()), self.read(obj)
        for name, part in parts.items():
            if name.startswith("@"):
                modules[name[1:]].training = part
            elif now.get(name) is not part:
                holder, _, attribute = name.rpartition(".")
                setattr(modules[holder], attribute, part)


class OptimizerHandler(Instance):
    def __init__(self, host: Host) -> None:
        self._host = host

    @staticmethod
    def parameters(obj: Any) -> list[Any]:
        return [each for group in vars(obj).get("param_groups", ()) for each in group["params"]]

    def copy_of(self, value: Any) -> Shard | None:
        """Describe a tensor of which each rank has a copy."""
        layout = torch.is_tensor(value) and (handler := self._host.handler_of(value)) and handler.layout(value)
        return Shard(layout) if layout else None

    def share(self, obj: Any) -> dict[str, Any] | None:
        """State that is no shard must be the same on all ranks. `ZeroRedundancyOptimizer`'s is not."""
        state = vars(obj).get("state") if self._host.ranks > 1 else None
        values = ((index, state.get(each, {})) for index, each in enumerate(self.parameters(obj))) if state else ()
        copies = ((f"{index} {name}", self.copy_of(each)) for index, own in values for name, each in own.items())
        return {key: shard for key, shard in copies if shard}

    def settings(self, obj: Any) -> str | None:
        groups = vars(obj).get("param_groups", ())
        shown = [{name: value for name, value in group.items() if _is_setting(value)} for group in groups]
        words = [", ".join(f"{name}={value!r}" for name, value in group.items()) for group in shown]
        # The groups may have come from a set, so they are put in the order of what they hold.
        held = [sorted(map(_shape, group.get("params", ()))) for group in groups]
        by_contents = [text for _, text in sorted(zip(held, words, strict=True))]
        return _Settings(*(f"{type(obj).__name__}({'; '.join(each[:8])})" for each in (by_contents, words)))


def _shape(weight: Any) -> tuple[int, ...]:
    return () if torch.nn.parameter.is_lazy(weight) else tuple(getattr(weight, "shape", ()))


class _Settings(str):
    """A text that also equals the one which runs of state 1 recorded."""

    earlier: str

    def __new__(cls, text: str, earlier: str = "") -> _Settings:
        made = super().__new__(cls, text)
        made.earlier = earlier
        return made

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.earlier)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _is_setting(value: object) -> bool:
    """Switches are left out: releases add new ones."""
    numbers = value if type(value) is tuple else (value,)
    return all(type(number) in (int, float) for number in numbers)

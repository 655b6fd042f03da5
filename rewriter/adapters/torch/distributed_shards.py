"""FSDP2, `fully_shard`. Each rank saves its own shards; the next pass makes the gathered copies and buffers again.

Nothing public tells a shard from a gathered copy without a collective, hence the private parts that are required here.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from rewriter.adapters.torch.models import SHARDED, ModuleHandler
from rewriter.plugin import IGNORED, External, Host, Parts, SaveLater, require

_SWITCHES = ("reduce_grads", "all_reduce_grads", "reshard_after_backward", "gradient_divide_factor")


def install(host: Host) -> None:
    """Each of these was public under a private name first."""
    for module in ("torch.distributed.tensor.placement_types", "torch.distributed._tensor.placement_types"):
        host.on_import(module, lambda found: host.register_plain(found.Placement))
    packages: set[str] = set()

    def found(module: Any) -> None:
        if not hasattr(module, "FSDPModule"):
            return
        package = module.FSDPModule.reshard.__module__.rpartition(".")[0]  # The class claims the public module.
        if package not in packages:
            packages.add(package)
            with host.feature("saving `fully_shard`", sole_saver_of=(module.FSDPModule,)):
                _install(host, package)

    for module in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"):
        host.on_import(module, found)


def _install(host: Host, package: str) -> None:
    contract = importlib.import_module("torch.distributed._composable.contract")
    FSDPParam = importlib.import_module(f"{package}._fsdp_param").FSDPParam
    FSDPParamGroup = importlib.import_module(f"{package}._fsdp_param_group").FSDPParamGroup
    FSDPState = importlib.import_module(f"{package}._fsdp_state").FSDPState

    # These attributes have other names in each process. What they hold is also reached through the module's hooks.
    require(contract, "STATE_KEY", "REGISTRY_KEY")
    host.patch(ModuleHandler, "ignored", ModuleHandler.ignored | {contract.STATE_KEY, contract.REGISTRY_KEY})

    def gather(original: Callable[..., None], parameter: Any, *args: Any, **kwargs: Any) -> None:
        original(parameter, *args, **kwargs)
        host.exclude(parameter._unsharded_param)
        SHARDED[id(parameter._unsharded_param)] = parameter.sharded_param

    require(FSDPParam, "_setattr_on_modules")
    require(FSDPParamGroup, "_to_sharded")
    host.wrap(FSDPParam, "init_unsharded_param", gather)
    host.register(FSDPParam, IGNORED)
    host.register(FSDPParamGroup, GroupHandler())
    host.register(FSDPState, State())


class State(External):
    def read(self, obj: Any) -> Parts:
        groups = obj._fsdp_param_groups if hasattr(obj, "_fsdp_param_groups") else [obj._fsdp_param_group]
        return dict(enumerate(groups))


class GroupHandler(External):
    phase = 5  # After the modules, whose parameters it puts right.

    def read(self, obj: Any) -> Parts:
        shards = {index: parameter.sharded_param for index, parameter in enumerate(obj.fsdp_params)}
        switches = {name: getattr(obj, name) for name in _SWITCHES if hasattr(obj, name)}
        return {**shards, **switches, "@always written": []}

    def unreadable(self, obj: Any) -> str | None:
        for parameter in obj.fsdp_params:
            gathered = getattr(parameter, "_unsharded_param", None)
            unreduced = (parameter.unsharded_accumulated_grad, getattr(gathered, "grad", None))
            if any(each is not None for each in (*unreduced, obj._partial_reduce_output)):
                raise SaveLater("FSDP holds gradients that it has yet to reduce")
        return None

    def write(self, obj: Any, parts: Parts) -> None:
        """An evaluation above the loop leaves the root gathered, and that copy has the weights of before."""
        obj._to_sharded()
        for parameter in obj.fsdp_params:
            parameter._setattr_on_modules(parameter.sharded_param)
        vars(obj).update((name, parts[name]) for name in _SWITCHES if name in parts)

"""torch.distributed: find the ranks that no launcher announced, and install the parts for DDP and FSDP."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from rewriter.plugin import Host

_MAY_HAVE_RANKS = re.compile(rb"distributed|[aA]ccelerate|Fabric")


def install(host: Host) -> None:
    dist = torch.distributed
    if not dist.is_available():
        return
    with host.feature("finding the ranks that no launcher announced"):
        _follow_groups(host)
    host.install_features(
        __package__, distributed_ddp="saving DistributedDataParallel", distributed_shards="saving `fully_shard`"
    )

    def install_dtensor(module: Any) -> None:
        with host.feature("resharding DTensors"):
            from rewriter.adapters.torch import distributed_dtensor

            distributed_dtensor.install(host, module)

    def prepare_for_other_ranks() -> None:
        with host.feature("going on with another number of ranks"):
            from rewriter.adapters.torch import dealing

            dealing.install(host)
            host.take_shares()

    def install_flat(fsdp: Any) -> None:
        with host.feature("saving FullyShardedDataParallel", sole_saver_of=(fsdp.FullyShardedDataParallel,)):
            from rewriter.adapters.torch import distributed_flat

            distributed_flat.install(host)

    host.on_import("torch.distributed.fsdp", install_flat)
    host.on_import("torch.distributed.tensor", install_dtensor)
    if host.ranks > 1:
        prepare_for_other_ranks()
    else:  # Only a script that can have ranks pays for the notes.
        host.when_source_has(_MAY_HAVE_RANKS, prepare_for_other_ranks)


def _follow_groups(host: Host) -> None:
    dist = torch.distributed
    signature = inspect.signature(dist.init_process_group)

    def init(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        method = signature.bind(*args, **kwargs).arguments.get("init_method")
        host.found_ranks(dist.get_rank(), dist.get_world_size(), method or "env://")

    host.wrap(dist.distributed_c10d, "init_process_group", init)
    for module in (dist, dist.device_mesh):
        if hasattr(module, "init_process_group"):
            host.patch(module, "init_process_group", dist.distributed_c10d.init_process_group)

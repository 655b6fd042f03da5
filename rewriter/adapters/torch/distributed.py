"""torch.distributed: find the ranks that no launcher announced, and wake the parts for DDP and FSDP."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import torch

from rewriter.distributed import joining, rank_info
from rewriter.plugin import Host
from rewriter.runtime import startup
from rewriter.store.locks import host


def install(host: Host) -> None:
    dist = torch.distributed
    if not dist.is_available():
        return
    with host.feature("finding the ranks that no launcher announced"):
        _follow_groups(host)
    host.install_features(
        __package__, distributed_ddp="saving DistributedDataParallel", distributed_shards="saving `fully_shard`"
    )

    def install_flat(fsdp: Any) -> None:
        with host.feature("saving FullyShardedDataParallel", sole_saver_of=(fsdp.FullyShardedDataParallel,)):
            from rewriter.adapters.torch import distributed_flat

            distributed_flat.install(host)

    host.on_import("torch.distributed.fsdp", install_flat)


def _follow_groups(host: Host) -> None:
    dist = torch.distributed
    signature = inspect.signature(dist.init_process_group)

    def init(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        method = signature.bind(*args, **kwargs).arguments.get("init_method")
        _seat(host._process, dist.get_rank(), dist.get_world_size(), method or "env://")

    host.wrap(dist.distributed_c10d, "init_process_group", init)
    for module in (dist, dist.device_mesh):
        if hasattr(module, "init_process_group"):
            host.patch(module, "init_process_group", dist.distributed_c10d.init_process_group)


def _seat(process: Any, rank: int, ranks: int, method: str) -> None:
    if ranks == 1 or (process.session is None and not process.child):
        return
    if process.child:
        address = os.environ.get("MASTER_ADDR") if method.startswith("env:") else urlsplit(method).hostname
        local = rank_info.is_loopback(address) or os.environ.get("LOCAL_WORLD_SIZE") == str(ranks)
        launch = f"{ranks} {method} {address} {os.environ.get('MASTER_PORT')} {host() if local else ''}"
        startup.start_rank(process, rank_info.RankInfo(rank, ranks, launch, local, address))
    elif process.ranks != ranks:
        joining.stand_down(
            process,
            f"the script makes itself rank {rank} of {ranks}, which its environment did not say when it started; "
            "set RANK and WORLD_SIZE, or start it with torchrun",
        )

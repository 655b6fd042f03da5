"""PyTorch: seeding and deterministic kernels, tensors, models, and data loaders."""

from __future__ import annotations

import torch

from rewriter.plugin import Host, Writer

WRITERS = {
    "torch": [
        Writer("serialization.save", 1, "f", alias="save"),
        Writer("jit.save", 1, "f"),
        Writer("jit.ScriptModule.save", 1, "f"),
        Writer("profiler.profile.export_chrome_trace", 1, "path"),
    ]
}


def install(host: Host) -> None:
    host.install_features(
        __name__,
        seeding="seeding",
        devices="saving the seeds of a device that has not started",
        kernels="the choice of deterministic kernels",
        attention="deterministic attention",
        alerts="naming operations that have no deterministic form",
        recurrent="saving the dropout state of cuDNN's recurrent layers",
    )
    with host.feature("saving tensors", sole_saver_of=(torch.Tensor,)):
        from rewriter.adapters.torch import tensors

        tensors.install(host)
    host.install_features(
        __name__,
        models="saving modules and optimizers",
        replay="moving a DataLoader by replay",
        loaders="saving a DataLoader's workers",
        uninitialised="zeroing what `torch.empty` makes",
        pools="giving a pool's tasks their own RNGs",
        distributed="torch.distributed",
    )

"""PyTorch: seeding and deterministic kernels, tensors, models, and data loaders."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rewriter.adapters.torch import distributed, files, loaders, models, pools, seeding, tensors

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def install(process: Process) -> None:
    for part in (seeding, tensors, models, loaders, files, pools, distributed):
        part.install(process)

"""Choose deterministic kernels."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    if not process.settings.deterministic:
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when CUDA starts.
    with process.feature("deterministic cuDNN"):
        cudnn = torch.backends.cudnn
        cudnn.benchmark, cudnn.deterministic = False, True
        for name, value in (("benchmark", False), ("deterministic", True)):
            # Many scripts turn benchmarking on below our header, and it picks kernels by the clock.
            process.patcher.set(type(cudnn), name, property(lambda _, value=value: value, lambda _, wanted: None))  # type: ignore[misc]
    # The public function imports the whole compiler, which takes seconds, and then makes the private call.
    getattr(torch._C, "_set_deterministic_algorithms", torch.use_deterministic_algorithms)(True, warn_only=True)
    process.on_import("torch._inductor.config", _choose_compiled_kernels)
    process.patcher.wrap(torch, "use_deterministic_algorithms", _stay_deterministic)
    # Filling every new tensor with NaN finds bugs, but costs time and changes no sound script's numbers.
    torch.utils.deterministic.fill_uninitialized_memory = False


def _stay_deterministic(original: Callable[..., None], mode: bool, **options: Any) -> None:
    """Scripts and `Trainer(deterministic=False)` turn it off so that every operation runs, which `warn_only` allows."""
    original(mode, **options) if mode is not False else original(True, warn_only=True)


def _choose_compiled_kernels(config: Any) -> None:
    if hasattr(config, "deterministic"):
        config.deterministic = True

"""Choose deterministic kernels."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from rewriter.plugin import Host


def install(host: Host) -> None:
    if not host.deterministic:
        return
    if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
        host.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when CUDA starts.
    with host.feature("deterministic cuDNN"):
        cudnn = torch.backends.cudnn
        for name, value in (("benchmark", False), ("deterministic", True)):
            host.patch(cudnn, name, value)
            # Many scripts turn benchmarking on below our header, and it picks kernels by the clock.
            host.patch(type(cudnn), name, property(lambda _, value=value: value, lambda _, wanted: None))  # type: ignore[misc]
    # The public function imports the whole compiler, which takes seconds, and then makes the private call.
    switch = getattr(torch._C, "_set_deterministic_algorithms", torch.use_deterministic_algorithms)
    mode, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    switch(True, warn_only=True)
    host.on_undo(lambda: switch(mode, warn_only=warn_only))
    host.on_import("torch._inductor.config", lambda config: _choose_compiled_kernels(host, config))
    host.wrap(torch, "use_deterministic_algorithms", _stay_deterministic)
    # Filling every new tensor with NaN finds bugs, but costs time and changes no sound script's numbers.
    host.patch(torch.utils.deterministic, "fill_uninitialized_memory", False)


def _stay_deterministic(original: Callable[..., None], mode: bool, **options: Any) -> None:
    """Scripts and `Trainer(deterministic=False)` turn it off so that every operation runs, which `warn_only` allows."""
    original(mode, **options) if mode is not False else original(True, warn_only=True)


def _choose_compiled_kernels(host: Host, config: Any) -> None:
    if hasattr(config, "deterministic"):
        # Its settings lie in a table of its own, where `patch` would not find the old value.
        host.on_undo(functools.partial(setattr, config, "deterministic", config.deterministic))
        config.deterministic = True

"""PyTorch's loaders, models and optimizers."""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from rewriter import debug
from rewriter.adapters.probes.calls import Watcher


def install(watcher: Watcher) -> None:
    # Each class has a `step` of its own, which PyTorch itself replaces when the first instance is made.
    def watch_step(optimizer: Any, _: object = None) -> None:
        watcher.watch_method(type(optimizer), "step", "optimizer")

    def stepped(optimizer: Any, *_: object) -> None:
        watch_step(optimizer)  # It may be older than the trace.
        watcher.updated(optimizer, f"{type(optimizer).__name__}.step")

    def began(loader: Any, iterator: Any) -> None:
        watcher.began_drawing(iterator, _describe(loader))

    watcher.watch_method(torch.nn.Module, "__call__", "model", like="forward")
    watcher.watch_method(torch.optim.Optimizer, "__init__", "optimizer", then=watch_step)
    watcher.watch_method(DataLoader, "__init__", "loader")
    watcher.watch_method(DataLoader, "__iter__", "loader", then=began)
    watcher.undo.callback(register_optimizer_step_post_hook(stepped).remove)


def _describe(loader: Any) -> str:
    parts = [f"{type(loader).__name__} over {type(loader.dataset).__name__}"]
    with debug.suppress(TypeError, NotImplementedError):
        parts.append(f"{len(loader)} batches" + (f" of {loader.batch_size}" if loader.batch_size else ""))
    if isinstance(loader.sampler, torch.utils.data.RandomSampler):
        parts.append("shuffled")
    if loader.num_workers:
        parts.append(f"{loader.num_workers} workers")
    return ", ".join(parts)

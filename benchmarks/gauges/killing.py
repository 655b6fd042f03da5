"""The job that each contender for goodput trains, and its sudden end at the step that `KILL_AT` names."""

import hashlib
import os
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from benchmarks.gauges import watch

EPOCHS, BATCH = 3, 256
_KILL_AT = int(os.environ.get("KILL_AT", 0))
_done: list[int] = []


def job(steps: int) -> tuple[Dataset[Any], nn.Module]:
    """Return the data, and a model that makes 26 MB of state with Adam."""
    torch.manual_seed(0)
    size = steps // EPOCHS * BATCH
    data = TensorDataset(torch.randn(size, 128), torch.randint(10, (size,)))
    blocks = [layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.LayerNorm(512), nn.ReLU())]
    return data, nn.Sequential(nn.Linear(128, 512), *blocks, nn.Dropout(0.1), nn.Linear(512, 10))


def stepped(step: int) -> None:
    """Like SIGKILL, this runs no handler and lets no thread finish."""
    _done.append(step)
    if step == _KILL_AT:
        watch.report(steps=len(_done))
        os._exit(0)


def finished(model: nn.Module) -> None:
    weights = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters()))
    watch.report(steps=len(_done), weights=weights.hexdigest())

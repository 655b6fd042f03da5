"""The model that the rows about large state share: 100 weights, which with Adam's moments make 300 tensors."""

import math
import os
from pathlib import Path
from typing import Any

import torch


def build(megabytes: float, copies: int = 3) -> Any:
    """Return a model of which `copies` times the weights are that large."""
    width = round(math.sqrt(megabytes * 1e6 / copies / 100 / 4))
    return torch.nn.ModuleList(torch.nn.Linear(width, width, bias=False) for _ in range(100))


def train_step(model: Any, optimizer: Any) -> None:
    """Change every trainable weight and moment, and leave no gradient behind."""
    batch = torch.randn(4, model[0].in_features)
    torch.stack([layer(batch).square().mean() for layer in model]).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def tensors_of(model: Any, optimizer: Any) -> list[torch.Tensor]:
    moments = [tensor for state in optimizer.state.values() for tensor in state.values() if tensor.dim()]
    return [parameter.detach() for parameter in model.parameters()] + moments


def write_raw(path: Path, tensors: list[torch.Tensor]) -> None:
    with open(path, "wb") as file:
        for tensor in tensors:
            file.write(tensor.numpy().data)
        file.flush()
        os.fsync(file.fileno())

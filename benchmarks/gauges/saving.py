"""The other ways to save a model and its optimizer, each timed on the very state that we have just saved."""

import os
import shutil
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks.gauges import watch, workload

# Outside the script's project, so that these are not taken for its output files.
_FOLDER = Path.cwd().parent / "peers"
_buffers: list[torch.Tensor] = []
_stager = DefaultStager(
    StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
)


def compare(model: Any, optimizer: Any, turn: int) -> None:
    """Call this first in the loop's body, having set the mark `paused` last in the step before."""
    watch.samples["pause"].append(watch.since("paused"))
    watch.await_writer()
    watch.samples["durable"].append(watch.since("paused", until="committed"))
    tensors = workload.tensors_of(model, optimizer)
    if not _buffers:
        _buffers.extend(tensor.clone() for tensor in tensors)

    def state() -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def copy() -> None:
        for buffer, tensor in zip(_buffers, tensors, strict=True):
            buffer.copy_(tensor)

    def plain_copy() -> None:
        for buffer, tensor in zip(_buffers, tensors, strict=True):
            buffer.numpy()[...] = tensor.numpy()

    def torch_save() -> None:
        with watch.timing("torch.save pause"):
            torch.save(state(), _FOLDER / "state.pt")
        with open(_FOLDER / "state.pt", "rb") as file:
            os.fsync(file.fileno())

    def async_save() -> None:
        with watch.timing("async_save pause"):
            pending: Any = dcp.async_save(state(), checkpoint_id=_FOLDER / "dcp", async_stager=_stager, no_dist=True)
        getattr(pending, "upload_completion", pending).result()

    contenders = {
        "copy": copy,
        "plain copy": plain_copy,
        "raw": lambda: workload.write_raw(_FOLDER / "raw", tensors),
        "torch.save": torch_save,
        "async_save": async_save,
    }
    for name, contender in watch.in_turn(contenders, turn):
        _FOLDER.mkdir()
        _settle()
        with warnings.catch_warnings(), watch.timing(name):
            warnings.simplefilter("ignore")
            contender()
        shutil.rmtree(_FOLDER)
    _settle()


def _settle() -> None:
    """Have the filesystem finish with what was deleted, so that the next writer does not pay for it."""
    descriptor = os.open(_FOLDER.parent, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)
    time.sleep(0.1)

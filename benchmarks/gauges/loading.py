"""Ways to read a saved state into tensors, from a warm cache."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.gauges import watch, workload
from rewriter.state.copying import address_of, move
from rewriter.store import LoopSnapshot, list_runs

_RAW, _PICKLED = Path.cwd().parent / "raw", Path.cwd().parent / "state.pt"


def compare(model: Any, optimizer: Any, rounds: int) -> None:
    entry = watch.since("entering")
    tensors = workload.tensors_of(model, optimizer)
    if not _RAW.exists():
        workload.write_raw(_RAW, tensors)
        torch.save(tensors, _PICKLED)
        watch.report_and_die()

    # The checkpoint was checked before set-up, where the script cannot time it, so that is done over here.
    with watch.timing("check"):
        _load()
    # Like the restore, this has the weights to read into but must allocate the optimizer's moments.
    weights = len(list(model.parameters()))
    with watch.timing("raw into new"):
        _read_raw(tensors[:weights] + [torch.empty_like(tensor) for tensor in tensors[weights:]])

    def ours() -> None:
        saved = [each.data for each in _load().tensors if each.data.nbytes == tensors[0].nbytes]
        move([(tensor.data_ptr(), address_of(data), data.nbytes) for tensor, data in zip(tensors, saved, strict=True)])

    contenders = {
        "ours": ours,
        "raw": lambda: _read_raw(tensors),
        "torch.load": lambda: _fill(tensors, torch.load(_PICKLED, mmap=True)),
    }
    for turn in range(rounds):
        for name, contender in watch.in_turn(contenders, turn):
            with watch.timing(name):
                contender()
    watch.report_and_die(entry=entry)


def _load() -> LoopSnapshot:
    return list_runs(Path(".detrain"))[0].checkpoints()[0].load()[0]


def _read_raw(tensors: list[torch.Tensor]) -> None:
    with open(_RAW, "rb", buffering=0) as file:
        for tensor in tensors:
            file.readinto(tensor.numpy().data)


def _fill(tensors: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source.view_as(tensor))

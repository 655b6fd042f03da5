"""The least that it takes to learn that most of the state has not changed."""

from pathlib import Path
from typing import Any

import torch
import xxhash

from benchmarks.gauges import watch
from rewriter.store import list_runs


def compare(model: Any, optimizer: Any, array: Any, items: list[Any]) -> None:
    watch.samples["pause"].append(watch.since("paused"))
    watch.await_writer()
    watch.samples["stored"].append(list_runs(Path(".detrain"))[0].checkpoints()[0].size())
    earlier = list(items)
    with watch.timing("look"):
        for each in (array, *(weight.numpy() for weight in model.parameters() if not weight.requires_grad)):
            xxhash.xxh3_128_digest(each.data)
        assert items == earlier


def report(model: Any, optimizer: Any) -> None:
    path = Path.cwd().parent / "state.pt"
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    changed = sum(
        weight.nbytes + sum(each.nbytes for each in state.values()) for weight, state in optimizer.state.items()
    )
    watch.report_and_die(changed=changed, torch_save=path.stat().st_size)

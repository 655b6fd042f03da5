"""A dataset that counts what is loaded, and StatefulDataLoader's way to the same batch."""

import multiprocessing
import pickle
import random
from pathlib import Path
from typing import Any

import torch
import xxhash
from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]

from benchmarks.gauges import watch

BATCH, BATCHES, PLACE = 32, 1000, 900
_COMPARED = 6
_PEERS_STATE = Path.cwd().parent / "stateful-{}.pickle"

_loaded = multiprocessing.Value("q", 0)
_digest = xxhash.xxh3_128()
_facts: dict[str, Any] = {}


class Augmented:
    def __len__(self) -> int:
        return BATCH * BATCHES

    def __getitem__(self, index: int) -> torch.Tensor:
        with _loaded.get_lock():
            _loaded.value += 1
        image = torch.full((3, 40, 40), index / len(self)) + 0.1 * torch.randn(3, 40, 40)
        top, left = random.randrange(8), random.randrange(8)
        return image[:, top : top + 32, left : left + 32].flip(2).clamp(0, 1)


def at_batch(number: int, batch: torch.Tensor, workers: int) -> None:
    if number == PLACE:
        _facts.update(seconds=watch.since("entering"), batches=_loaded.value / BATCH)
    if number >= PLACE:
        _digest.update(batch.numpy().data)
    if number == PLACE + _COMPARED:
        watch.await_writer()
        _time_peer(workers)
        for worker in multiprocessing.active_children():
            worker.terminate()
        watch.report_and_die(digest=_digest.hexdigest(), **_facts)


def _time_peer(workers: int) -> None:
    loader = StatefulDataLoader(Augmented(), batch_size=BATCH, shuffle=True, num_workers=workers)
    saved = Path(str(_PEERS_STATE).format(workers))
    if saved.exists():
        with watch.timing("stateful"):
            loader.load_state_dict(pickle.loads(saved.read_bytes()))
            next(iter(loader))
    else:
        for _ in zip(range(PLACE), loader, strict=False):
            pass
        saved.write_bytes(pickle.dumps(loader.state_dict()))

"""Faker: every `Faker` with no seed of its own draws from one global `random.Random`."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING

from faker import generator

from rewriter.process.entropy import derive

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    def seed(value: int) -> None:
        generator.random.seed(derive(value, "faker"))

    seed(process.seed)
    process.add_global_state(
        "faker",
        lambda: pickle.dumps(generator.random.getstate()),
        lambda state: generator.random.setstate(pickle.loads(state)),
        seed,
    )

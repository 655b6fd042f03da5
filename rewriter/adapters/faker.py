"""Faker: every `Faker` with no seed of its own draws from one global `random.Random`."""

from __future__ import annotations

import pickle

from faker import generator

from rewriter.plugin import Host, derive


def install(host: Host) -> None:
    def seed(value: int) -> None:
        generator.random.seed(derive(value, "faker"))

    seed(host.seed)
    host.add_global_state(
        "faker",
        lambda: pickle.dumps(generator.random.getstate()),
        lambda state: generator.random.setstate(pickle.loads(state)),
        seed,
    )

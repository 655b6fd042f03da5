"""imgaug: its augmenters share a global RNG, which it makes at the first need with a draw from NumPy's."""

from __future__ import annotations

import pickle

from imgaug import random

from rewriter.plugin import Host, derive, require


def install(host: Host) -> None:
    require(random, "GLOBAL_RNG")  # The public `get_global_rng` would make it, and so move NumPy's RNG.

    def read() -> bytes | None:
        return None if random.GLOBAL_RNG is None else pickle.dumps(random.GLOBAL_RNG.state)

    def write(saved: bytes | None) -> None:
        if saved is None:
            random.GLOBAL_RNG = None
            return
        if random.GLOBAL_RNG is None:
            random.GLOBAL_RNG = random.RNG(0)
        random.GLOBAL_RNG.state = pickle.loads(saved)

    def seed(value: int) -> None:
        write(pickle.dumps(random.RNG(derive(value, "imgaug") % 2**31).state))

    if host.runs_tasks:
        seed(host.seed)
    host.add_global_state("imgaug", read, write, seed)

"""A pool's task gets an RNG of its own behind `np.random`'s functions."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from rewriter.plugin import Host, TaskRng, require

_OTHER_NAMES = {"ranf": "random_sample", "sample": "random_sample"}


def install(host: Host) -> None:
    # scikit-learn and SciPy take the global generator by this private name, so a task must find its own there.
    require(np.random.mtrand, "_rand")
    host.add_task_rng(NumPy(host))


class NumPy(TaskRng):
    name = "numpy"

    def __init__(self, host: Host) -> None:
        self._host = host
        self._shared: Any = np.random.mtrand._rand

    def fingerprint(self) -> object:
        state = self._shared.get_state(legacy=False)["state"]
        if "key" not in state:
            return str(state)
        # Until the first draw, the first word of a Mersenne Twister is its seed.
        return None if state["key"][0] == self._host.seed else state["key"][:2].tolist()

    def reseed(self, seed: int) -> None:
        self._shared.seed(seed)

    def make(self, seed: int) -> Any:
        return np.random.RandomState(np.random.MT19937(seed))

    def routes(self) -> Iterator[tuple[ModuleType, str, str | None]]:
        yield np.random.mtrand, "_rand", None
        for name in np.random.__all__:
            if hasattr(np.random.RandomState, method := _OTHER_NAMES.get(name, name)):
                yield np.random, name, method

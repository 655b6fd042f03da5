"""Gymnasium: environments in worker processes are saved there."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv

from rewriter.adapters import _env_workers
from rewriter.plugin import Host, Instance, Parts

_TIMES = "episode_start_times"


def install(host: Host) -> None:
    # This pickle holds only the constructor's arguments. Through it, an environment would start afresh unnoticed.
    host.register(EzPickle, Instance())
    host.register("gymnasium.wrappers.vector.common.RecordEpisodeStatistics", StatisticsHandler())
    with host.feature("saving the workers of an AsyncVectorEnv"):
        _env_workers.follow(
            host, AsyncVectorEnv, "parent_pipes", ("error_queue",), lambda envs: envs._state.value != "default"
        )


class StatisticsHandler(Instance):
    """Its array of start times is another in each set-up. As an array, that would be taken for changed data."""

    def read(self, obj: Any) -> Parts:
        parts = super().read(obj)
        if isinstance(parts.get(_TIMES), np.ndarray):
            parts[_TIMES] = parts[_TIMES].astype(float).tobytes()
        return parts

    def write(self, obj: Any, parts: Parts) -> None:
        times = parts.get(_TIMES)
        super().write(obj, parts | {_TIMES: np.frombuffer(times).copy()} if isinstance(times, bytes) else parts)

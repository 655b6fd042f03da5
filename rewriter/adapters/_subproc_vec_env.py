"""Stable-Baselines3's `SubprocVecEnv`: the environments in its worker processes are saved there."""

from __future__ import annotations

from rewriter.adapters import _env_workers
from rewriter.plugin import Host, imported


def install(host: Host) -> None:
    with host.feature("saving the workers of a SubprocVecEnv"):
        cls = imported("stable_baselines3.common.vec_env.subproc_vec_env", "SubprocVecEnv")
        _env_workers.follow(host, cls, "remotes", ("work_remotes",), lambda envs: envs.waiting)

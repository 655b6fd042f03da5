"""Weights & Biases: a resumed run goes on under the same run id."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wandb

from rewriter.plugin import Host, above, derive

_OWN_CHOICE = ("resume_from", "fork_from")
_CHOSEN_OUTSIDE = ("WANDB_RUN_ID", "WANDB_SWEEP_ID")


def install(host: Host) -> None:
    if host.is_replay:  # An argument would overrule WANDB_MODE.
        host.wrap(wandb, "init", lambda original, *args, **kwargs: original(*args, **kwargs | {"mode": "disabled"}))
        host.wrap(wandb, "login", lambda *_, **__: True)
    if not host.tracks_outputs:
        return
    ids = Ids(host)
    host.observe(abandoned=ids.abandoned)
    host.add_global_state("wandb", ids.read, ids.write)
    host.wrap(wandb, "init", ids.init)
    for name in ("wandb.util", "wandb.sdk.lib.runid"):
        host.on_import(name, ids.follow_generator)


class Ids:
    """An id follows from our run's own name and the count of ids before it, so it needs no record of its own."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._count = 0
        self._given: set[str] = set()

    def read(self) -> int:
        return self._count

    def write(self, count: int) -> None:
        self._count = count

    def abandoned(self) -> bool:
        return bool(self._given)  # The script has joined the old run's experiment, and must leave it.

    def init(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        settings = kwargs.get("settings")
        settings = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
        chosen = settings.get("run_id") or any(kwargs.get(name) or settings.get(name) for name in _OWN_CHOICE)
        if self._host.run_id is None or chosen or any(os.environ.get(name) for name in _CHOSEN_OUTSIDE):
            return original(*args, **kwargs)
        if kwargs.get("id") is None and kwargs.get("resume") in (None, False, "allow"):
            kwargs["id"] = self._next()
        mode = kwargs.get("mode") or settings.get("mode") or os.environ.get("WANDB_MODE")
        # Offline, each process leaves a folder of its own, and `wandb sync` joins them by the id.
        if (
            kwargs.get("id") in self._given
            and not kwargs.get("resume")
            and mode not in ("offline", "dryrun", "disabled")
        ):
            kwargs["resume"] = "allow"
        return original(*args, **kwargs)

    def follow_generator(self, module: ModuleType) -> None:
        def generate(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
            by_script = self._host.run_id and self._host.owns(above(2))
            return self._next() if by_script and not args and not kwargs else original(*args, **kwargs)

        if hasattr(module, "generate_id"):
            self._host.wrap(module, "generate_id", generate)

    def _next(self) -> str:
        assert self._host.run_id
        self._count += 1
        made = f"{derive(*self._host.run_id, self._host.rank, self._count):032x}"[:12]
        self._given.add(made)
        return made

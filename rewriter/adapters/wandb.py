"""Weights & Biases: a resumed run goes on under the same run id."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wandb

from rewriter.process.entropy import derive
from rewriter.process.observer import Observer

if TYPE_CHECKING:
    from rewriter.process import Process

_OWN_CHOICE = ("resume_from", "fork_from")
_CHOSEN_OUTSIDE = ("WANDB_RUN_ID", "WANDB_SWEEP_ID")


def install(process: Process) -> None:
    if not process.settings.outputs:
        return
    ids = Ids(process)
    process.observers.append(ids)
    process.add_global_state("wandb", ids.read, ids.write)
    process.patcher.wrap(wandb, "init", ids.init)
    for name in ("wandb.util", "wandb.sdk.lib.runid"):
        process.on_import(name, ids.follow_generator)


class Ids(Observer):
    """An id follows from our run's own name and the count of ids before it, so it needs no record of its own."""

    def __init__(self, process: Process) -> None:
        self._process = process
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
        if self._process.session is None or chosen or any(os.environ.get(name) for name in _CHOSEN_OUTSIDE):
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
            by_script = self._process.session and self._process.project.owns_frame(sys._getframe(2))
            return self._next() if by_script and not args and not kwargs else original(*args, **kwargs)

        if hasattr(module, "generate_id"):
            self._process.patcher.wrap(module, "generate_id", generate)

    def _next(self) -> str:
        assert self._process.session
        run = self._process.session.run
        self._count += 1
        made = f"{derive(run.folder.name, run.created, self._process.rank, self._count):032x}"[:12]
        self._given.add(made)
        return made

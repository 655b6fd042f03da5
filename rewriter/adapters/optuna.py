"""Optuna: the loop over a study's trials. A study in memory is ordinary state, and one in a file is an output file."""

from __future__ import annotations

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import optuna

from rewriter.plugin import IGNORED, Host

_CLOCK = "this study stops by its `timeout`, so another run may do other trials, and a resume starts that time anew"


def install(host: Host) -> None:
    def optimize(original: Callable[..., None], study: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("func", "n_trials", "timeout"), args, strict=False)) | kwargs
        timeout, began = given.get("timeout"), time.monotonic()
        if timeout is not None and given.get("n_trials") is None:
            host.warn("clock", _CLOCK)
        if place := _out_of_reach(host, study._storage):
            host.warn("unsaved", f"a study in {place} cannot be rolled back, so a resume may repeat some trials")
        original(study, *args, **kwargs)
        if timeout is not None and time.monotonic() - began >= timeout:
            host.warn("clock", _CLOCK)

    def on_sqlalchemy(_: ModuleType) -> None:
        host.register_external("alembic", "sqlalchemy")

    host.wrap_loop("optuna.study._optimize:_optimize_sequential")
    host.wrap(optuna.Study, "optimize", optimize)
    host.register("optuna.progress_bar", IGNORED)
    host.on_import("sqlalchemy", on_sqlalchemy)


def _out_of_reach(host: Host, storage: Any) -> str | None:
    """Name the place of a study that neither a snapshot nor the rolling back of files covers."""
    backend = getattr(storage, "_backend", storage)
    if isinstance(backend, optuna.storages.InMemoryStorage) or host.owns(type(backend)):
        return None
    if url := getattr(getattr(backend, "engine", None), "url", None):
        if url.get_backend_name() != "sqlite":
            return f"a {url.get_backend_name()} server"
        if url.database in (None, "", ":memory:"):
            return "an SQLite database in memory"
    elif "File" not in type(backend).__name__:
        return f"a {type(backend).__name__}"
    return None if host.tracks_outputs else "a file, with DETRAIN_OUTPUTS=0,"

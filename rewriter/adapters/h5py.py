"""h5py writes from C, where the journal of the script's files would not hear of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import h5py

from rewriter.runtime import outputs

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def install(process: Process) -> None:
    def begin(original: Callable[..., None], file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        plain = not args and kwargs.get("driver") is None
        written = name if plain and mode in ("w", "w-", "x", "a", "r+") else None
        with outputs.writing(process, written, in_place=mode != "w", stays_open=True):
            original(file, name, mode, *args, **kwargs)

    process.kinds.register_handles("h5py")
    if outputs.is_following(process):
        process.patcher.wrap(h5py.File, "__init__", begin)

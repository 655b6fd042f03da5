"""`torch.save` writes a path from C++, where the journal of the script's files would not hear of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from rewriter.runtime import outputs

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def install(process: Process) -> None:
    def save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        with outputs.writing(process, f):
            original(obj, f, *args, **kwargs)

    def save_script(original: Callable[..., None], m: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        with outputs.writing(process, f):
            original(m, f, *args, **kwargs)

    if outputs.is_following(process):
        process.patcher.wrap(torch.serialization, "save", save)
        process.patcher.set(torch, "save", torch.serialization.save)
        if hasattr(torch.jit, "save"):
            process.patcher.wrap(torch.jit, "save", save_script)

"""TensorBoard's event files are outputs like any other: one file, with every step in it once."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from rewriter import debug, outputs
from rewriter.patching.patcher import require

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    process.handlers.register_handles("torch.utils.tensorboard")
    if outputs.is_following(process):
        process.on_import("tensorboard.summary.writer.event_file_writer", lambda module: _follow(process, module))


def _follow(process: Process, module: ModuleType) -> None:
    # Where TensorFlow is installed the writer goes through its C++ files, which nobody hears of. The module uses its
    # private name `tf` for just these two calls.
    require(module, "tf", "EventFileWriter")
    stock = module.tf
    writers: weakref.WeakSet[Any] = weakref.WeakSet()

    def make_folders(path: Any) -> None:
        stock.io.gfile.makedirs(path) if "://" in str(path) else os.makedirs(path, exist_ok=True)

    def open_file(path: str, mode: str) -> Any:
        return stock.io.gfile.GFile(path, mode) if "://" in path else outputs.plain_file(path, mode)

    def begin(original: Callable[..., None], writer: Any, *args: Any, **kwargs: Any) -> None:
        original(writer, *args, **kwargs)
        writers.add(writer)

    def flush() -> None:
        for writer in list(writers):
            with debug.suppress(OSError):  # It has been closed.
                writer.flush()

    files = SimpleNamespace(makedirs=make_folders, GFile=open_file)
    process.patcher.set(module, "tf", SimpleNamespace(io=SimpleNamespace(gfile=files)))
    process.patcher.wrap(module.EventFileWriter, "__init__", begin)
    outputs.before_each_link(process, flush)

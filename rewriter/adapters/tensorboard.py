"""TensorBoard's event files are outputs like any other: one file, with every step in it once."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from rewriter.plugin import Host, debug, plain_file, require


def install(host: Host) -> None:
    host.register_external("torch.utils.tensorboard")
    if host.tracks_outputs:
        host.on_import("tensorboard.summary.writer.event_file_writer", lambda module: _follow(host, module))


def _follow(host: Host, module: ModuleType) -> None:
    # Where TensorFlow is installed the writer goes through its C++ files, which nobody hears of. The module uses its
    # private name `tf` for just these two calls.
    require(module, "tf", "EventFileWriter")
    stock = module.tf
    writers: weakref.WeakSet[Any] = weakref.WeakSet()

    def make_folders(path: Any) -> None:
        stock.io.gfile.makedirs(path) if "://" in str(path) else os.makedirs(path, exist_ok=True)

    def open_file(path: str, mode: str) -> Any:
        return stock.io.gfile.GFile(path, mode) if "://" in path else plain_file(path, mode)

    def begin(original: Callable[..., None], writer: Any, *args: Any, **kwargs: Any) -> None:
        original(writer, *args, **kwargs)
        writers.add(writer)

    def flush() -> None:
        for writer in list(writers):
            with debug.suppress(OSError):  # It has been closed.
                writer.flush()

    files = SimpleNamespace(makedirs=make_folders, GFile=open_file)
    host.patch(module, "tf", SimpleNamespace(io=SimpleNamespace(gfile=files)))
    host.wrap(module.EventFileWriter, "__init__", begin)
    host.observe(flush=flush)

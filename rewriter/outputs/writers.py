"""Follow the calls that write files from C, where Python does not hear of it. Adapters list them as `WRITERS`."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Literal, NamedTuple

from rewriter import debug
from rewriter.outputs.hooks import Hooks
from rewriter.patching.patcher import Patcher
from rewriter.process import adapters


class Writer(NamedTuple):
    """A function of a library that writes files, and which ones."""

    function: str
    """Its name in its module, such as `Booster.save_model`. A release that lacks it writes nothing through it."""
    position: int
    """Of the argument that names the file, counting `self`."""
    keyword: str = ""
    """The name of that argument."""
    endings: tuple[str, ...] = ("",)
    """Glob patterns that are added to the argument. `{pid}` stands for the process's id."""
    how: Literal["replace", "update", "remove", "keep"] = "replace"
    """What the call does to files that are there already."""
    held: bool | None = None
    """None if the files are closed when the call returns, and True if part of them then stays in memory."""
    empties: str = ""
    """Where the next argument is a mode, its value that empties the file. `r` is the default, and writes nothing."""
    path_of: Callable[[Any], Any] | None = None
    """Turns an argument that is no plain path into one, or into None if nothing is written."""
    alias: str = ""
    """Another name in the module for the same object, which pickle needs to stay the same."""


def install(hooks: Hooks, patcher: Patcher, on_import: adapters.OnImport) -> None:
    """This installs no adapter, so `verify` and `trace` can use it in any process."""

    def on_library(adapter: adapters.Adapter) -> None:
        with debug.suppress(Exception, SystemExit):  # Installing the adapter meets the same error, and reports it.
            for name, writers in getattr(importlib.import_module(adapter.module), "WRITERS", {}).items():
                on_import(name, functools.partial(follow, writers))

    def follow(writers: Iterable[Writer], module: ModuleType) -> None:
        for writer in writers:
            *path, last = writer.function.split(".")
            owner: Any = module
            for part in path:
                owner = getattr(owner, part, None)
            if hasattr(owner, last):
                patcher.wrap(owner, last, functools.partial(_call, hooks, writer))
                if writer.alias:
                    patcher.set(module, writer.alias, getattr(owner, last))

    for adapter in adapters.with_writers():
        adapters.when_ready(on_import, adapter.library, [adapter], functools.partial(on_library, adapter))


def _call(hooks: Hooks, writer: Writer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = args[writer.position] if len(args) > writer.position else kwargs.get(writer.keyword)
    mode = (*args[writer.position + 1 :], kwargs.get("mode", "r"))[0] if writer.empties else None
    if writer.path_of:
        path = writer.path_of(path)
    if mode == "r" or not isinstance(path, (str, bytes, os.PathLike)):
        return original(*args, **kwargs)
    endings = tuple(ending.format(pid=os.getpid()) for ending in writer.endings)
    with hooks.library_call(path, endings, "replace" if mode == writer.empties else writer.how, writer.held):
        return original(*args, **kwargs)

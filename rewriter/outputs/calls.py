"""Standing in for the built-in functions that change files.

An audit hook would hear of these calls too, but it would tax every `id()` in the process, and it would learn neither
whether the call succeeded nor which file object it made.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import io
import os
import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from rewriter.patching.patcher import Patcher

_READING = frozenset({"r", "rb", "rt", "br", "tr"})
_MOST_READS = 10_000


class StandIn:
    """Like a built-in function, and unlike one written in Python, it does not become a method inside a class."""

    def __init__(self, home: str, name: str, original: Callable[..., Any], call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._place, self._original, self._call = (home, name), original, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return by_name, self._place

    def __repr__(self) -> str:
        return repr(self._original)


class Open(StandIn):
    reads: dict[str, str]
    """The files that were lately opened to read, by the last parts of their names."""

    def __call__(self, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if type(mode) is not str or mode in _READING:
            if isinstance(file, (str, PurePath)):
                if len(self.reads) > _MOST_READS:
                    self.reads.clear()
                self.reads[str(file).rpartition(os.sep)[2]] = str(file)
            return self._original(file, mode, *args, **kwargs)
        return self._call(self._original, file, mode, *args, **kwargs)


def by_name(home: str, name: str) -> Any:
    return getattr(importlib.import_module(home), name)


def stand_in(patcher: Patcher, name: str, call: Callable[..., Any]) -> None:
    """Send calls of `os.name` to `call(original, ...)`."""
    original = getattr(os, name)
    replacement = StandIn("os", name, original, call)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in able:  # `shutil` chooses its safe ways by these.
            able.add(replacement)
    patcher.set(os, name, replacement)
    _in_old_pathlib(patcher, name, original, replacement)


def stand_in_for_open(patcher: Patcher, call: Callable[..., Any], reads: dict[str, str]) -> None:
    original = io.open
    replacement = Open("io", "open", original, call)
    replacement.reads = reads
    patcher.set(io, "open", replacement)
    if builtins.open is original:
        patcher.set(builtins, "open", replacement)
    _in_old_pathlib(patcher, "open", original, replacement)


def _in_old_pathlib(patcher: Patcher, name: str, original: object, replacement: StandIn) -> None:
    """Python 3.10's pathlib took its own references when it was imported."""
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
    if accessor is not None and vars(accessor).get(name) is original:
        patcher.set(accessor, name, replacement)

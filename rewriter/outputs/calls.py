"""Intercepting the built-in functions that touch files, and finding out who called one.

An audit hook would hear of these calls too, but it would tax every `id()` in the process, and it would learn neither
whether the call succeeded nor which file object it made.
"""

from __future__ import annotations

import builtins
import importlib
import sys
from collections.abc import Callable, Collection
from itertools import chain, dropwhile, pairwise
from types import FrameType, ModuleType
from typing import Any

from rewriter import patching
from rewriter.patching.patcher import Patcher
from rewriter.script import stack


def stand_in(patcher: Patcher, module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of a function of `os` or `io` to `wrapper(original, ...)`, under each name that Python has for it."""
    original = getattr(module, name)
    replacement = patcher.stand_in(module, name, wrapper)
    # Python 3.10's pathlib took its own references when it was imported.
    for owner in (builtins, getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)):
        if owner is not None and vars(owner).get(name) is original:
            patcher.set(owner, name, replacement)


def caller(past: Collection[str]) -> FrameType | None:
    """From inside a wrapper, return the frame that made the intercepted call.

    Our other wrappers only pass the call on, and so do the modules in `past`.
    """
    outside = dropwhile(lambda frame: not _is_patcher(frame), stack.frames())
    for frame, above in pairwise(chain(outside, [None])):
        assert frame
        is_wrapper = stack.is_ours(frame) and (_is_patcher(frame) or _is_patcher(above))
        if not (is_wrapper or stack.is_in(frame, past)):
            return frame
    return None


def is_own_work(caller: FrameType | None) -> bool:
    """Tell whether we made a call for our own ends, as when saving. An adapter acts for its library."""
    return caller is not None and stack.is_ours(caller) and not stack.is_in(caller, ["rewriter.adapters"])


def _is_patcher(frame: FrameType | None) -> bool:
    return frame is not None and stack.is_in(frame, [patching.__name__])


def by_name(home: str, name: str) -> Any:
    """Older checkpoints call this to rebuild a reference to an intercepted function."""
    return getattr(importlib.import_module(home), name)

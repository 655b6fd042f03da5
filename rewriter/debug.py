"""DETRAIN_DEBUG: write our decisions, and the errors that we go on after, to standard error.

The topic of a line is the part of `rewriter` that it comes from, such as `engine` or `outputs`. The topic `errors`
selects the swallowed errors of every part. `logging` is not used, because scripts reconfigure and disable it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from types import FrameType, TracebackType

_TOPICS = frozenset(os.environ.get("DETRAIN_DEBUG", "").lower().replace(",", " ").split()) - {"0"}

enabled = bool(_TOPICS)
"""Test this first where building a message would slow a hot path."""


def log(text: str) -> None:
    """Record a decision: what was chosen, and why."""
    if enabled:
        _write(sys._getframe(1), text, "all")


def swallowed() -> None:
    """Record the error that is being handled. Call it in every `except` block that neither raises nor reports."""
    if enabled:
        _write(sys._getframe(1), _describe(sys.exc_info()[1]), "all", "errors")


class suppress(contextlib.suppress):
    """`contextlib.suppress` that records what it swallows."""

    def __exit__(
        self, cls: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        is_swallowed = cls is not None and bool(super().__exit__(cls, error, traceback))
        if is_swallowed and enabled:
            _write(sys._getframe(1), _describe(error), "all", "errors")
        return is_swallowed


def _describe(error: BaseException | None) -> str:
    try:
        return f"swallowed {type(error).__name__}: {error}"
    except Exception:  # The script's own exception, with a broken `__str__`.
        return f"swallowed {type(error).__name__}"


def _write(frame: FrameType, text: str, *also: str) -> None:
    module = str(frame.f_globals.get("__name__"))
    topic = module.split(".")[1] if module.startswith("rewriter.") else "adapters"
    if not _TOPICS.isdisjoint((topic, *also)):
        line = f"detrain: debug [{topic}] {module}:{frame.f_lineno}: {text}\n"
        with contextlib.suppress(OSError):  # Straight to the descriptor: a signal handler or a fork may get here.
            os.write(2, line.encode(errors="backslashreplace"))

"""Seeing what a script does and why: `run`, `verify`, `trace` and `doctor`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rewriter.diagnose.tracing.tracer import Tracer

__all__ = ["Tracer"]


def __getattr__(name: str) -> Any:
    # Every Python process under `run` imports this package, and none of them needs the tracer.
    if name == "Tracer":
        return importlib.import_module("rewriter.diagnose.tracing.tracer").Tracer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Seeing what a script does and why: `verify`, `trace` and `doctor`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rewriter.diagnose.tracing.tracer import Tracer

__all__ = ["Tracer"]


def __getattr__(name: str) -> Any:
    # The processes under `verify` import this package, and do not need the tracer.
    if name == "Tracer":
        return importlib.import_module("rewriter.diagnose.tracing.tracer").Tracer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

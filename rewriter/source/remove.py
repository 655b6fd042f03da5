"""Moved to `rewriter.script.remove`."""

from rewriter.script.remove import is_instrumented

__all__ = ["is_instrumented"]

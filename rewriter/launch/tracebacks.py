"""Showing an uncaught exception as `python` would have, without the frames that we put on the stack."""

import sys
from types import TracebackType
from typing import Any

from rewriter.script import stack


def hide_our_frames(*, with_runpy: bool) -> None:
    """Call this as the exception leaves the script. The interpreter then reports it, and exits, as it always does."""
    theirs = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> Any:
        sys.excepthook = theirs
        while with_runpy and trace and stack.module_of(trace.tb_frame) == "runpy":
            trace = trace.tb_next
        clean(error.with_traceback(trace))
        sys.last_traceback = error.__traceback__
        return theirs(kind, error, error.__traceback__)

    sys.excepthook = report


def clean(error: BaseException) -> None:
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        error.__traceback__ = _without_ours(error)
        # An exception that we caught, and were handling when the script's code was called, is none of its business.
        while error.__context__ is not None and _is_wholly_ours(error.__context__):
            error.__context__ = error.__context__.__context__
        members = getattr(error, "exceptions", ()) if type(error).__name__.endswith("ExceptionGroup") else ()
        pending += filter(None, (error.__cause__, error.__context__, *members))


def _is_ours(entry: TracebackType) -> bool:
    return stack.is_ours(entry.tb_frame)


def _is_import(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_filename.startswith("<frozen importlib._bootstrap")


def _is_wholly_ours(error: BaseException) -> bool:
    entries = stack.traceback_of(error)
    return bool(entries) and all(map(_is_ours, entries))


def _without_ours(error: BaseException) -> TracebackType | None:
    entries = stack.traceback_of(error)
    # Where our own code failed, its frames are what a bug report needs. Other errors come from built-in functions
    # that we called for the script, such as `open` and `iter`.
    is_our_fault = isinstance(error, AssertionError | AttributeError | LookupError | NameError)
    tail: list[TracebackType] = []
    while is_our_fault and entries and _is_ours(entries[-1]):
        tail.insert(0, entries.pop())
    kept: list[TracebackType] = []
    follows_ours = False
    for entry in entries:
        # Python leaves out the frames of an import, but not where one of ours stands among them.
        follows_ours = _is_ours(entry) or (follows_ours and _is_import(entry))
        if not follows_ours:
            kept.append(entry)
        while follows_ours and kept and _is_import(kept[-1]):
            kept.pop()
    trace = None
    for entry in reversed(kept + tail):
        entry.tb_next, trace = trace, entry
    return trace

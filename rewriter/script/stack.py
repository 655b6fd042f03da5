"""The one place that walks the call stack."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FrameType, TracebackType

OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
"""How the path of every file of this package begins."""


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """Return the frames from `start` outwards. By default they begin with the caller's own."""
    return _outwards(start or sys._getframe(1))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def traceback_of(error: BaseException) -> list[TracebackType]:
    """Return the entries of an exception's traceback. The last is where it was raised."""
    entries, trace = [], error.__traceback__
    while trace is not None:
        entries.append(trace)
        trace = trace.tb_next
    return entries


def module_of(frame: FrameType) -> str:
    """Return the name of the module whose code the frame runs."""
    return str(frame.f_globals.get("__name__"))


def is_ours(frame: FrameType) -> bool:
    """Tell whether the frame runs code of this package."""
    return frame.f_code.co_filename.startswith(OURS)


def is_in(frame: FrameType, modules: Collection[str]) -> bool:
    """Tell whether the frame runs code of one of these modules or packages, such as `os` or `numpy.random`."""
    name = module_of(frame)
    while name and name not in modules:
        name = name.rpartition(".")[0]
    return bool(name)


def caller(past: Collection[str] = ()) -> FrameType | None:
    """Return the nearest frame that is neither ours nor in one of the modules or packages in `past`."""
    for frame in _outwards(sys._getframe(1)):
        if not is_ours(frame) and not is_in(frame, past):
            return frame
    return None


def running(code: CodeType, start: FrameType | None = None) -> FrameType | None:
    """Return the nearest frame that runs this code."""
    return next((frame for frame in _outwards(start or sys._getframe(1)) if frame.f_code is code), None)


def above(levels: int = 1) -> FrameType:
    """Return the frame that called the calling function, or one further out. Unlike `caller`, it may be ours.

    From a wrapper that was given to the patcher, the call of the patched function is two levels up.
    """
    return sys._getframe(levels + 1)

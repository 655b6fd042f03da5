"""The one place that walks the call stack."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator
from types import FrameType

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """Return the frames from `start` outwards. By default they begin with the caller's own."""
    return _outwards(start or sys._getframe(1))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    """Return the name of the module whose code the frame runs."""
    return str(frame.f_globals.get("__name__"))


def is_ours(frame: FrameType) -> bool:
    """Tell whether the frame runs code of this package."""
    return frame.f_code.co_filename.startswith(_OURS)


def caller(past: Collection[str] = (), start: FrameType | None = None) -> FrameType | None:
    """Return the nearest frame that is neither ours nor in one of the top-level packages in `past`."""
    for frame in _outwards(start or sys._getframe(1)):
        if not is_ours(frame) and module_of(frame).partition(".")[0] not in past:
            return frame
    return None

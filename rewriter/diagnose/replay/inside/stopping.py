"""Take control at the start of a step, where the engine has no safe point, and open the debugger there."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from rewriter.engine.loops import Loop
from rewriter.script import stack

Tracer = Callable[[FrameType, Any, Any], Any]
Action = Callable[[FrameType], Tracer]
"""Is called at a line of the frame, and returns what is to trace the frame from there on."""


class Trap:
    """Traces the script until it comes to a line of a wanted frame."""

    def __init__(self, action: Action, frames: list[FrameType], is_wanted: Callable[[FrameType], bool]) -> None:
        self._action, self._frames, self._theirs = action, frames, sys.gettrace()
        for frame in frames:
            frame.f_trace = self._trace
        sys.settrace(lambda frame, *_: self._trace if is_wanted(frame) else None)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if event != "line":
            return self._trace
        self.remove()
        return self._action(frame)

    def remove(self) -> None:
        sys.settrace(self._theirs)
        for frame in self._frames:
            frame.f_trace = None


def at_next_line(frame: FrameType, action: Action) -> Trap:
    """For a `for` or a `while`, that is the first line of its body, with the item in hand."""
    return Trap(action, [frame], lambda _: False)


def at_batch(loop: Loop, action: Action) -> Trap:
    """For a library's loop: in the call that trains on the batch, or if its adapter names none, in the loop itself."""
    theirs = [frame for frame in library_frames(loop) if not frame.f_code.co_flags & inspect.CO_GENERATOR]

    def is_wanted(frame: FrameType) -> bool:
        if loop.takes_batch:  # It is set only after the loop has been opened.
            for each in theirs:
                each.f_trace = None
        return bool(loop.takes_batch and loop.takes_batch(frame))

    return Trap(action, theirs, is_wanted)


def library_frames(loop: Loop) -> list[FrameType]:
    """Return the frames of a library between here and the script's call of it, innermost first."""
    frames = list(stack.frames())
    inner = frames[: frames.index(loop.frame)] if loop.frame in frames else []
    return [frame for frame in inner if not stack.is_ours(frame)]


def debug(frame: FrameType, on_quit: Callable[[], NoReturn]) -> Tracer:
    """Open pdb at the frame's present line."""
    import pdb

    class Debugger(pdb.Pdb):
        def set_quit(self) -> NoReturn:  # It would raise in the script, which may catch that and train on.
            on_quit()

    debugger = Debugger(stdin=sys.__stdin__, stdout=sys.__stdout__, nosigint=True)
    debugger.use_rawinput = sys.stdout is sys.__stdout__
    debugger.set_trace(frame)
    debugger.set_step()
    tracer: Tracer = debugger.trace_dispatch(frame, "line", None)
    return tracer

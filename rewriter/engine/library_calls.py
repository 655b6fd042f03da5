"""Which calls of a library's loop are the script's training, and which only part of something else.

The same `fit` may be the whole experiment, a line of set-up, or one step of the user's own loop. Its loop is saved if
the script reached it through a wrapped call, or if the user named the function with `--loop`. Otherwise it just runs,
and a resume runs it again like any other code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

from rewriter.engine.session import Session
from rewriter.process import Process
from rewriter.script import stack


def may_reach_loop(process: Process, method: object) -> bool:
    """Tell whether a call may come to a loop that is saved: one of the same library, or one that the user named."""
    owner = getattr(method, "__self__", method)
    classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in (method, *classes)}
    return bool(process.settings.loop or packages & process.library_loops.packages)


def training_call(session: Session, method: Callable[..., Any], unsaved: Callable[[], None]) -> Callable[..., Any]:
    """Return the method, marked as training. `unsaved` is called if it returns without having come to a loop."""
    return functools.partial(_train, session, method, unsaved)


def _train(
    session: Session, method: Callable[..., Any], unsaved: Callable[[], None], /, *args: Any, **kwargs: Any
) -> Any:
    session.process.library_loops.is_routing = True
    route_trainers(session.process)
    entered = session.loops_entered
    result = method(*args, **kwargs)
    if session.loops_entered == entered:
        unsaved()
    return result


def is_training(session: Session, frame: FrameType) -> bool:
    """Tell whether the loop of the library's function in this frame is one to save."""
    function_of = session.process.project.library_function
    own_loops = [loop.frame for loop in session.active if not function_of(loop.frame)]
    seen: set[int] = set()
    is_chosen = False
    for each in stack.frames(frame):
        if each.f_code is _train.__code__:
            return True
        if each in own_loops:
            break
        if function := function_of(each):
            if id(function) in seen:  # Such as an evaluation, by the same engine that trains.
                return False
            seen.add(id(function))
            is_chosen |= function.is_users_choice
    return is_chosen


# Trainers that an adapter drives, such as Lightning's, where it is a library that calls them.


def driver_of(process: Process, method: Any) -> Callable[..., Any] | None:
    """Return what an adapter has to be called in place of a method such as `trainer.fit`, or None."""
    driven = next((found for find in process.trainers if (found := find(method)) is not None), None)
    if driven is None or not process.library_loops.is_routing:
        return driven
    return functools.partial(_drive, process, id(getattr(method, "__self__", None)), driven)


def route_trainers(process: Process) -> None:
    """Have the trainers' methods look for a wrapped call above them. Only a script that makes one gets this patch."""
    while process.library_loops.is_routing and process.library_loops.trainer_methods:
        process.patcher.wrap(*process.library_loops.trainer_methods.pop(), functools.partial(_route, process))


def _route(process: Process, original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    method = MethodType(original, trainer)
    is_wanted = id(trainer) not in process.library_loops.driven and stack.running(_train.__code__, stack.above(1))
    return ((is_wanted and driver_of(process, method)) or method)(*args, **kwargs)


def _drive(process: Process, trainer: int, driven: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    process.library_loops.driven.append(trainer)
    try:
        return driven(*args, **kwargs)
    finally:
        process.library_loops.driven.remove(trainer)

"""What the calls in the user's file do: they turn a `for`, a `while` or a `fit` into a `Loop`."""

from __future__ import annotations

import ast
import inspect
import sys
import threading
from collections.abc import Iterator
from time import monotonic
from types import FrameType
from typing import Any, TypeVar

from rewriter import messages
from rewriter.engine import ending, exits
from rewriter.engine.loops import Loop
from rewriter.engine.session import Session
from rewriter.engine.unsavable import ITERATOR
from rewriter.process import Current
from rewriter.state.handler import Inexact

T = TypeVar("T")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NOTHING = object()


def loop(iterable: T) -> T:
    """Wrap the iterable of a training loop."""
    frame = sys._getframe(1)
    session = Current.process and Current.process.session
    if session and session.active and _needs_only_counting(session, frame):
        return _count(session, frame, iterable)  # type: ignore[return-value]
    session = _session_for(frame)
    return iterable if session is None else _iterate(session, frame, iterable)  # type: ignore[return-value]


def loop_while(test: object) -> object:
    """Wrap the test of a training loop."""
    frame = sys._getframe(1)
    session = Current.process and Current.process.session
    if session and session.active:
        last = session.active[-1]
        if last.frame is frame and frame.f_lasti in last.offsets:
            return _turn(last, test)
    session = _session_for(frame)
    if session is None:
        return test
    for known in session.active:
        if known.frame is frame and known.lines and known.line == frame.f_lineno:
            known.offsets.add(frame.f_lasti)
            return _turn(known, test)
    return _enter_while(session, frame, bool(test))


def loop_exit() -> None:
    """Stand before a `break` or a `return` that leaves a training loop."""
    session = Current.process and Current.process.session
    if session and session.active and session.active[-1].baseline:
        frame = sys._getframe(1)
        if current := next((each for each in reversed(session.active) if each.frame is frame), None):
            exits.before_exit(current)


def fit(method: T) -> T:
    """Wrap the method of a library that owns the training loop."""
    frame = sys._getframe(1)
    session = _session_for(frame)
    if session is None:
        return method
    for driver in session.process.trainers:
        if (driven := driver(method)) is not None:
            return driven  # type: ignore[return-value]
    code = getattr(method, "__code__", None)
    if not session.active and not (code and session.process.project.owns(code.co_filename)):
        name = getattr(method, "__qualname__", type(method).__name__)
        session.process.warn("not-saved", f"{name} at {_where(frame)} is seeded, but no adapter can save it midway")
    return method


def _where(frame: FrameType) -> str:
    process, file = Current.process, frame.f_code.co_filename
    return f"{process.project.relative(file) if process else file}:{frame.f_lineno}"


def _session_for(frame: FrameType) -> Session | None:
    """Return the session, if a loop in this frame can be saved. Say so once where it cannot."""
    process = Current.process
    if process is None:
        if not Current.disabled and frame.f_code not in Current.told:
            Current.told.add(frame.f_code)
            messages.say(f"the loop at {_where(frame)} is not being saved: the main script is not instrumented")
        return None
    if any(is_tracing() for is_tracing in process.tracing):
        return None
    session = process.session
    if session is None:
        if not process.child:
            return None  # A rank that could not meet the others, and has said so.
        place = "a child process"
    elif threading.current_thread() is not threading.main_thread():
        place = "a thread"
    elif session.restoring:
        return None
    elif frame.f_code.co_flags & _SUSPENDS or _is_fetching(frame):
        place = "a generator or a coroutine"
    else:
        return session
    # Inside one iteration of a loop that is saved, it is simply run again.
    if not (session and session.active):
        process.warn("not-saved", f"the loop at {_where(frame)} is not being saved: it runs in {place}")
    return None


def _is_fetching(frame: FrameType | None) -> bool:
    """Tell whether this code was called to make an item for one of our loops."""
    while frame is not None and frame.f_code is not _iterate.__code__:
        frame = frame.f_back
    return frame is not None


def _needs_only_counting(session: Session, frame: FrameType) -> bool:
    """Inside an iteration that has no snapshot nothing can be saved, and tiny epochs should cost next to nothing."""
    outer, process = session.active[-1], session.process
    return not (
        outer.covered
        or (outer.lines and (outer.frame is not frame or frame.f_lineno not in outer.lines))  # It may have been left.
        or process.coordinator
        or session.schedule.watched
        or session.restoring
        or frame.f_code.co_flags & _SUSPENDS
        or threading.get_ident() != threading.main_thread().ident
        or (process.tracing and any(is_tracing() for is_tracing in process.tracing))
    )


def _count(session: Session, frame: FrameType, iterable: Any) -> Iterator[Any]:
    outer, check, first = session.active[-1], session.check, True
    iterator, late_from = iter(iterable), session.late_from()
    del iterable
    while (item := next(iterator, _NOTHING)) is not _NOTHING:
        outer.entered += first
        entered, first = outer.entered, False
        try:
            yield item
        finally:
            session.step += entered == outer.entered
        if session.step >= check.next_step and entered == outer.entered:
            check.look()
        if monotonic() >= late_from and session.takes_up_late():
            del item
            yield from _iterate(session, frame, iterator, late=True)
            return


def _iterate(session: Session, frame: FrameType, iterable: Any, late: bool = False) -> Iterator[Any]:
    """With `late`, `iterable` is the iterator of a loop that has run unsaved so far."""
    extent = None if late else _extent(iterable)
    roots = {ITERATOR: iterable if late else iter(iterable)}
    del iterable
    # The baseline is taken with the first item in hand. By then a sampler has drawn its order and a generator has
    # started, so what they made is named, and need not be saved.
    held = [next(roots[ITERATOR], _NOTHING)]
    if held[0] is _NOTHING:
        return
    current, is_leaving_later = session.enter(roots, extent, frame, late), False

    def replay(count: int) -> None:
        _replay(roots[ITERATOR], count)

    try:
        current.begin()
        if current.saved_exit and current.saved:
            exits.jump_out(current, lambda: current.restore(replay))
            yield held.pop()
        elif current.saved is not None:
            ended = current.saved_end
            longer = session.forced and ended and not current.saved_exit and _may_be_longer(current, extent)
            current.restore(replay, own_place=longer)
            if longer:
                current.take_snapshot(None)  # The place before the next item, should there be one.
            held = [_NOTHING if ended and not longer else next(roots[ITERATOR], _NOTHING)]
            if ended and held[0] is not _NOTHING:
                session.reopen(current)
        else:
            current.restore()
        tick = current.tick
        if held and held[0] is not _NOTHING:
            yield held.pop()  # The first batch must not stay alive for the whole loop.
            tick()
            iterator, may_be_late = roots[ITERATOR], current.baseline is None
            while not (may_be_late and current.is_outgrown()):
                if (item := next(iterator, _NOTHING)) is _NOTHING:  # `for` would call `__iter__` a second time.
                    break
                yield item
                tick()
            else:
                current.end()
                yield from _iterate(session, frame, iterator, late=True)
                return
        current.end()
    except GeneratorExit:
        session.left_by_error = not ending.is_leaving(frame)
        is_leaving_later = not session.left_by_error and current.baseline is not None and exits.after_break(current)
        raise
    finally:
        if not is_leaving_later:
            current.leave()


def _may_be_longer(current: Loop, extent: str | None) -> bool:
    """An outermost loop of unknown length is tried; for an inner one that would load a whole epoch."""
    assert current.target
    return current.target.mark["extent"] != extent or (extent is None and current.parent is current.session.top)


def _replay(iterator: Iterator[Any], count: int) -> None:
    with messages.Progress("replaying the loop's iterator") as progress:
        for done in range(1, count):
            if next(iterator, _NOTHING) is _NOTHING:
                raise Inexact(f"its iterator now ends after {done} items")
            progress(done, count)


def _extent(iterable: Any) -> str | None:
    """Describe what a loop runs over, so that a resume over anything else is noticed."""
    inner = getattr(iterable, "__dict__", {}).get("iterable", iterable)  # A progress bar's.
    if isinstance(inner, range):
        return repr(inner)
    if type(inner) is enumerate:
        inner = inner.__reduce__()[1][0]
    if type(inner) in (list, tuple) or type(inner).__name__.endswith("range_iterator"):
        return f"{len(inner) if isinstance(inner, (list, tuple)) else inner.__length_hint__()} items"
    return None


def _enter_while(session: Session, frame: FrameType, going: bool, late: bool = False) -> bool:
    if not going:
        return False
    current = session.enter({}, None, frame, late)
    statement = session.process.project.while_at(frame.f_code.co_filename, frame.f_lineno)
    current.lines = (
        range(statement.lineno, (statement.body[-1].end_lineno or 0) + 1) if statement else range(sys.maxsize)
    )
    current.offsets.add(frame.f_lasti)
    current.begin()
    if current.saved_exit and current.saved:
        exits.jump_out(current, current.restore)
        return True
    ended, may_be_longer = current.saved_end, session.forced and not current.saved_exit
    current.restore()
    if ended and may_be_longer and statement and _test_again(statement, frame):
        session.reopen(current)
    elif ended:
        current.end()
        return False
    return True


def _test_again(statement: ast.While, frame: FrameType) -> bool:
    """Evaluate a finished loop's test in the restored state, since its limit may have been raised."""
    test = statement.test
    if isinstance(test, ast.Call) and isinstance(test.func, ast.Attribute) and test.func.attr == "loop_while":
        test = test.args[0]
    code = compile(ast.Expression(test), frame.f_code.co_filename, "eval")
    return bool(eval(code, {**frame.f_globals, **frame.f_locals}))


def _turn(current: Loop, test: object) -> bool:
    if test:
        current.tick()
        if current.baseline is None and current.is_outgrown():
            current.end()
            return _enter_while(current.session, current.frame, True, late=True)
        return True
    current.count += 1
    current.session.step += not current.entered
    current.end()
    return False

"""What the calls in the user's file do: they turn a `for`, a `while` or a `fit` into calls of a loop driver."""

from __future__ import annotations

import ast
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path
from sys import _getframe
from time import monotonic
from types import FrameType
from typing import Any, TypeVar

from rewriter import messages
from rewriter.engine import ending, exits, library_calls
from rewriter.engine.driver import StatementDriver, counts_inner_loops, enter_loop
from rewriter.engine.loops import Loop, LoopStack, WhileSite
from rewriter.engine.session import Session, session_of
from rewriter.process import Current
from rewriter.script import calls, stack
from rewriter.state.handler import Inexact
from rewriter.workspace.programs import program_at

T = TypeVar("T")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NOTHING = object()
_latest: LoopStack | None = None
"""The loops of the session that last had a `while`. Going by `Current` would make each short step a third dearer."""


def loop(iterable: T) -> T:
    """Wrap the iterable of a training loop."""
    frame = _getframe(1)
    session = Current.process and Current.process.session
    if isinstance(session, Session) and session.active and _needs_only_counting(session, frame):
        return _count(session, frame, iterable)  # type: ignore[return-value]
    session = _session_for(frame)
    return iterable if session is None else _iterate(session, frame, iterable)  # type: ignore[return-value]


def loop_while(test: object) -> object:
    """Wrap the test of a training loop. Tiny episodes pay for each line here."""
    global _latest
    frame = _getframe(1)
    loops = _latest
    if loops is not None and frame is loops.short_frame and frame.f_lasti in loops.short_tests:
        step = loops.step = loops.step + 1
        if test:
            return step < loops.short_look or _look_at_short(frame)
        loops.short_frame = None
        return False
    process = Current.process
    if process is None or type(session := process.session) is not Session or not session.active:
        return _loop_while(frame, test)
    loops = _latest = session.loops
    last = loops.active[-1]
    if last.quiet_until and (site := last.short_sites.get(frame.f_lasti)) and site.code is frame.f_code:
        is_inside = (frame is last.frame and not last.lines) or _is_inside(session, last, frame)
        if is_inside and loops.short_frame is None and not last.covered:
            if not test:
                return False
            last.entered += 1
            look, checked = loops.step + last.stride, session.check.next_step
            loops.short_frame, loops.short_site, loops.short_tests = frame, site, site.tests
            loops.short_look = look if look < checked else checked
            return True
    if last.frame is frame and (after_iteration := last.tests.get(frame.f_lasti)):
        return after_iteration(test)
    return _loop_while(frame, test)


def _loop_while(frame: FrameType, test: object) -> object:
    """Take a test that its loop has not met before: the first, or a copy of it."""
    session = _session_for(frame)
    if session is None:
        return test
    if frame is session.loops.short_frame and frame.f_lineno == session.loops.short_site.line:
        _open_short(session)
    for known in session.active:
        if known.frame is frame and known.lines and known.line == frame.f_lineno:
            # Python compiles a second copy of the test, at the loop's foot.
            after_iteration = known.tests[frame.f_lasti] = next(iter(known.tests.values()))
            if known.site:
                known.site.tests.add(frame.f_lasti)
            return after_iteration(test)
    return bool(test) and _enter_while(session, frame)


def loop_exit() -> None:
    """Stand before a `break` or a `return` that leaves a training loop."""
    session = Current.process and Current.process.session
    if not (isinstance(session, Session) and session.active) or session.loops.short_frame is not None:
        return
    frame, last = _getframe(1), session.active[-1]
    if last.lines and last.frame is frame and not last.entered:  # Nothing else tells at once that a `while` is left.
        session.loops.on_cut_short(last)
    if last.baseline and (current := next((each for each in reversed(session.active) if each.frame is frame), None)):
        exits.before_exit(StatementDriver(session, current))


def fit(method: T) -> T:
    """Wrap the method of a library that owns the training loop."""
    frame = _getframe(1)
    session = _session_for(frame)
    if session is None:
        return method
    if (driven := library_calls.driver_of(session.process, method)) is not None:
        return driven  # type: ignore[return-value]
    code = getattr(method, "__code__", None)
    is_expected = not session.active and not (code and session.process.project.owns(code.co_filename))
    call = f"{getattr(method, '__qualname__', type(method).__name__)} at {_where(frame)}"

    def unsaved() -> None:
        if is_expected:
            session.process.warn("not-saved", f"{call} is seeded, but no adapter can save it midway")

    is_program = program_at(Path(frame.f_code.co_filename)) is not None
    if not (is_program or library_calls.may_reach_loop(session.process, method)):
        unsaved()
        return method
    is_expected &= not (is_program or isinstance(method, type))  # A command line may be asked for other work.
    return library_calls.training_call(session, method, unsaved)  # type: ignore[return-value,arg-type]


def _where(frame: FrameType) -> str:
    process, file = Current.process, frame.f_code.co_filename
    return f"{process.project.relative(file) if process else file}:{frame.f_lineno}"


def _session_for(frame: FrameType) -> Session | None:
    """Return the session, if a loop in this frame can be saved. Say so once where it cannot."""
    process = Current.process
    if process is None:
        if not Current.disabled and frame.f_code not in Current.told:
            Current.told.add(frame.f_code)
            in_cell = "get_ipython" in vars(sys.modules["__main__"])
            why = "no cell has run `%load_ext rewriter`" if in_cell else "the main script is not instrumented"
            messages.say(f"the loop at {_where(frame)} is not being saved: {why}")
        return None
    if any(is_tracing() for is_tracing in process.tracing):
        return None
    session = session_of(process)
    if session is None:
        if not (process.child or process.cells):
            return None  # A rank that could not meet the others, and has said so.
        place = "a child process" if process.child else "a cell that was not seen to train"
    elif threading.current_thread() is not threading.main_thread():
        place = "a thread"
    elif session.restoring:
        return None
    elif _may_pause_unseen(session, frame) or _is_fetching(frame):
        place = "a generator or a coroutine"
    else:
        return session
    # Inside one iteration of a loop that is saved, it is simply run again.
    if not (session and session.active):
        process.warn("not-saved", f"the loop at {_where(frame)} is not being saved: it runs in {place}")
    return None


def _may_pause_unseen(session: Session, frame: FrameType) -> bool:
    """A library's wrapped generator tells us when it yields."""
    return bool(frame.f_code.co_flags & _SUSPENDS) and not session.process.project.library_function(frame)


def _is_fetching(frame: FrameType) -> bool:
    """Tell whether this code was called to make an item for one of our loops."""
    return any(stack.running(each.__code__, frame) for each in (_iterate, _count))


def _needs_only_counting(session: Session, frame: FrameType) -> bool:
    """Tell whether an inner `for` can do without a driver, so that tiny epochs cost next to nothing."""
    outer = session.active[-1]
    if outer.covered or session.loops.short_frame is not None:
        return False
    is_inside = (frame is outer.frame and not outer.lines and outer.quiet_until) or _is_inside(session, outer, frame)
    return bool(is_inside and (outer.quiet_until or counts_inner_loops(session, outer)))


def _is_inside(session: Session, outer: Loop, frame: FrameType) -> bool:
    """Tell whether the body of a loop is running this frame, as an ordinary call and on its own thread."""
    if outer.lines and outer.frame.f_lineno not in outer.lines:  # It has been left.
        return False
    caller: FrameType | None = frame
    while caller is not outer.frame:
        if caller is None or caller.f_code is _iterate.__code__ or caller.f_code is _count.__code__:
            return False
        caller = caller.f_back
    tracing = session.process.tracing
    return not (_may_pause_unseen(session, frame) or (tracing and any(is_tracing() for is_tracing in tracing)))


def _count(session: Session, frame: FrameType, iterable: Any) -> Iterator[Any]:
    """Run a loop that cannot be saved, and only count its steps, unless it runs so long that it becomes a late one."""
    loops, outer, check = session.loops, session.active[-1], session.check
    iterator, entered = iter(iterable), -1
    del iterable
    late_from = outer.iteration_began + outer.quiet_patience if outer.quiet_until else session.saver.late_from()
    try:
        for item in map(next, repeat(iterator)):  # A bare `for` would call `__iter__` a second time.
            if entered < 0:
                outer.entered += 1
                loops.short_look = loops.step + outer.stride
            entered = outer.entered
            try:
                yield item
            finally:
                if is_step := entered == outer.entered:
                    loops.step += 1
                else:  # As a driver would, close a `while` that the body has broken out of.
                    loops.leave_inside(outer)
            if is_step and loops.step >= check.next_step:
                check.look()
            if loops.step >= loops.short_look or not is_step:
                loops.short_look = loops.step + outer.stride
                if monotonic() >= late_from and session.saver.wants_late_loop():
                    break
        else:
            return
    except Exception:  # The iterator has raised. A driver counts the iteration that this cuts short.
        loops.step += entered >= 0
        raise
    del item
    yield from _iterate(session, frame, iterator, late=True)


def _iterate(session: Session, frame: FrameType, iterable: Any, late: bool = False) -> Iterator[Any]:
    """Be the iterator of the script's `for` statement. Each time that it asks for an item is a safe point.

    With `late`, `iterable` is the iterator of a loop that has run unsaved so far.
    """
    extent = None if late else _extent(iterable)
    iterator = iterable if late else iter(iterable)
    # The baseline is taken with the first item in hand. By then a sampler has drawn its order and a generator has
    # started, so what they made is part of it, and need not be saved.
    held = [next(iterator, _NOTHING)]
    del iterable
    if held[0] is _NOTHING:
        return
    driver = StatementDriver(session, enter_loop(session, {}, extent, iterator, frame=frame, late=late))
    is_leaving_later = False
    del iterator  # A restore may replace it.

    def replay(count: int) -> None:
        _replay(driver.iterator, count)

    def fetch() -> bool:
        held[0] = next(driver.iterator, _NOTHING)
        return held[0] is not _NOTHING

    try:
        if exits.jump_out(driver, replay):
            yield held.pop()  # The jump is made from the first line of the body, before that runs.
            driver.end()
            return
        is_longer = _may_be_longer(driver, extent)
        if not driver.restore(replay, fetch if is_longer else None, is_longer=is_longer):
            return
        if driver.saved is None or is_longer or fetch():  # After a restore, the item in hand is an old one.
            step = driver.step
            yield held.pop()  # The first batch must not stay alive for the whole loop.
            step()
            iterator, may_be_late = driver.iterator, driver.loop.baseline is None
            while not (may_be_late and driver.is_outgrown()):
                if (item := next(iterator, _NOTHING)) is _NOTHING:  # `for` would call `__iter__` a second time.
                    break
                yield item
                step()
            else:  # It has run unsaved for too long, so the rest becomes a late loop.
                driver.end()
                yield from _iterate(session, frame, iterator, late=True)
                return
        driver.end()
    except GeneratorExit:  # The body was left by `break`, `return` or an exception.
        session.left_by_error = not ending.is_leaving(frame)
        is_leaving_later = not session.left_by_error and driver.loop.baseline is not None and exits.after_break(driver)
        raise
    finally:
        if not is_leaving_later:
            driver.leave()


def _may_be_longer(driver: StatementDriver, extent: str | None) -> bool:
    """Tell whether a forced resume should look for more items in a loop that had run out of them.

    An outermost loop of unknown length is tried; for an inner one that would load a whole epoch.
    """
    is_unknown = extent is None and driver.loop.outer is None
    return _may_go_on(driver) and (driver.has_other_extent or is_unknown)


def _may_go_on(driver: StatementDriver) -> bool:
    """Tell whether the user has forced the resume of a loop that had run to its end, perhaps to make it longer."""
    return driver.forced and driver.had_ended and not driver.had_exited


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


def _enter_while(session: Session, frame: FrameType, late: bool = False) -> bool:
    """The loop's test has held for the first time. Return whether to run its body."""
    statement = session.process.project.while_at(frame.f_code.co_filename, frame.f_lineno)
    lines = range(statement.lineno, (statement.body[-1].end_lineno or 0) + 1) if statement else range(sys.maxsize)
    driver = StatementDriver(session, enter_loop(session, {}, frame=frame, lines=lines, late=late))
    loop = driver.loop
    loop.tests[frame.f_lasti] = _after_iteration(driver)
    is_recursive = isinstance(loop.around, Loop) and loop.around.lines == lines  # Its test must not look like an entry.
    if statement and isinstance(loop.around, Loop) and not (late or is_recursive or frame.f_code.co_flags & _SUSPENDS):
        loop.site = loop.around.short_sites.get(frame.f_lasti)
        if loop.site is None or loop.site.code is not frame.f_code:
            loop.site = WhileSite(frame.f_code, loop.line, lines, {frame.f_lasti})
            loop.around.short_sites[frame.f_lasti] = loop.site
        session.loops.open_short = _open_short

    def goes_on() -> bool:
        return _may_go_on(driver) and statement is not None and _test_again(statement, frame)

    return exits.jump_out(driver) or driver.restore(goes_on=goes_on)


def _after_iteration(driver: StatementDriver) -> Callable[[object], bool]:
    """Return what takes the outcome of a `while` loop's test from the second time on."""
    step, may_be_late = driver.step, driver.loop.baseline is None

    def after_iteration(test: object) -> bool:
        if not test:
            driver.end(count_iteration=True)
            return False
        step()
        if may_be_late and driver.is_outgrown():
            driver.end()
            return _enter_while(driver.session, driver.loop.frame, late=True)
        return True

    return after_iteration


def _look_at_short(frame: FrameType) -> bool:
    """Give the self-check its turn in a short `while`, and go on as a late loop if it has run for long."""
    session = Current.process and session_of(Current.process)
    if not session or frame is not session.loops.short_frame:  # This is a forked child.
        return True
    loops, check, outer = session.loops, session.check, session.active[-1]
    if loops.step >= check.next_step:
        check.look()
    loops.short_look = min(loops.step + outer.stride, check.next_step)
    if monotonic() < outer.iteration_began + outer.quiet_patience or not session.saver.wants_late_loop():
        return True
    loops.short_frame = None
    return _enter_while(session, frame, late=True)


def _open_short(session: Session) -> None:
    """Give a short `while` a `Loop` after all. One that the script has left meanwhile is only closed."""
    loops = session.loops
    frame, site = loops.short_frame, loops.short_site
    if frame is None or frame not in stack.frames() or frame.f_lineno not in site.lines:
        loops.leave_short()
        return
    loops.short_frame = None
    loops.active[-1].entered -= 1
    loop = enter_loop(session, {}, frame=frame, lines=site.lines)
    loop.line, loop.site = site.line, site
    loop.tests = dict.fromkeys(site.tests, _after_iteration(StatementDriver(session, loop)))


def _test_again(statement: ast.While, frame: FrameType) -> bool:
    """Evaluate a finished loop's test in the restored state, since its limit may have been raised."""
    code = compile(ast.Expression(calls.unwrapped(statement.test)), frame.f_code.co_filename, "eval")
    return bool(eval(code, {**frame.f_globals, **frame.f_locals}))

"""Save a loop that is left by `break` or `return`, and let a resumed script leave it in the same way.

After a plain `break` the state is taken at the first line past the loop, and a resume just ends the loop. A `return`,
or a `break` that skips an `else`, is saved before the statement, and a resume jumps to it as a debugger would.
Where no jump can go, the state is saved all the same, for `export`, and a resume goes on from the snapshot before.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from rewriter import debug
from rewriter.engine.chain import NO_JUMP
from rewriter.engine.driver import StatementDriver
from rewriter.engine.exit_sites import Shape, shape_of
from rewriter.engine.resume import Replay


def before_exit(driver: StatementDriver) -> None:
    """The loop's frame is about to run a `break` or a `return`."""
    shape, line = _shape(driver), driver.loop.frame.f_lineno
    if shape is None or line not in shape.body:
        return
    index, statement = next(((n, each) for n, each in enumerate(shape.exits) if each.line >= line), (0, None))
    if statement is None or not statement.is_own:
        return
    if not statement.is_return and not shape.has_else:
        _save_after(driver, shape)
    else:
        _save_here(driver, {"jump": index} if statement.landing else NO_JUMP, statement.is_return)


def after_break(driver: StatementDriver) -> bool:
    """A `for` loop has dropped its iterator. Return True if that was for a `break`, which will be saved."""
    shape, line = _shape(driver), driver.loop.frame.f_lineno
    if shape is None or shape.has_else:
        return False
    returns = [each.line for each in shape.exits if each.is_return]
    if returns and (line in returns or not any(each.line == line and each.is_own for each in shape.exits)):
        _save_here(driver, NO_JUMP, is_return=line in returns)
        return False
    return _save_after(driver, shape)


def _save_here(driver: StatementDriver, place: dict[str, Any], is_return: bool) -> None:
    session, loop = driver.session, driver.loop
    leaves_all = is_return and session.active[0].frame is loop.frame
    if place is not NO_JUMP or ((leaves_all or loop.outer is None) and not session.stop_requested):
        driver.exit(place, leaves_all)


def _save_after(driver: StatementDriver, shape: Shape) -> bool:
    """Wait for the frame to be out of the loop: a `with` or a `finally` inside it has yet to run."""
    if driver.session.saver.wants_exit(driver.loop):
        _at_line(driver.loop.frame, lambda line: line not in shape.body, lambda: driver.exit(None), driver.leave)
        return True
    return False


def jump_out(driver: StatementDriver, replay: Replay | None = None) -> bool:
    """Return False unless the checkpoint left the loop by a statement that must be jumped to.

    Otherwise the caller lets the frame enter the loop's body. There the state is restored, and the jump is made.
    """
    if not (driver.had_exited and driver.saved):
        return False
    loop, shape, index = driver.loop, _shape(driver), driver.saved["jump"]
    landing = shape.exits[index].landing if shape and index < len(shape.exits) else None

    def jump() -> None:
        driver.restore_for_jump(replay)
        debug.log(f"leaving {loop} by a jump to line {landing}")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python says that it sets unbound variables to None.
                loop.frame.f_lineno = landing  # type: ignore[misc]
        except (TypeError, ValueError):
            debug.swallowed()
            driver.session.fall_back(f"{loop} cannot be left where it was")
        driver.end()

    _at_line(loop.frame, lambda line: shape is None or line in shape.body, jump, driver.leave)
    return True


def _at_line(
    frame: FrameType, is_wanted: Callable[[int], bool], action: Callable[[], None], otherwise: Callable[[], None]
) -> None:
    """Trace a frame until it comes to a wanted line or returns, and call `action`; on an exception, `otherwise`."""
    theirs, theirs_here = sys.gettrace(), frame.f_trace

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if event not in ("exception", "return") and not (event == "line" and is_wanted(frame.f_lineno)):
            return trace
        try:
            (otherwise if event == "exception" else action)()
        finally:
            sys.settrace(theirs)
            frame.f_trace = theirs_here
        return theirs_here

    frame.f_trace = trace
    sys.settrace(lambda *_: None)


def _shape(driver: StatementDriver) -> Shape | None:
    return shape_of(driver.session.process.project, driver.loop.frame.f_code.co_filename, driver.loop.line)

"""Save a loop that is left by `break` or `return`, and let a resumed script leave it in the same way.

After a plain `break` the state is taken at the first line past the loop, and a resume just ends the loop. A `return`,
or a `break` that skips an `else`, is saved before the statement, and a resume jumps to it as a debugger would.
Where no jump can go, the state is saved all the same, for `export`, and a resume goes on from the link before.
"""

from __future__ import annotations

import ast
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from rewriter import debug
from rewriter.engine.chain import NO_JUMP

if TYPE_CHECKING:
    from rewriter.engine.loops import Loop
    from rewriter.engine.session import Session

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LATER = ("orelse", "finalbody")


class _Exit(NamedTuple):
    statement: ast.Break | ast.Return
    is_own: bool
    """No other loop lies between the statement and this one."""
    landing: int | None
    """The line from which the script reaches the statement and does nothing else, if a jump may go there."""

    @property
    def line(self) -> int:
        return self.statement.lineno

    @property
    def is_return(self) -> bool:
        return isinstance(self.statement, ast.Return)


class _Shape(NamedTuple):
    body: range
    has_else: bool
    exits: list[_Exit]


def before_exit(loop: Loop) -> None:
    """The loop's frame is about to run a `break` or a `return`."""
    shape, line = _shape_of(loop), loop.frame.f_lineno
    if shape is None or line not in shape.body:
        return
    index, statement = next(((n, each) for n, each in enumerate(shape.exits) if each.line >= line), (0, None))
    if statement is None or not statement.is_own:
        return
    if not statement.is_return and not shape.has_else:
        _save_after(loop, shape)
    else:
        _save_here(loop, {"jump": index} if statement.landing else NO_JUMP, statement.is_return)


def _save_here(loop: Loop, place: dict[str, Any], is_return: bool) -> None:
    session = loop.session
    leaves_all = is_return and session.active[0].frame is loop.frame
    if place is not NO_JUMP or ((leaves_all or loop.parent is session.top) and not session.signals.pending):
        loop.exit(place, leaves_all)


def after_break(loop: Loop) -> bool:
    """A `for` loop has dropped its iterator. Return True if that was for a `break`, which will be saved."""
    shape, line = _shape_of(loop), loop.frame.f_lineno
    if shape is None or shape.has_else:
        return False
    returns = [each.line for each in shape.exits if each.is_return]
    if returns and (line in returns or not any(each.line == line and each.is_own for each in shape.exits)):
        _save_here(loop, NO_JUMP, is_return=line in returns)
        return False
    return _save_after(loop, shape)


def _save_after(loop: Loop, shape: _Shape) -> bool:
    """Wait for the frame to be out of the loop: a `with` or a `finally` inside it has yet to run."""
    if loop.wants_exit():
        _at_line(loop.frame, lambda line: line not in shape.body, lambda: loop.exit(None), loop.leave)
        return True
    return False


def jump_out(loop: Loop, restore: Callable[[], None]) -> None:
    """Let the frame enter the loop's body; there restore the state, and go to the statement that left the loop."""
    shape, index = _shape_of(loop), loop.saved["jump"]
    landing = shape.exits[index].landing if shape and index < len(shape.exits) else None

    def jump() -> None:
        restore()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python says that it sets unbound variables to None.
                loop.frame.f_lineno = landing  # type: ignore[misc]
        except (TypeError, ValueError):
            debug.swallowed()
            loop.session.fall_back(f"the loop at {loop.file}:{loop.line} cannot be left where it was")
        loop.end()

    _at_line(loop.frame, lambda line: shape is None or line in shape.body, jump, loop.leave)


def take_back_timed(session: Session) -> None:
    """The script left its loop by the clock, and then stopped unfinished, as one does that requeues itself.

    A resume that left the loop in the same way would never train again.
    """
    project = session.process.project
    for snapshot in reversed(session.top.entry.snapshots()):
        if not snapshot.meta.get("exit") or session.process.rank:
            return
        file, _, line = snapshot.meta["loop"].rpartition(":")
        tree = next((project.tree(name) for name in list(project.sources) if project.relative(name) == file), None)
        shape = _shape_at(tree, int(line)) if tree else None
        if snapshot.stored and shape and any(session.check.timers.is_timed(each.statement) for each in shape.exits):
            session.selector.reject(snapshot)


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


def _shape_of(loop: Loop) -> _Shape | None:
    tree = loop.session.process.project.tree(loop.frame.f_code.co_filename)
    return _shape_at(tree, loop.line) if tree else None


@functools.lru_cache(64)
def _shape_at(tree: ast.Module, line: int) -> _Shape | None:
    for node in ast.walk(tree):
        if isinstance(node, _LOOPS) and node.lineno <= line < node.body[0].lineno:
            body = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
            return _Shape(body, bool(node.orelse), list(_exits_in(node.body, None, is_own=True, is_open=True)))
    return None


def _exits_in(block: list[ast.stmt], holder: ast.If | None, is_own: bool, is_open: bool) -> Iterator[_Exit]:
    """`is_open` says that only `if` statements lie around the block. A jump may enter nothing else."""
    block = [each for each in block if not (isinstance(each, ast.Expr) and ast.unparse(each) == "_detrain.loop_exit()")]
    for index, statement in enumerate(block):
        if isinstance(statement, (ast.Break, ast.Return)):
            landing = statement.lineno if is_open else None
            if index and block[index - 1].end_lineno == statement.lineno:
                landing = None
            elif holder and holder.test.end_lineno == statement.lineno:  # `if done: return`, whose test runs again.
                acts = any(isinstance(node, (ast.Call, ast.NamedExpr)) for node in ast.walk(holder.test))
                landing = None if acts or not is_open else holder.lineno
            yield _Exit(statement, is_own, landing)
        elif isinstance(statement, ast.If):
            yield from _exits_in(statement.body, statement, is_own, is_open)
            yield from _exits_in(statement.orelse, None, is_own, is_open)
        elif not isinstance(statement, _SCOPES):
            clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
            yield from _exits_in(
                getattr(statement, "body", []), None, is_own and not isinstance(statement, _LOOPS), False
            )
            for inner in (*(clause.body for clause in clauses), *(getattr(statement, key, []) for key in _LATER)):
                yield from _exits_in(inner, None, is_own, False)

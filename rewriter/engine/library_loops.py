"""Save a training loop that lies in an installed library.

Once its module has been imported, the function is given new code, with the same calls around its loop that
`instrument` puts into a script. From there on the engine treats the loop like the script's own, and the function's
variables are state. This module installs that code, and holds what it calls.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable, Iterator
from time import monotonic
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

from rewriter import debug
from rewriter.engine import library_calls, wrappers
from rewriter.engine.schedule import LONG_SECONDS
from rewriter.engine.session import Session, session_of
from rewriter.patching.features import REMEDY
from rewriter.process import Current, Process
from rewriter.script import library_code, stack
from rewriter.script.calls import ALIAS
from rewriter.script.library_code import LibraryFunction, NoLoop, Rewritten
from rewriter.script.project import read_bytes
from rewriter.store import code_cache
from rewriter.workspace.project import checkpoint_folder
from rewriter.workspace.settings import is_function_name

T = TypeVar("T")
_MOST_EMPTY_PAUSES = 3


# Installing.


def install(process: Process) -> None:
    """Wrap the functions that the user has named."""
    for name in process.settings.loop:
        wrap(process, name, is_users_choice=True)


def wrap(process: Process, name: str, over: Collection[str] = (), *, is_users_choice: bool = False) -> None:
    """Wrap the loop of `package.module:Class.method` once its module has been imported, which may be now."""
    if not is_function_name(name):
        raise ValueError(f"{name!r} is not of the form package.module:Class.method")
    module_name, _, qualified_name = name.partition(":")
    process.library_loops.packages.add(module_name.partition(".")[0])

    def complain(reason: object) -> None:
        remedy = "check the name that --loop gives" if is_users_choice else REMEDY
        process.warn("not-saved", f"the loop of {name} cannot be saved, so it would start again: {reason}; {remedy}")

    def on_package(_: ModuleType) -> None:
        if not library_code.module_exists(module_name):
            complain("this release has no such module")

    def on_module(module: ModuleType) -> None:
        problems = []
        try:
            functions = library_code.definitions(module, qualified_name)
        except NoLoop as problem:
            return complain(problem)
        for function in functions:
            try:
                return _replace_code(process, function, name, over, is_users_choice)
            except NoLoop as problem:
                debug.log(f"{function.__qualname__} is passed over: {problem}")
                problems.append(problem)
        complain(problems[0])

    process.on_import(module_name.partition(".")[0], on_package)
    process.on_import(module_name, on_module)


def _replace_code(process: Process, function: FunctionType, name: str, over: Collection[str], is_chosen: bool) -> None:
    project, code = process.project, function.__code__
    if known := project.library_functions.get(id(code)):
        known.is_users_choice |= is_chosen
        return
    if project.owns(code.co_filename):
        if is_chosen and ALIAS not in function.__globals__:
            raise NoLoop("it is the project's own code, and its file is not instrumented")
        debug.log(f"{name} lies in the project, so `instrument` wraps its loop")
        return
    try:
        source = read_bytes(code.co_filename)
        make = functools.partial(library_code.rewrite, source, code, over)
        key = (code.co_filename, code.co_name, code.co_firstlineno, sorted(over), source)
        folder = checkpoint_folder(process.root) / "cache"
        new = Rewritten(*code_cache.cached(folder, key, make, trust=process.settings.trust))
    except (OSError, SyntaxError, ValueError) as error:
        raise NoLoop(f"its source cannot be read ({error})") from None
    if new.original != code:
        raise NoLoop(f"the code that Python has loaded is not that of {code.co_filename}")
    depth = str(function.__globals__.get("__name__")).count(".") + code.co_filename.endswith("__init__.py")
    file = "/".join(code.co_filename.split(os.sep)[-1 - depth :])
    wrapped = LibraryFunction(name, file, source, new.code, new.digest, is_chosen)
    process.patcher.setitem(project.library_functions, id(new.code), wrapped)
    process.patcher.set(function, "__code__", new.code)
    debug.log(f"the loop of {name} is wrapped")


# What the new code calls.


def calls() -> Any:
    """Return what stands for `_detrain` in the calling function: the engine's wrappers, or ones that save nothing."""
    frame, process = stack.above(1), Current.process
    session = process and session_of(process)
    if not (process and session and session.selector.saves):
        return _Unsaved
    if session.active and session.active[-1].frame is frame:
        return wrappers
    function = process.project.library_function(frame)
    if function is None or function.empty_pauses >= _MOST_EMPTY_PAUSES:
        return _Unsaved
    if library_calls.is_training(session, frame):
        return _Unsaved if _was_not_wrapped(session) else wrappers
    return _Unsaved if session.active or session.top.pending else _Timed(process, function)


def _was_not_wrapped(session: Session) -> bool:
    """Tell whether the checkpoint counts its next loop without this one, having been made before we could wrap it."""
    level = session.active[-1] if session.active else session.top
    mark = level.pending[0].mark if level.pending else {}
    return mark.get("ordinal") == level.entered and "code" not in mark


class _Unsaved:
    @staticmethod
    def loop(subject: T) -> T:
        return subject

    loop_while = loop

    @staticmethod
    def loop_exit() -> None:
        pass


class _Timed:
    """For a loop that counts as set-up. If it runs for long, the user should know that a kill would cost all of it."""

    def __init__(self, process: Process, function: LibraryFunction) -> None:
        self._process, self._function = process, function

    def loop(self, subject: Iterable[T]) -> Iterator[T]:
        began = monotonic()
        for item in subject:
            self._look(began)
            yield item

    def loop_while(self, test: object) -> bool:
        holds, starts, line = bool(test), self._function.unsaved_since, stack.above(1).f_lineno
        self._look(starts.setdefault(line, monotonic()))
        if not holds:
            del starts[line]
        return holds

    def loop_exit(self) -> None:
        self._function.unsaved_since.clear()

    def _look(self, began: float) -> None:
        if monotonic() - began > LONG_SECONDS:
            name = self._function.name
            text = f"the loop of {name} runs for long, and counts as set-up, which a resume does again"
            self._process.warn("not-saved", f"{text}; to have it saved, add `--loop {name}`")


def pausing(value: T) -> T:
    """Stand before a generator's `yield`."""
    _pause(stack.above(1))
    return value


def _pause(frame: FrameType) -> None:
    """Close the frame's loops. Its caller is about to go on, and a resume could not put the caller back there."""
    process = Current.process
    session = process and session_of(process)
    if not (process and session and (loops := [loop for loop in session.active if loop.frame is frame])):
        return
    function = process.project.library_functions[id(frame.f_code)]
    debug.log(f"{function.name} yields, which ends {loops[0]}")
    function.empty_pauses += not loops[0].count
    session.loops.leave(loops[0])
    if not session.active and function.empty_pauses >= _MOST_EMPTY_PAUSES:
        text = f"the loop of {function.name} is not being saved, since it yields"
        process.warn("not-saved", f"{text}; name the loop that takes its items with `--loop FILE:LINE`")


class Delegation:
    """Stands around what a generator's `yield from` runs, which may well end without ever yielding."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._inner: Any = iter(iterable)

    def __iter__(self) -> Delegation:
        return self

    def __next__(self) -> Any:
        value = next(self._inner)
        _pause(stack.above(1))
        return value

    def send(self, sent: Any) -> Any:
        value = self._inner.send(sent)
        _pause(stack.above(1))
        return value

    def __getattr__(self, name: str) -> Any:
        """Pass on `throw` and `close`. The generator is paused when they come, so none of its loops is open."""
        if name not in ("throw", "close"):
            raise AttributeError(name)
        return getattr(self._inner, name)

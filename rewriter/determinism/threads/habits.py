"""What can be told of a thread before it has run: whether it uses a queue, and whether it ends by itself."""

from __future__ import annotations

import ast
import functools
import inspect
import queue
import threading
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from rewriter.script.project import Project
from rewriter.state.builtin.code import CELL

_MOST_OBJECTS = 500
_GIVING = frozenset({"put", "put_nowait", "notify", "notify_all", "release", "set"})
_NOTED = (threading.Semaphore, threading.local, queue.SimpleQueue)
_WAITING = {queue.Queue: "", threading.Condition: "", threading.Semaphore: "", threading.Event: "set"}
"""What a thread may wait at, and a name that it must use besides. An event that it never sets only tells it to stop."""


class Habits(NamedTuple):
    takes_turns: bool = False
    """It uses a queue, a condition or the like, so it is expected to come to wait there."""
    gives: bool = False
    """It also hands something over in that way."""
    ends: bool = False
    """Its function has no `while` loop."""
    puts: bool = False
    """It calls some `put`, perhaps that of a queue which was not found."""
    uses: tuple[Any, ...] = ()
    """The semaphores, thread-local objects and simple queues that it can reach."""

    def using(self, cls: type) -> list[Any]:
        return [each for each in self.uses if issubclass(type(each), cls)]


def function_of(thread: Any) -> Any:
    """Return the function that the thread will run, past what is bound to it. None if it is not Python's."""
    found = thread._target if type(thread).run is threading.Thread.run else thread.run
    while isinstance(found, (functools.partial, MethodType)):
        found = found.func if isinstance(found, functools.partial) else found.__func__
    if type(found) is not FunctionType:
        found = inspect.getattr_static(found, "__call__", None)
    return inspect.unwrap(found) if type(found) is FunctionType else None


def habits_of(project: Project, thread: Any) -> Habits:
    function = function_of(thread)
    names, objects = _reach(project, function, [thread, thread._target, *thread._args, *thread._kwargs.values()])
    usable = tuple(cls for cls, name in _WAITING.items() if not name or name in names)
    takes_turns = any(issubclass(type(each), usable) for each in objects)
    lines = {line for _, _, line in function.__code__.co_lines()}
    ends = lines.isdisjoint(_while_lines(project.tree(function.__code__.co_filename)))
    uses = tuple(each for each in objects if issubclass(type(each), _NOTED))
    return Habits(takes_turns, takes_turns and not _GIVING.isdisjoint(names), ends, "put" in names, uses)


@functools.lru_cache(64)
def _while_lines(tree: ast.AST | None) -> set[int]:
    return {node.body[0].lineno for node in ast.walk(tree) if isinstance(node, ast.While)} if tree else set()


def _reach(project: Project, start: Any, given: list[Any]) -> tuple[set[str], list[Any]]:
    """Return the names in a function and in those of the project's that it may call, and the objects so named."""
    names: set[str] = set()
    found = {id(each): each for each in (start, *given)}
    size, homes = (0, 0), ("types", start.__module__)
    while size != (size := (len(names), len(found))) and len(found) < _MOST_OBJECTS:
        for obj in list(found.values()):
            cls, more = type(obj), list[Any]()
            if cls is FunctionType and (obj.__module__ == start.__module__ or project.owns(obj.__code__.co_filename)):
                names |= (own := _names(obj.__code__))
                more = [*map(obj.__globals__.get, sorted(own)), *(obj.__defaults__ or ())]
                more += (content for cell in obj.__closure__ or () for content in CELL.read(cell).values())
            elif cls is MethodType:
                more = [obj.__func__, obj.__self__]
            elif cls is functools.partial:
                more = [obj.func, *obj.args, *obj.keywords.values()]
            elif cls in (list, tuple, dict):
                more = list(obj.values() if cls is dict else obj) if len(obj) < 20 else []
            elif project.owns_class(cls) or issubclass(cls, threading.Thread) or cls.__module__ in homes:
                more = [inspect.getattr_static(obj, name, None) for name in sorted(names)]
            found.update((id(each), each) for each in more)
    return names, list(found.values())


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if type(each) is CodeType))

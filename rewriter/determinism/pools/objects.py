"""Pools, futures and streams of results as state: their type handlers and recipes.

One that is there at a loop's entry needs no saving: a resume hands out the same tasks, which give the same results.
One that was made since is saved by its result.
"""

from __future__ import annotations

import importlib
from collections import deque
from typing import Any

from rewriter import debug
from rewriter.determinism.pools.submitting import INFO, ORDER
from rewriter.determinism.pools.tasks import PoolInfo
from rewriter.determinism.pools.waiting import Results, is_done
from rewriter.state.handler import Disposable, Inexact, Parts, Recipe, TypeHandler, Unsavable

_CONTEXTS = ("context", "mp_context")


class PoolHandler(TypeHandler):
    """A pool is made again from its arguments. Its only state is that of a lone worker process's RNGs."""

    weak = True

    def read(self, obj: Any) -> Parts:
        info: PoolInfo | None = getattr(obj, INFO, None)
        return {"worker": info.worker_state} if info and info.worker_state and not info.closed else {}

    def write(self, obj: Any, parts: Parts) -> None:
        if info := getattr(obj, INFO, None):
            info.worker_state = info.restored_state = parts.get("worker")

    def recipe(self, obj: Any) -> Recipe:
        info: PoolInfo | None = getattr(obj, INFO, None)
        if info is None or info.closed:
            raise Disposable
        arguments = {name: value for name, value in info.arguments.items() if value is not None}
        for name in arguments.keys() & _CONTEXTS:
            arguments[name] = arguments[name].get_start_method()
        return new_pool, (type(obj), tuple(arguments), *arguments.values())


def new_pool(cls: Any, names: tuple[str, ...], *values: Any) -> Any:
    arguments = dict(zip(names, values, strict=True))
    for name in arguments.keys() & _CONTEXTS:
        arguments[name] = importlib.import_module("multiprocessing").get_context(arguments[name])
    return cls(**arguments)


class FutureHandler(TypeHandler):
    """A future, or the result of `apply_async` or `map_async`."""

    weak = True

    def recipe(self, obj: Any) -> Recipe:
        if not hasattr(obj, ORDER):
            raise Disposable
        if not is_done(obj):
            raise Unsavable("its task is still running")
        outcome: tuple[Any, Exception | None]
        try:
            outcome = (obj.get() if hasattr(obj, "ready") else obj.result()), None
        except Exception as error:
            outcome = None, error
        # Below every order that this process will give, and in the same order among themselves.
        order = getattr(obj, ORDER)
        return (Ready if hasattr(obj, "ready") else done_future), (*outcome, order if order < 0 else order - 2**62)


def done_future(result: Any, error: Exception | None, order: int) -> Any:
    future = importlib.import_module("concurrent.futures").Future()
    future.set_result(result) if error is None else future.set_exception(error)
    setattr(future, ORDER, order)
    return future


class Ready:
    """Stands for a `multiprocessing` result, whose own class cannot be made without its pool."""

    def __init__(self, result: Any, error: Exception | None, order: int) -> None:
        self._result, self._error = result, error
        setattr(self, ORDER, order)

    def ready(self) -> bool:
        return True

    def successful(self) -> bool:
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        return None

    def get(self, timeout: float | None = None) -> Any:
        if self._error is not None:
            raise self._error
        return self._result


class ResultsHandler(TypeHandler):
    """What `map` or `imap` returned is restored by taking as many results as the script had."""

    phase = 2

    def read(self, obj: Results) -> Parts:
        return {"taken": obj.taken}

    def write(self, obj: Results, parts: Parts) -> None:
        if obj.taken > parts["taken"]:
            raise Inexact("a pool's results are already past their saved place")
        while obj.taken < parts["taken"]:
            before = obj.taken
            try:
                next(obj)
            except Exception as error:
                if obj.taken == before:
                    raise Inexact("a pool gave fewer results than it first did") from error
                debug.swallowed()  # The task's own error, which the script has had already.

    def recipe(self, obj: Results) -> Recipe:
        if not obj.finite and not obj.is_spent:
            raise Unsavable("a pool is mapping over an iterator that may never end")
        obj.gather()
        return gathered, (obj.taken, *obj.ahead)


def gathered(taken: int, *ahead: tuple[Any, Exception | None]) -> Results:
    results = Results(iter(()), True, taken)
    results.ahead = deque(ahead)
    return results

"""The calls by which a script hands tasks to a pool."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sized
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rewriter.determinism.pools.streams import streams_of
from rewriter.determinism.pools.tasks import LoneTask, PoolInfo, Task
from rewriter.determinism.pools.waiting import Results
from rewriter.patching.patcher import require
from rewriter.script import stack

if TYPE_CHECKING:
    from rewriter.process import Process

Call = Callable[..., Any]
INFO = "_detrain_pool"
ORDER = "_detrain_order"
"""Attributes of a pool, and of the future of one of the script's tasks."""


class Submitting:
    """Wraps the pools' methods, so that each of the script's functions is handed over as a `Task`."""

    def __init__(self, process: Process) -> None:
        self.process, self.streams = process, streams_of(process)
        self._order = itertools.count()

    def follow_executor(self, cls: type, *, threads: bool) -> None:
        self._follow_pool(cls, "_max_workers", lambda _: threads, ("shutdown",))
        self.process.patcher.wrap(cls, "submit", self._submit)
        self.process.patcher.wrap(cls, "map", self._map)
        # It may be inherited. Under its own name a variable that holds `executor.map` is saved like any other method.
        vars(cls)["map"].__module__, vars(cls)["map"].__qualname__ = cls.__module__, f"{cls.__qualname__}.map"

    def follow_multiprocessing(self, module: ModuleType) -> None:
        cls, wrap = module.Pool, self.process.patcher.wrap
        self._follow_pool(cls, "_processes", lambda pool: isinstance(pool, module.ThreadPool), ("close", "terminate"))
        wrap(cls, "apply_async", self._apply_async)
        for name in ("map", "map_async", "starmap", "starmap_async"):
            wrap(cls, name, functools.partial(self._pool_map, cls.map_async if "async" in name else cls.map, name))
        in_order = cls.imap
        wrap(cls, "imap", functools.partial(self._imap, None))
        wrap(cls, "imap_unordered", functools.partial(self._imap, in_order))

    def follow_futures(self, module: ModuleType) -> None:
        def as_completed(original: Call, fs: Iterable[Any], timeout: float | None = None) -> Any:
            futures = list(dict.fromkeys(fs))
            if timeout is None and futures and all(hasattr(future, ORDER) for future in futures):
                return _once_done(sorted(futures, key=lambda future: getattr(future, ORDER)))
            return original(futures, timeout)

        if self.process.settings.deterministic:
            self.process.patcher.wrap(module, "as_completed", as_completed)

    def _follow_pool(self, cls: type, size: str, threads: Callable[[Any], bool], endings: tuple[str, ...]) -> None:
        def begin(original: Call, pool: Any, *args: Any, **kwargs: Any) -> None:
            original(pool, *args, **kwargs)
            require(pool, size)  # No pool tells its number of workers in public.
            arguments = dict(inspect.signature(original).bind(pool, *args, **kwargs).arguments)
            arguments.pop("self", None)
            setattr(pool, INFO, PoolInfo(threads(pool), getattr(pool, size), arguments))

        def end(original: Call, pool: Any, *args: Any, **kwargs: Any) -> Any:
            if hasattr(pool, INFO):
                getattr(pool, INFO).closed = True
            return original(pool, *args, **kwargs)

        self.process.patcher.wrap(cls, "__init__", begin)
        for name in endings:
            self.process.patcher.wrap(cls, name, end)

    def _is_scripts(self, pool: Any, function: Any) -> bool:
        """Tell whether a task is the script's. How many a library has may depend on a cache or on the clock."""
        if not hasattr(pool, INFO):
            return False
        # `Pool.apply` only passes the task on to `apply_async`.
        frame = next(
            (each for each in stack.frames() if not stack.is_ours(each) and each.f_code.co_name != "apply"), None
        )
        if frame is not None and self.process.project.owns_frame(frame):
            return True
        while isinstance(function, functools.partial):
            function = function.func
        code = getattr(function, "__code__", None)
        project = self.process.project
        return project.owns(code.co_filename) if code else project.owns_class(type(function))

    def _task(self, pool: Any, function: Any) -> Task | None:
        """Wrap a function. A lone thread needs no `Task`: it draws from the global RNGs, in the tasks' order."""
        info: PoolInfo = getattr(pool, INFO)
        if info.workers > 1:
            function = self.streams.prepare_threads(function) if info.threads else function
            return Task(function, self.streams.next_seed(), info.threads)
        if info.threads:
            return None
        state, info.restored_state = info.restored_state, None
        return LoneTask(function, 0, False, info.name, state)

    def _promised(self, promise: Any) -> Any:
        setattr(promise, ORDER, next(self._order))
        self.streams.outstanding.add(promise)
        return promise

    def _results(self, pool: Any, source: Any, *, finite: bool) -> Results:
        results = Results(source, finite)
        if getattr(pool, INFO).workers == 1:  # Its place in a shared stream must be the same at every safe point.
            self.streams.outstanding.add(results)
        return results

    def _submit(self, original: Call, pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_scripts(pool, fn):
            return original(pool, fn, *args, **kwargs)
        return self._promised(original(pool, self._task(pool, fn) or fn, *args, **kwargs))

    def _map(self, original: Call, pool: Any, fn: Any, *iterables: Any, **options: Any) -> Any:
        if not self._is_scripts(pool, fn):
            return original(pool, fn, *iterables, **options)
        task = self._task(pool, fn)
        call = task.starred_item if task else functools.partial(_plain_item, fn)
        source = original(pool, call, enumerate(zip(*iterables, strict=False)), **options)
        return self._results(pool, source, finite=options.get("buffersize") is None)

    def _apply_async(self, original: Call, pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_scripts(pool, func):
            return original(pool, func, *args, **kwargs)
        return self._promised(original(pool, self._task(pool, func) or func, *args, **kwargs))

    def _pool_map(
        self, plain_map: Call, name: str, original: Call, pool: Any, func: Any, iterable: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_scripts(pool, func):
            return original(pool, func, iterable, *args, **kwargs)
        if (task := self._task(pool, func)) is None:
            result = original(pool, func, iterable, *args, **kwargs)
        else:
            call = task.starred_item if name.startswith("star") else task.item
            result = plain_map(pool, call, list(enumerate(iterable)), *args, **kwargs)
        return self._promised(result) if name.endswith("async") else result

    def _imap(
        self, in_order: Call | None, original: Call, pool: Any, func: Any, iterable: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_scripts(pool, func):
            return original(pool, func, iterable, *args, **kwargs)
        if in_order and self.process.settings.deterministic:
            original = in_order  # The order of the tasks is one of those that the script has agreed to.
        task = self._task(pool, func)
        source = original(pool, task.item if task else func, enumerate(iterable) if task else iterable, *args, **kwargs)
        return self._results(pool, source, finite=isinstance(iterable, Sized))


def _plain_item(function: Call, numbered: tuple[int, tuple[Any, ...]]) -> Any:
    return function(*numbered[1])


def _wait_for(future: Any) -> Any:
    if not future.cancelled():
        future.exception()
    return future


def _once_done(futures: list[Any]) -> Any:
    return map(_wait_for, futures)

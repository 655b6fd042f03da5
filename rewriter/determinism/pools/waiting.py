"""Wait for the tasks that are still running when a snapshot is taken or restored."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rewriter import debug

if TYPE_CHECKING:
    from rewriter.process import Process

PATIENCE_SECONDS = 20.0


def is_done(promise: Any, seconds: float = 0.0) -> bool:
    """Wait for a future, or for the result of a `multiprocessing` pool."""
    if hasattr(promise, "ready"):
        promise.wait(seconds)
        return bool(promise.ready())
    if seconds and not promise.done():
        with debug.suppress(Exception):
            promise.exception(seconds)
    return bool(promise.done())


class Outstanding:
    """The futures and result streams that the main thread has been given, and that may not be done."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._promises: deque[Any] = deque()
        self._others: deque[weakref.ref[Any]] = deque(maxlen=10_000)
        """The futures of other threads. One that prefetches may put them in its queue."""

    def add(self, promise: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            while self._promises and not isinstance(self._promises[0], Results) and is_done(self._promises[0]):
                self._promises.popleft()
            while self._promises and isinstance(self._promises[0], Results) and self._promises[0].is_spent:
                self._promises.popleft()
            self._promises.append(promise)
        elif not isinstance(promise, Results):
            self._others.append(weakref.ref(promise))

    def _adopt_others(self) -> None:
        while self._others and threading.current_thread() is threading.main_thread():
            if (promise := self._others.popleft()()) is not None:
                self.add(promise)

    def may_be_running(self) -> bool:
        self._adopt_others()
        return any(not (each.is_spent if isinstance(each, Results) else is_done(each)) for each in self._promises)

    def wait(self) -> None:
        self._adopt_others()
        while self._promises and threading.current_thread() is threading.main_thread():
            promise = self._promises.popleft()
            if isinstance(promise, Results):
                promise.gather()
            elif not is_done(promise, PATIENCE_SECONDS):
                self._promises.clear()
                self._process.warn(
                    "pool",
                    f"a pool's task still ran after {PATIENCE_SECONDS:.0f} s, so a checkpoint may lack its work",
                )


class Results:
    """What `map` or `imap` returns, with a count of the results taken, so that a resume can skip as many."""

    def __init__(self, source: Iterator[Any], finite: bool, taken: int = 0) -> None:
        self._source, self.finite, self.taken = source, finite, taken
        self.ahead: deque[tuple[Any, Exception | None]] = deque()
        self.is_spent = False

    def __iter__(self) -> Results:
        return self

    def __next__(self, timeout: float | None = None) -> Any:
        if self.ahead:
            result, error = self.ahead.popleft()
        else:
            result, error = self._fetch(timeout)
        self.taken += 1
        if error is not None:
            raise error
        return result

    next = __next__

    def close(self) -> None:
        self.ahead.clear()
        if hasattr(self._source, "close"):
            self._source.close()

    def gather(self) -> None:
        """Wait for all the rest."""
        with debug.suppress(StopIteration):
            while self.finite:
                self.ahead.append(self._fetch(None))

    def _fetch(self, timeout: float | None) -> tuple[Any, Exception | None]:
        try:
            return (next(self._source) if timeout is None else self._source.next(timeout)), None  # type: ignore[attr-defined]
        except StopIteration:
            self.is_spent = True
            raise
        except Exception as error:
            if timeout is not None and type(error).__name__ == "TimeoutError":
                raise
            return None, error

"""Recording calls and operations, each under the call that made it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter_ns
from types import FrameType
from typing import Any

from rewriter import debug
from rewriter.adapters._probing import Operation
from rewriter.diagnose.tracing.results import Call, Invocation, Results
from rewriter.diagnose.values import describe, digest
from rewriter.script import stack
from rewriter.script.project import Project

Callback = Callable[[Invocation], object]
MOST_CALLS = 200_000


@dataclass(frozen=True)
class Watch:
    """One function whose calls are recorded."""

    name: str
    """For a library's method this is the method's own name, and each call is named after its receiver's class."""
    kind: str = "call"
    before: Callback | None = None
    after: Callback | None = None
    like: str = ""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Call] = []
        self.is_busy = False
        """We are looking at a value, and what that takes is not the script's doing."""
        self.hidden = 0
        """How many calls of opaque classes are open."""


class Recording:
    """Makes the wrappers, and adds what passes through them to the results."""

    def __init__(self, trace: Results, project: Project, nests_models: bool) -> None:
        self.is_on = True
        self.opaque: tuple[type, ...] = ()
        self._trace, self._project, self._nests_models = trace, project, nests_models
        self._thread = _Thread()
        self._origin = perf_counter_ns()

    def now(self) -> float:
        return (perf_counter_ns() - self._origin) / 1e9

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        thread = self._thread
        before, thread.is_busy = thread.is_busy, True
        try:
            yield
        finally:
            thread.is_busy = before

    def wrapper(self, watch: Watch, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            # The script may keep a wrapper beyond the trace, where no undoing can reach it.
            if not self.is_on or self._thread.is_busy:
                return function(*args, **kwargs)
            invocation = Invocation(watch.name, list(args), kwargs)
            self._notify(watch.before, invocation)
            self._run(watch, function, invocation)
            self._notify(watch.after, invocation)
            return invocation.result

        return watched

    def _notify(self, callback: Callback | None, invocation: Invocation) -> None:
        if callback:
            with self.unseen():
                callback(invocation)

    def _run(self, watch: Watch, function: Callable[..., Any], invocation: Invocation) -> None:
        thread, args = self._thread, invocation.args
        with self.unseen():
            call = self._begin(watch, function, invocation)
        hides = bool(args) and watch.kind in ("model", "call") and issubclass(type(args[0]), self.opaque)
        thread.hidden += hides
        thread.open += [call] if call else []
        try:
            invocation.result = function(*args, **invocation.kwargs)
        except BaseException as error:
            if call:
                call.error = type(error).__name__
            raise
        finally:
            thread.hidden -= hides
            if call:
                thread.open.pop()
                with self.unseen():
                    call.seconds = self.now() - call.start
                    if not call.error:
                        call.result, call.digest = describe(invocation.result), digest(invocation.result)

    def _begin(self, watch: Watch, function: Callable[..., Any], invocation: Invocation) -> Call | None:
        thread, name = self._thread, watch.name
        if watch.kind != "call":
            is_inner = any(call.kind == watch.kind for call in thread.open)
            if thread.hidden or (is_inner and not (watch.kind == "model" and self._nests_models)):
                return None
            receiver = type(invocation.args[0])
            function = getattr(receiver, watch.like, function)
            name = {"__call__": receiver.__name__, "__init__": f"{receiver.__name__}()"}.get(name)  # type: ignore[assignment]
            name = name or f"{receiver.__name__}.{watch.name}"
        call = self._add(name, watch.kind, self.now())
        if call:
            call.arguments, call.defaults = _arguments(function, invocation)
            call.start = self.now()
        return call

    def operation(self, operation: Operation) -> None:
        thread = self._thread
        if not self.is_on or thread.is_busy or thread.hidden:
            return
        with self.unseen():
            end = self.now()
            start = end if operation.began is None else (operation.began - self._origin) / 1e9
            if call := self._add(operation.name, "op", start):
                call.seconds = end - start
                call.arguments = {str(index): describe(value) for index, value in enumerate(operation.inputs)}
                call.result = describe(operation.outputs)
                call.digest = digest(operation.outputs) if operation.computes else None

    def _add(self, name: str, kind: str, start: float) -> Call | None:
        if len(self._trace.calls) >= MOST_CALLS:
            self._trace.dropped += 1
            return None
        frame = users_frame(self._project)
        parent = self._thread.open[-1] if self._thread.open else None
        call = Call(name, kind, frame.f_code.co_filename, frame.f_lineno, start, threading.get_ident(), parent)
        self._trace.calls.append(call)
        return call


def users_frame(project: Project) -> FrameType:
    """Return the innermost frame of the project's, or failing that the innermost that is not ours."""
    own = next((frame for frame in stack.frames() if project.owns(frame.f_code.co_filename)), None)
    return own or stack.caller() or stack.above()


def _arguments(function: Callable[..., Any], invocation: Invocation) -> tuple[dict[str, str], dict[str, str]]:
    try:
        signature = inspect.signature(function)
        given = signature.bind(*invocation.args, **invocation.kwargs).arguments
    except (TypeError, ValueError):  # A builtin has no signature, and a wrong call is for the function to refuse.
        debug.swallowed()
        given = {str(index): value for index, value in enumerate(invocation.args)} | invocation.kwargs
        return {name: describe(value) for name, value in given.items()}, {}
    left = [one for one in signature.parameters.values() if one.name not in given and one.default is not one.empty]
    return {name: describe(value) for name, value in given.items()}, {one.name: describe(one.default) for one in left}

"""Inside the script's process: a digest of what each tensor operation gives, and of what each line assigns."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from rewriter.adapters._probing import WITH_OPERATIONS, Operation
from rewriter.diagnose import values
from rewriter.diagnose.arrays import as_array
from rewriter.process import Process
from rewriter.process.adapters import probes
from rewriter.script import stack

OpRecord = tuple[str, str, int, str, str, bool]
"""`op`, `random op` or `line`; file; line; the operation or variable; a digest; whether it is of tensors."""

_MOST_FOR_A_LINE = 100
_CHECKPOINTING = tuple(
    os.path.join(stack.OURS, name)
    for name in ("state", "cpython", *(f"engine/{one}.py" for one in ("driver", "loops", "resume", "save", "session")))
)


class OpLog:
    """Slow, so it is kept only in the runs that look for the first operation at which two runs differ."""

    def __init__(self, process: Process) -> None:
        self._process, self._project = process, process.project
        self._records: list[OpRecord] = []
        self._counts: Counter[tuple[str, int]] = Counter()
        self._lines: set[tuple[str, int, bool]] = set()
        self._is_paused = False
        self._pid = os.getpid()
        self._watches = contextlib.ExitStack()
        for library in WITH_OPERATIONS:
            process.on_import(library, functools.partial(self._watch, library))
        process.patcher.on_undo(self._watches.close)
        process.patcher.on_undo(functools.partial(_set_trace, sys.gettrace()))
        _set_trace(self._on_call)
        for frame in stack.frames():
            frame.f_trace = self._on_call(frame, "call", None)

    def take(self) -> list[OpRecord]:
        """Return the records since the last call."""
        records, self._records = self._records, []
        self._counts.clear()
        return records

    def lines(self) -> list[tuple[str, int, bool]]:
        """Return the lines that have run so far, each with whether it ran in another thread."""
        return list(self._lines)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _watch(self, library: str, _: object) -> None:
        self._watches.enter_context(probes(library).watch_operations(self._on_operation))

    def _is_off(self) -> bool:
        session = self._process.session
        if session and session.restoring:
            self.take()  # What the resumed script did on its way here has no match in the other run.
            return True
        return self._is_paused or os.getpid() != self._pid or threading.current_thread() is not threading.main_thread()

    def _on_operation(self, operation: Operation) -> None:
        if self._is_off() or not operation.computes:
            return
        for frame in stack.frames():
            file = frame.f_code.co_filename
            if self._project.owns(file):
                kind = "random op" if operation.is_random else "op"
                self._add(kind, file, frame.f_lineno, operation.name, operation.outputs)
                return
            if file.startswith(_CHECKPOINTING):
                return

    def _add(self, kind: str, file: str, line: int, name: str, value: Any) -> None:
        with self.paused():
            if digest := values.digest(value):
                self._records.append((kind, file, line, name, digest, kind != "line" or values.has_tensor(value)))

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Callable[..., Any] | None:
        file = frame.f_code.co_filename
        if not self._project.owns(file) or (frame.f_code.co_name != "<module>" and frame.f_code.co_name[0] == "<"):
            return None
        statements, last = _statements(self._project.tree(file)), None
        is_threaded = threading.current_thread() is not threading.main_thread()

        def on_line(frame: FrameType, event: str, arg: Any) -> Callable[..., Any]:
            nonlocal last
            now = statements.get(frame.f_lineno) if event == "line" else None
            self._lines.add((file, frame.f_lineno, is_threaded))
            if last is not None and now is not last and event != "exception" and not is_threaded:
                self._after(frame, *last)
            last = now
            return on_line

        return on_line

    def _after(self, frame: FrameType, line: int, targets: list[list[str]]) -> None:
        place = (frame.f_code.co_filename, line)
        self._counts[place] += 1
        if self._counts[place] <= _MOST_FOR_A_LINE and not self._is_off():
            for names in targets:
                self._add("line", *place, ".".join(names), _look_up(frame, names))


def _set_trace(function: Callable[..., Any] | None) -> None:
    threading.settrace(function)
    sys.settrace(function)


def _look_up(frame: FrameType, names: list[str]) -> Any:
    value = frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    for name in names[1:]:
        if as_array(value) is None:  # `p.data` is `p`.
            value = inspect.getattr_static(value, name, None)
    return value


@functools.cache
def _statements(tree: ast.Module | None) -> dict[int, tuple[int, list[list[str]]]]:
    """Return for each line the first line of its statement, and the dotted names that the statement changes."""
    found = {}
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Assign(targets):
                last = node.end_lineno
            case ast.AugAssign(target) | ast.AnnAssign(target) | ast.Expr(ast.Call(ast.Attribute(target))):
                targets, last = [target], node.end_lineno
            case ast.For(target, iterable):
                targets, last = [target], iterable.end_lineno
            case _:
                continue
        entry = (node.lineno, [names for target in targets for names in _dotted(target)])
        found.update(dict.fromkeys(range(node.lineno, (last or node.lineno) + 1), entry))
    return found


def _dotted(node: ast.expr) -> list[list[str]]:
    match node:
        case ast.Name(name):
            return [[name]]
        case ast.Tuple(items) | ast.List(items):
            return [names for item in items for names in _dotted(item)]
        case ast.Attribute(ast.Name() | ast.Attribute() as holder, name):
            return [[*names, name] for names in _dotted(holder)]
        case ast.Attribute(holder) | ast.Subscript(holder) | ast.Starred(holder):
            return _dotted(holder)
    return []

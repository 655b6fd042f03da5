"""DETRAIN_TENSORBOARD: the loops' numeric variables, the time of a step, and the cost of checkpoints."""

from __future__ import annotations

import ast
from time import perf_counter
from typing import Any

from rewriter import debug
from rewriter.process.observer import LoopView, Observer
from rewriter.record import eventfile
from rewriter.record.board import EventLog, number_in
from rewriter.record.recorder import Recorder
from rewriter.state.builtin.code import Frame, LiveFrame

_TENSOR_LIBRARIES = ("numpy", "torch", "tensorflow", "keras", "jax", "jaxlib")
_FRAME = Frame()


class Scalars(Observer):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._log = recorder, EventLog.of(recorder)
        self._names: dict[tuple[str, int], list[str]] = {}
        self._outer: dict[str, float] = {}
        self._steps: dict[int, int] = {}
        self._commits: list[tuple[int, float]] = []
        self._began = perf_counter()

    def entered(self, loop: LoopView) -> None:
        self._began = perf_counter()

    def restored(self, loop: LoopView) -> None:
        with self._recorder.guarded("the TensorBoard log"):
            self._variables(loop)  # So that those of the outer loops, which are logged already, do not seem new.
        self._began = perf_counter()

    def stepped(self, loop: LoopView) -> None:
        values = {"detrain/step_seconds": perf_counter() - self._began}
        with self._recorder.guarded("the TensorBoard log"):
            values |= self._variables(loop)
            self._log.write(b"".join(eventfile.scalar(*pair) for pair in values.items()), loop.session.step)
            self._write_commits()
        self._began = perf_counter()

    def saved(self, number: int, step: int, pause_seconds: float) -> None:
        self._steps[number] = step
        # It is stamped as older than the checkpoint, since a resume from there will not make it again.
        self._log.write(eventfile.scalar("detrain/checkpoint_pause_seconds", pause_seconds), step, stamp=number - 1)
        self._began = perf_counter()

    def committed(self, number: int, seconds: float) -> None:
        self._commits.append((number, seconds))

    def closed(self, finished: bool) -> None:
        self._write_commits()

    def _write_commits(self) -> None:
        while self._commits and self._commits[0][0] in self._steps:
            number, seconds = self._commits.pop(0)
            self._log.write(eventfile.scalar("detrain/checkpoint_write_seconds", seconds), self._steps.pop(number))

    def _variables(self, innermost: LoopView) -> dict[str, float]:
        """Return what the innermost loop assigns, and what has changed of what those around it assign."""
        found: dict[str, float] = {}
        for loop in reversed(innermost.session.active):
            names = self._assigned_in(loop)
            scope = _FRAME.read(LiveFrame(loop.frame)) if names else {}
            for name in names:
                tag = f"loop/{name}"
                if tag not in found and (number := _as_number(scope.get(name))) is not None:
                    if loop is innermost or self._outer.get(tag) != number:
                        found[tag] = number
                    self._outer[tag] = number
        return found

    def _assigned_in(self, loop: LoopView) -> list[str]:
        place = filename, line = loop.frame.f_code.co_filename, loop.line
        if place not in self._names:
            tree = self._recorder.process.project.tree(filename)
            statements = [node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.For | ast.While)]
            heads = [node for node in statements if node.lineno <= line < max(node.body[0].lineno, node.lineno + 1)]
            names = (node for head in heads[-1:] for node in ast.walk(head) if isinstance(node, ast.Name))
            self._names[place] = sorted({node.id for node in names if isinstance(node.ctx, ast.Store)} - {"_"})
        return self._names[place]


def _as_number(value: Any) -> float | None:
    is_tensor = type(value).__module__.partition(".")[0] in _TENSOR_LIBRARIES
    with debug.suppress(Exception):  # A string in a tensor, a complex number, an integer beyond a float.
        if type(value) in (int, float) or (is_tensor and tuple(value.shape) == ()):
            return number_in(value)
    return None

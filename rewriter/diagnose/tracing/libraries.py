"""Finding the function of an installed library that holds the training loop, so that `--loop` can name it.

It is one that stays on the stack, inside a loop, from one update of the weights to the next. Where no update can be
seen, as in a library that computes with NumPy, it is the one in whose loop the script spends most of its time.
"""

from __future__ import annotations

import ast
import functools
import sys
import threading
from collections import Counter
from types import FrameType

from rewriter import debug
from rewriter.diagnose.tracing.results import Place
from rewriter.process.adapters import built_in, plugins
from rewriter.script import stack
from rewriter.script.library_code import training_loops
from rewriter.script.project import Project, read_bytes

_SAMPLE_SECONDS = 0.01

Function = tuple[str, int, str]
"""The file and the line of a loop, and the name of its function."""


class LibraryLoops:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._stacks: dict[object, list[FrameType]] = {}
        self._turns: Counter[Function] = Counter()
        self._samples: Counter[Function | None] = Counter()
        self._known = {adapter.library for adapter in (*built_in(), *plugins())} | sys.stdlib_module_names
        self._closed = threading.Event()

    def updated(self, weights: object) -> int:
        """Return how often a library's loop has gone round between two updates of the first weights that we saw."""
        now = list(stack.frames())
        before = self._stacks.setdefault(weights, []) if weights in self._stacks or not self._stacks else []
        self._turns.update(filter(None, (self._function(frame) for frame in reversed(now) if frame in before)))
        before[:] = now
        return max(self._turns.values(), default=0)

    def watch_time(self) -> None:
        """Look at this thread's stack now and then, until `found` is called."""
        thread = threading.get_ident()

        def sample() -> None:
            while not self._closed.wait(_SAMPLE_SECONDS) and (frame := sys._current_frames().get(thread)):
                frames = list(stack.frames(frame))
                if not any(stack.module_of(each).startswith("importlib") for each in frames):
                    self._samples[next(filter(None, map(self._function, reversed(frames))), None)] += 1

        threading.Thread(target=sample, name="detrain-trace", daemon=True).start()

    def found(self, has_updates: bool) -> list[Place]:
        """Return the loops, outermost first."""
        self._closed.set()
        self._stacks.clear()
        if has_updates:
            return [Place(*function, turns + 1) for function, turns in self._turns.items()]
        samples = self._samples.copy()
        return [Place(*each) for each, count in samples.items() if each and count > samples.total() / 2]

    def _function(self, frame: FrameType) -> Function | None:
        file, module = frame.f_code.co_filename, stack.module_of(frame)
        if self._project.owns(file) or file.startswith(stack.OURS) or module.partition(".")[0] in self._known:
            return None
        for name, loop in _loops_in(file):
            if name.rpartition(".")[2] == frame.f_code.co_name and (frame.f_lineno or 0) in loop:
                return file, loop.start, f"{module}:{name}"
        return None


@functools.cache
def _loops_in(file: str) -> list[tuple[str, range]]:
    """Return each function's name with the lines of each loop that naming it would wrap."""
    found: list[tuple[str, range]] = []
    with debug.suppress(OSError, SyntaxError, ValueError):
        waiting = [("", node) for node in ast.parse(read_bytes(file)).body]
        for prefix, node in waiting:
            if isinstance(node, ast.ClassDef):
                waiting += ((f"{prefix}{node.name}.", each) for each in node.body)
            elif isinstance(node, ast.FunctionDef):
                loops = training_loops(node)
                found += ((prefix + node.name, range(each.lineno, (each.end_lineno or 0) + 1)) for each in loops)
    return found

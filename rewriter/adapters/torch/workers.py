"""Inside a loader's worker: save and restore its copy of the dataset and its generators, when the main process asks."""

from __future__ import annotations

import contextlib
import inspect
import multiprocessing
import os
import pickle
import signal
import sys
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data._utils import worker as stock

from rewriter import debug
from rewriter.determinism import seeding
from rewriter.engine import unsavable
from rewriter.patching.features import REMEDY
from rewriter.patching.patcher import Moved, require
from rewriter.process import Current, Process
from rewriter.state import code
from rewriter.state.baseline import Baseline
from rewriter.state.handler import Inexact, Leftover, Parts, Recipe
from rewriter.state.restore import Restoration
from rewriter.state.snapshot import capture
from rewriter.store import Tensor
from rewriter.workspace.project import find_root
from rewriter.workspace.settings import Settings

ENDED = b""
_SPELLED_OUT = 2000
"""A worker keeps the dataset as it was when the worker started, which the main process may have changed since."""

require(stock, "_worker_loop", "_ResumeIteration")
_stock_loop = stock._worker_loop
_QUIT = getattr(signal, "SIGVTALRM", None)
_PARAMETERS = {"index_queue", "data_queue", "base_seed", "worker_id", "collate_fn", "persistent_workers"}
_LOCALS = {"dataset", "fetcher", "iteration_end"}


def install(process: Process) -> None:
    """The worker's loop has no hooks, so it is given a queue that answers our requests, and its locals are read."""
    parameters, variables = inspect.signature(_stock_loop).parameters, _stock_loop.__code__.co_varnames
    if missing := _PARAMETERS.difference(parameters) | _LOCALS.difference(variables):
        raise Moved(f"the DataLoader worker of this release has no `{min(missing)}`; {REMEDY}")
    require(multiprocessing.current_process(), "_popen")
    process.patcher.set(stock, "_worker_loop", work)


@dataclass
class Request:
    state: bytes | None = None
    """The state to take on, or None to be asked for it."""


@dataclass
class Answer:
    worker: int
    state: bytes = b""
    problem: str | None = None


def work(*args: Any, **kwargs: Any) -> None:
    call = inspect.signature(_stock_loop).bind(*args, **kwargs)
    call.apply_defaults()
    arguments = {name: call.arguments[name] for name in _PARAMETERS}
    process = Current.process or _bare_process()
    process.entropy.write((("worker", arguments["base_seed"] + arguments["worker_id"]), {}))
    call.arguments["index_queue"] = _Tasks(process, arguments)
    _stock_loop(*call.args, **call.kwargs)


def _bare_process() -> Process:
    """A spawned worker does not run the script's header if a launcher imported the script."""
    script = os.path.abspath(sys.argv[0])
    process = Current.process = Process(Settings(), find_root(Path(script)), script)
    process.child = True
    seeding.install(process, 0)  # The worker's loop seeds the global generators itself.
    return process


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Workers ignore SIGTERM, which schedulers send to all processes, so the parent stops them by another signal."""
    before = set(multiprocessing.active_children())
    try:
        yield
    finally:
        for worker in set(multiprocessing.active_children()) - before if _QUIT else ():
            _stop_by_other_signal(worker)


def _stop_by_other_signal(worker: Any) -> None:
    assert _QUIT
    # At exit multiprocessing goes past the process object to this private one.
    handle = weakref.ref(worker._popen)

    def terminate() -> None:
        if (process := handle()) is not None and process.poll() is None:
            os.kill(process.pid, _QUIT)
            if process.wait(1) is None:
                process.kill()

    worker._popen.terminate = terminate


class _Tasks:
    def __init__(self, process: Process, arguments: dict[str, Any]) -> None:
        self._process, self._arguments = process, arguments
        self._queue = arguments["index_queue"]
        self._baseline: Baseline | None = None
        self._epoch = 0
        self._done: list[Any] = []
        """This epoch's tasks, to replay where the state cannot be saved."""
        self._started = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_code is not _stock_loop.__code__ and frame.f_back:
            frame = frame.f_back
        if not self._started:
            self._start(frame)
        while isinstance(task := self._queue.get(*args, **kwargs), Request):
            answer = Answer(self._arguments["worker_id"])
            try:
                if task.state is None:
                    answer.state, answer.problem = self._save(frame)
                else:
                    self._restore(frame, task.state)
            except Exception as error:
                answer.problem = f"in a loader's worker, {error if isinstance(error, Inexact) else repr(error)}"
            self._arguments["data_queue"].put((answer, None))
        if isinstance(task, stock._ResumeIteration):
            self._epoch, self._done = self._epoch + 1, []
        elif isinstance(task, tuple):
            self._done.append(task[-1])
        return task

    def _start(self, frame: types.FrameType) -> None:
        self._started = True
        if _QUIT is not None:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            signal.signal(_QUIT, lambda *_: os._exit(0))
        process = self._process
        process.global_state = {
            name: state for name, state in process.global_state.items() if state.reseed or name == "entropy"
        }
        function = _UsingGlobals()
        process.handlers.register(
            types.FunctionType,
            lambda each: (
                function if process.project.owns(each.__code__.co_filename) else process.handlers.of_function(each)
            ),
        )
        process.handlers.register(_Globals, _NamedGlobals())
        loops = process.forked_from.active if process.forked_from else []
        with debug.suppress(Exception):  # Without a baseline, `_save` falls back on replay.
            roots = {name: frame.f_locals[name] for name in ("dataset", "collate_fn")}
            baseline = Baseline(process, roots, loops[-1].baseline if loops else None)
            baseline.fingerprint()
            self._baseline = baseline

    def _save(self, frame: types.FrameType) -> tuple[bytes, str | None]:
        fetcher, ended = frame.f_locals.get("fetcher"), frame.f_locals["iteration_end"]
        persistent = self._arguments["persistent_workers"]
        state: dict[str, Any] = {"epoch": self._epoch, "ended": ended}
        problem = None
        if self._baseline is not None:
            self._baseline.roots["fetcher"] = fetcher
            taken = capture(self._baseline, spell_out=_SPELLED_OUT)
            moving = unsavable.sources(self._process.handlers, getattr(fetcher, "dataset_iter", None))
            lost = [
                f"in a loader's worker, `{node.path()}`: {why}"
                for node, obj, why in taken.problems
                if id(obj) not in moving
            ]
            problem = lost[0] if lost and persistent else None
            if not taken.problems or (persistent and len(lost) == len(taken.problems)):
                tensors = [(each.name, bytes(each.data)) for each in taken.tensors]
                return pickle.dumps({**state, "objects": taken.objects, "tensors": tensors}), problem
        return pickle.dumps({**state, "tasks": self._done}), problem

    def _restore(self, frame: types.FrameType, saved: bytes) -> None:
        state: dict[str, Any] = pickle.loads(saved) if saved != ENDED else {"ended": True, "epoch": self._epoch}
        fetcher = frame.f_locals.get("fetcher")
        if "tasks" in state:
            tasks = state["tasks"]
            if state["epoch"] != self._epoch or repr(tasks[: len(self._done)]) != repr(self._done[: len(tasks)]):
                raise Inexact("the dataset's state could not be saved, and cannot be replayed from here")
            for task in tasks[len(self._done) :]:
                with debug.suppress(StopIteration):
                    fetcher.fetch(task)  # type: ignore[union-attr]
            self._done = tasks
        elif "objects" in state:
            if self._baseline is None:
                raise Inexact("the dataset cannot be read")
            tensors = [Tensor(name, "U8", (len(data),), memoryview(data)) for name, data in state["tensors"]]
            restoration = Restoration(self._baseline, state["objects"], tensors)
            if differing := restoration.differing():
                raise Inexact(f"`{differing[0].path()}` is not what it was")
            restoration.reset()
            restoration.apply()
            fetcher = self._baseline.roots["fetcher"]
        self._epoch = state["epoch"]
        code.write_locals(frame, {"fetcher": fetcher, "iteration_end": state["ended"]})


class _Globals:
    """The globals that one function names. The others, the model among them, are no business of a worker's."""

    def __init__(self, function: types.FunctionType) -> None:
        self.namespace, self.names = function.__globals__, set[str]()
        waiting = [function.__code__]
        for each in waiting:
            self.names.update(each.co_names)
            waiting += (constant for constant in each.co_consts if isinstance(constant, types.CodeType))


class _NamedGlobals(code.Scope):
    def read(self, obj: _Globals) -> Parts:
        return self.variables({name: obj.namespace[name] for name in sorted(obj.names) if name in obj.namespace})

    def write(self, obj: _Globals, parts: Parts) -> None:
        obj.namespace.update(parts)

    def recipe(self, obj: _Globals) -> Recipe:
        raise Leftover


class _UsingGlobals(code.Function):
    def __init__(self) -> None:
        self._globals: dict[types.CodeType, _Globals] = {}

    def read(self, obj: Any) -> Parts:
        if obj.__code__ not in self._globals:
            self._globals[obj.__code__] = _Globals(obj)
        return {**super().read(obj), b"globals": self._globals[obj.__code__]}

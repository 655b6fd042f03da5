"""Inside a loader's worker: save and restore its copy of the dataset and its RNGs, when the main process asks."""

from __future__ import annotations

import contextlib
import inspect
import multiprocessing
import pickle
import signal
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data._utils import worker as stock

from rewriter.adapters import _stopping
from rewriter.plugin import REMEDY, Host, Inexact, Moved, WorkerState, debug, frames, require, write_locals

ENDED = b""

require(stock, "_worker_loop", "_ResumeIteration")
_stock_loop = stock._worker_loop
_PARAMETERS = {"index_queue", "data_queue", "base_seed", "worker_id", "collate_fn", "persistent_workers"}
_LOCALS = {"dataset", "fetcher", "iteration_end"}


def install(host: Host) -> None:
    """The worker's loop has no hooks, so it is given a queue that answers our requests, and its locals are read."""
    parameters, variables = inspect.signature(_stock_loop).parameters, _stock_loop.__code__.co_varnames
    if missing := _PARAMETERS.difference(parameters) | _LOCALS.difference(variables):
        raise Moved(f"the DataLoader worker of this release has no `{min(missing)}`", REMEDY)
    require(multiprocessing.current_process(), "_popen")
    host.patch(stock, "_worker_loop", work)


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
    call.arguments["index_queue"] = _Tasks(arguments)
    _stock_loop(*call.args, **call.kwargs)


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Workers ignore SIGTERM, which schedulers send to all processes, so the parent stops them by another signal."""
    before = set(multiprocessing.active_children())
    try:
        yield
    finally:
        for worker in set(multiprocessing.active_children()) - before:
            _stopping.stop_by_other_signal(worker)


class _Tasks:
    """Stands for a worker's queue of tasks. It answers our requests itself, and passes on the rest."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self._queue = arguments["index_queue"]
        self._state = WorkerState(arguments["base_seed"] + arguments["worker_id"])
        self._epoch = 0
        self._done: list[Any] = []
        """This epoch's tasks, to replay where the state cannot be saved."""
        self._started = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        frame = next(each for each in frames() if each.f_code is _stock_loop.__code__)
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
        _stopping.outlast(signal.SIGTERM)
        self._state.begin({name: frame.f_locals.get(name) for name in ("dataset", "collate_fn")})

    def _save(self, frame: types.FrameType) -> tuple[bytes, str | None]:
        fetcher, ended = frame.f_locals.get("fetcher"), frame.f_locals["iteration_end"]
        persistent = self._arguments["persistent_workers"]
        state: dict[str, Any] = {"epoch": self._epoch, "ended": ended}
        problem = None
        if saved := self._state.save({"fetcher": fetcher}, getattr(fetcher, "dataset_iter", None)):
            if saved.unsaved and persistent:
                problem = f"in a loader's worker, {saved.unsaved[0]}"
            if not saved.needs_replay and (persistent or not saved.unsaved):
                return pickle.dumps(state | saved.state), problem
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
            fetcher = self._state.restore(state)["fetcher"]
        self._epoch = state["epoch"]
        write_locals(frame, {"fetcher": fetcher, "iteration_end": state["ended"]})

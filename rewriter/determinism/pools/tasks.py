"""What is handed to a pool in place of the script's function."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from rewriter.determinism import seeding
from rewriter.determinism.pools.streams import streams_of
from rewriter.process import Current, Process, current
from rewriter.process.entropy import derive
from rewriter.process.spawning import CallWhenUnpickled
from rewriter.workspace.settings import Settings

WorkerState = dict[str, Any]


@dataclass(eq=False)
class PoolInfo:
    """What we know of one pool."""

    threads: bool
    workers: int
    arguments: dict[str, Any]
    closed: bool = False
    worker_state: WorkerState | None = None
    """The RNGs of a lone worker process after its latest task."""
    restored_state: WorkerState | None = None
    """The same from a checkpoint, until the next task takes it to the worker."""
    name: str = field(default_factory=lambda: os.urandom(8).hex())
    by_name: ClassVar[weakref.WeakValueDictionary[str, PoolInfo]] = weakref.WeakValueDictionary()

    def __post_init__(self) -> None:
        self.by_name[self.name] = self


@dataclass
class Task:
    """Runs the function on a stream of its own. `item` is the same for one of many, however they are chunked."""

    function: Callable[..., Any]
    seed: int
    in_thread: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(None, functools.partial(self.function, *args, **kwargs))

    def item(self, numbered: tuple[int, Any]) -> Any:
        return self.run(numbered[0], functools.partial(self.function, numbered[1]))

    def starred_item(self, numbered: tuple[int, Any]) -> Any:
        return self.run(numbered[0], functools.partial(self.function, *numbered[1]))

    def run(self, index: int | None, call: Callable[[], Any]) -> Any:
        streams = streams_of(_process())
        return (streams.run_in_thread if self.in_thread else streams.run_in_process)(derive(self.seed, index), call)


@dataclass
class LoneTask(Task):
    """A lone worker process keeps its numbers, so its RNGs are state: they travel back with every result."""

    pool: str = ""
    state: WorkerState | None = None

    def run(self, index: int | None, call: Callable[[], Any]) -> Any:
        process = _process()
        if self.state is not None and not index:
            process.write_global_state(self.state)
        result = call()
        process.state.wait_for_tasks()
        kept = (
            name
            for name, global_state in process.global_state.items()
            if global_state.reseed or name in ("entropy", "pools")
        )
        state = {name: process.global_state[name].read() for name in list(kept)}
        return CallWhenUnpickled(_deliver, self.pool, state, result)


def _deliver(pool: str, state: WorkerState, result: Any) -> Any:
    """Runs as the result is unpickled, so the script gets the bare result."""
    if info := PoolInfo.by_name.get(pool):
        info.worker_state = state
    return result


def _process() -> Process:
    process = current()
    if process is None:  # A spawned worker whose main module does not call `start`.
        script = getattr(sys.modules["__main__"], "__file__", "")
        process = Current.process = Process(Settings(), Path.cwd(), script)
        process.child = True
        seeding.install(process, 0)
    return process

"""A stream of random numbers for each task, named by the order in which the script handed the tasks out."""

from __future__ import annotations

import contextlib
import functools
import importlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rewriter import debug
from rewriter.determinism.pools import routing
from rewriter.determinism.pools.waiting import Outstanding
from rewriter.process.entropy import derive
from rewriter.process.observer import Observer

if TYPE_CHECKING:
    from rewriter.process import Process


@dataclass
class Stream:
    """The RNGs of one task that runs in a thread."""

    seed: int
    rngs: dict[object, Any] = field(default_factory=dict)
    """Each is made when the task first draws from it."""
    handed_out: int = 0


class TaskRng:
    """How tasks get RNGs of their own in place of a library's global one."""

    name = ""
    """That of its global state."""

    def fingerprint(self) -> object:
        """Return something quick that tells one seeding of the global RNG from another; None for our own."""
        raise NotImplementedError

    def reseed(self, seed: int) -> None:
        """Seed the global RNG, as the library's adapter does when it is installed."""
        raise NotImplementedError

    def make(self, seed: int) -> Any:
        """Return a new RNG for one task that runs in a thread."""
        raise NotImplementedError

    def routes(self) -> Iterator[tuple[ModuleType, str, str | None]]:
        """List each module attribute that uses the global RNG, and the method for it; None is the RNG."""
        return iter(())

    def surround(self, rng: Callable[[], Any]) -> contextlib.AbstractContextManager[object]:
        """Return what else a task in a thread must run inside. `rng()` gives the task's own RNG, from `make`."""
        return contextlib.nullcontext()


class Python(TaskRng):
    name = "random"

    def __init__(self) -> None:
        self._shared = random.getstate.__self__  # type: ignore[attr-defined]

    def fingerprint(self) -> object:
        return self._shared.getstate()[1][1:3]

    def reseed(self, seed: int) -> None:
        self._shared.seed(derive(seed))  # NumPy's RNG is the same algorithm, and gets the plain seed.

    def make(self, seed: int) -> Any:
        return random.Random(seed)

    def routes(self) -> Iterator[tuple[ModuleType, str, str | None]]:
        return ((random, name, name) for name in random.__all__ if hasattr(random.Random, name))


class PerThreadRng(TaskRng):
    """A library that keeps an RNG for each thread, so a task need only seed that of the thread that runs it."""

    def __init__(self, name: str, seed: Callable[[int], None]) -> None:
        self.name, self._seed = name, seed

    def fingerprint(self) -> object:
        return None

    def reseed(self, seed: int) -> None:
        self._seed(seed)


class _Thread(threading.local):
    stream: Stream | None = None
    handed_out = 0


class Streams(Observer):
    """Gives out the tasks' seeds, and runs each task on its stream. `streams_of` finds it among the observers."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.libraries: list[TaskRng] = [Python()]
        self.lazy_modules: list[str] = []
        """Modules with a global RNG that their library loads on first use."""
        self.outstanding = Outstanding(process)
        self.thread = _Thread()
        self.runs_tasks = False
        """This process is a pool's worker, and `process.seed` is that of its present task."""
        self.next_task_of_thread: Callable[[], object] = lambda: None
        """Names the calling thread's next task, if that thread is saved. Its name and its locals would not be."""
        self._handed_out = 0
        self._fingerprints: dict[str, object] = {}
        self._routed: dict[int, routing.Routed] | None = None
        self._modules_seen = 0

    def add(self, library: TaskRng) -> None:
        self.libraries.append(library)
        if self._routed is not None:
            self._route(library)
        if isinstance(library, PerThreadRng) and self.thread.stream:
            library.reseed(self.thread.stream.seed)  # A task may be the first to import it.

    def wait(self) -> None:
        self.outstanding.wait()

    def read(self) -> tuple[int, list[tuple[str, object]]]:
        return self._handed_out, self._seeding() if self._handed_out else []

    def write(self, state: tuple[int, list[tuple[str, object]]]) -> None:
        self._handed_out, self._fingerprints = state[0], dict(state[1])

    def _seeding(self) -> list[tuple[str, object]]:
        """Return the libraries' fingerprints. Old ones stay, since a resume may import a library later."""
        self._fingerprints.update((library.name, library.fingerprint()) for library in self.libraries)
        return sorted(item for item in self._fingerprints.items() if item[1] is not None)

    def next_seed(self) -> int:
        """Name the next task. The script's own seeding counts, and no RNG of the script's is drawn from."""
        thread = self.thread
        if thread.stream is not None:
            thread.stream.handed_out += 1
            return derive(thread.stream.seed, "nested", thread.stream.handed_out)
        if label := self.next_task_of_thread():
            return derive(self.process.seed, "thread", label)
        if threading.current_thread() is not threading.main_thread():
            thread.handed_out += 1
            return derive(self.process.seed, threading.current_thread().name, thread.handed_out)
        self._handed_out += 1
        return derive(self.process.seed, self._seeding(), self._handed_out)

    def rng(self, library: TaskRng) -> Any:
        """Return the running task's RNG, or None outside a task."""
        stream = self.thread.stream
        if stream is None:
            return None
        if library not in stream.rngs:
            stream.rngs[library] = library.make(derive(stream.seed, library.name))
        return stream.rngs[library]

    def prepare_threads(self, function: Any) -> Any:
        """Route the global RNGs by thread from now on. Return what to call for a task's function."""
        while self.lazy_modules:  # One thread could otherwise draw from it while another is still setting it up.
            importlib.import_module(self.lazy_modules.pop())
        if self._routed is None:
            self._routed = {}
            self.process.handlers.register_plain(routing.Routed)
            for library in self.libraries:
                self._route(library)
        if self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            routing.rebind(self.process.patcher, self.process.project.modules().values(), self._routed)
        return self._routed.get(id(function), function)

    def _route(self, library: TaskRng) -> None:
        assert self._routed is not None
        debug.log(f"a pool has several threads, so each task gets its own RNG for {library.name}")
        self._routed.update(routing.route(self.process.patcher, library.routes(), functools.partial(self.rng, library)))
        self._modules_seen = 0

    def run_in_thread(self, seed: int, call: Callable[[], Any]) -> Any:
        before, self.thread.stream = self.thread.stream, Stream(seed)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self.process.entropy.stream("task", seed))
                for library in self.libraries:
                    if isinstance(library, PerThreadRng):
                        library.reseed(seed)
                    stack.enter_context(library.surround(functools.partial(self.rng, library)))
                return call()
        finally:
            self.thread.stream = before

    def run_in_process(self, seed: int, call: Callable[[], Any]) -> Any:
        process = self.process
        self.runs_tasks = True
        process.seed = seed % 2**32  # For a library that the task itself imports.
        process.write_global_state({"entropy": (("task", seed), {}), "pools": (0, [])})
        reseeds = {name: global_state.reseed for name, global_state in process.global_state.items()}
        for reseed in (reseeds | {library.name: library.reseed for library in self.libraries}).values():
            if reseed:
                reseed(process.seed)
        return call()

    def forked(self) -> None:
        self.thread.stream = None
        self.outstanding = Outstanding(self.process)


def streams_of(process: Process) -> Streams:
    found = next((observer for observer in process.observers if isinstance(observer, Streams)), None)
    if found is None:
        process.observers.append(found := Streams(process))
    return found

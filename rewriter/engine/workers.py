"""Save and restore state inside a worker process, such as a data loader's, which has no loop or run of its own.

The library's adapter carries the bytes between the worker and the main process, where they become part of a snapshot.
"""

from __future__ import annotations

import os
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

from rewriter import debug
from rewriter.determinism import seeding
from rewriter.engine import unsavable
from rewriter.engine.worker_files import MOST_BYTES, WorkerFiles
from rewriter.process import Current, Process
from rewriter.state.baseline import Baseline
from rewriter.state.builtin import code
from rewriter.state.handler import Disposable, Inexact, Parts, Recipe
from rewriter.state.restore import Restoration
from rewriter.state.snapshot import capture
from rewriter.store import Tensor
from rewriter.workspace.project import find_root
from rewriter.workspace.settings import Settings, load_settings

_SPELLED_OUT = 2000
"""A worker keeps the dataset as it was when the worker started, which the main process may have changed since."""


class SavedWorker(NamedTuple):
    state: dict[str, Any]
    """For `restore`. It can be pickled."""
    unsaved: list[str]
    """Each variable that it lacks, and why."""
    needs_replay: bool
    """The iterator's place could not be read, so only drawing its items again can bring it back."""


class WorkerState:
    """The objects and the global RNGs of one worker. Make it first thing in the worker, with the worker's own seed."""

    def __init__(self, seed: int, *, with_files: bool = False) -> None:
        """`with_files` also saves the files that it writes. Then call `flush` too, and pass on what that returns."""
        self._process = Current.process or _bare_process()
        self._process.entropy.write((("worker", seed), {}))
        self._baseline: Baseline | None = None
        self._files = WorkerFiles(self._process) if with_files else None

    def begin(self, roots: dict[str, Any]) -> None:
        """Take the baseline, before the first task. What `roots` reach, and the globals that they use, is the state."""
        process = self._process
        for name in [name for name, state in process.global_state.items() if not state.reseed and name != "entropy"]:
            del process.global_state[name]
        function = _UsingGlobals()
        process.handlers.register(
            types.FunctionType,
            lambda each: (
                function if process.project.owns(each.__code__.co_filename) else process.handlers.of_function(each)
            ),
        )
        process.handlers.register(_Globals, _NamedGlobals())
        loops: Any = process.forked_from.active if process.forked_from else []
        for loop in loops:
            if loop.baseline:  # Their shapes depend on the script's variables, and on when this worker was started.
                loop.baseline.graphs.release()
        with debug.suppress(Exception):  # `save` then gives None.
            baseline = Baseline(process.state, roots, loops[-1].baseline if loops else None)
            baseline.fingerprint()
            self._baseline = baseline
            if self._files:
                self._files.find(node.get() for node in baseline.nodes.values())

    def flush(self) -> list[str]:
        """Write out its files. Return the paths of those that it saves itself, for `Host.leave_alone`."""
        if self._files is None:
            return []
        self._files.flush()
        return list(self._files.own)

    def save(self, roots: dict[str, Any], iterator: object = None) -> SavedWorker | None:
        """Return what has changed since `begin`, with these further roots. None if the objects could not be read."""
        if self._baseline is None:
            return None
        self._baseline.roots.update(roots)
        taken = capture(self._baseline, spell_out=_SPELLED_OUT)
        moving = unsavable.sources(self._process.handlers, iterator)
        unsaved = [f"`{node.path()}`: {why}" for node, obj, why in taken.problems if id(obj) not in moving]
        tensors = [(each.name, bytes(each.data)) for each in taken.tensors]
        state: dict[str, Any] = {"objects": taken.objects, "tensors": tensors}
        needs_replay = len(unsaved) < len(taken.problems)
        if self._files:
            state["files"] = contents = self._files.read()
            lacking = (path for path, data in zip(self._files.own, contents, strict=True) if data is None)
            unsaved += (f"{path} is gone, or has over {MOST_BYTES >> 20} MB" for path in lacking)
        return SavedWorker(state, unsaved, needs_replay)

    def restore(self, state: dict[str, Any]) -> dict[str, Any]:
        """Write a saved state back, and return the roots. Raise `Inexact` if the worker began in another state."""
        if self._baseline is None:
            raise Inexact("the dataset cannot be read")
        tensors = [Tensor(name, "U8", (len(data),), memoryview(data)) for name, data in state["tensors"]]
        restoration = Restoration(self._baseline, state["objects"], tensors)
        for node in restoration.differing():
            if node.holds_instances() and self._process.state.instances_vary:
                continue
            if not (node.holds_instances() and restoration.has_saved_shape(node)):
                raise Inexact(f"`{node.path()}` is not what it was")
            # The script may note losses in them while its workers live on. No earlier state would then fit either.
            self._process.warn(
                "set-up",
                f"a loader's worker has `{node.path()}` with other values than it began with; "
                "this resume is exact only if the worker does not use them",
            )
        restoration.reset()
        if self._files:
            self._files.write(state["files"])
        restoration.apply()
        if self._files:
            self._files.settle()
        return self._baseline.roots


def _bare_process() -> Process:
    """A spawned worker does not run the script's header if a launcher imported the script."""
    script = os.path.abspath(sys.argv[0])
    root = find_root(Path(script))
    process = Current.process = Process(Settings(cpython=load_settings(root).cpython), root, script)
    process.child = True
    seeding.install(process, 0)  # The library seeds the global RNGs of its workers itself.
    return process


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
        raise Disposable


class _UsingGlobals(code.Function):
    def __init__(self) -> None:
        self._globals: dict[types.CodeType, _Globals] = {}

    def read(self, obj: Any) -> Parts:
        if obj.__code__ not in self._globals:
            self._globals[obj.__code__] = _Globals(obj)
        return {**super().read(obj), b"globals": self._globals[obj.__code__]}

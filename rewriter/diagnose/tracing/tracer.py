"""The public `Tracer`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from rewriter import debug
from rewriter.adapters._probing import WITH_CALLS, WITH_OPERATIONS
from rewriter.diagnose.tracing import marks, perfetto, targets
from rewriter.diagnose.tracing.detector import LoopDetector, StepLimitReached
from rewriter.diagnose.tracing.marking import ALIAS, mark
from rewriter.diagnose.tracing.recording import Callback, Recording, Watch
from rewriter.diagnose.tracing.results import Invocation, Results
from rewriter.diagnose.tracing.script import as_main
from rewriter.diagnose.tracing.summary import summarize
from rewriter.errors import DetrainError
from rewriter.launch.target import Target
from rewriter.patching.patcher import Patcher
from rewriter.process.adapters import probes
from rewriter.script import stack
from rewriter.script.project import Project
from rewriter.workspace.project import find_root


class Trace(Results):
    """The results of a `Tracer`, which can be printed and saved."""

    def summary(self) -> str:
        return summarize(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that Perfetto opens."""
        perfetto.write(self, path)


class Traced(NamedTuple):
    """What `Tracer.run` returns: the script's variables, and the trace."""

    globals: dict[str, Any]
    trace: Trace


class Tracer:
    """Records what a script does, with `run`, or what the code in a `with` block does. One may be open at a time.

    `steps` ends the script after that many training steps. `ops` records every tensor operation. With `defaults` off,
    loaders, models and optimizers are left alone, and only what `watch` names is recorded.
    """

    def __init__(
        self,
        calls: Iterable[Any] = (),
        *,
        steps: int | None = None,
        ops: bool = False,
        opaque: Iterable[type | str] = (),
        defaults: bool = True,
    ) -> None:
        self.trace = Trace()
        self._steps, self._ops, self._defaults = steps, ops, defaults
        self._requests: list[tuple[Any, Callable[[Any, str], None]]] = []
        self._is_open = False
        for target in [calls] if isinstance(calls, str) else calls:
            self.watch(target)
        for cls in [opaque] if isinstance(opaque, str) else opaque:
            self.opaque(cls)

    def watch(self, target: Any, *, before: Callback | None = None, after: Callback | None = None) -> Tracer:
        """Record the calls of a function, method or class, given as itself or as `module.Class.method`.

        A name need not exist yet. The callbacks get an `Invocation`, which they may change.
        """
        name = target if isinstance(target, str) else getattr(target, "__qualname__", repr(target))
        wrapper = Watch(name, before=before, after=after)
        return self._request(target, lambda owner, attribute: self._wrap(owner, attribute, wrapper))

    def opaque(self, cls: type | str) -> Tracer:
        """Record a call of this class's instances as one event, without the modules and operations inside it."""

        def register(owner: Any, attribute: str) -> None:
            found = cls if isinstance(cls, type) else getattr(owner, attribute)
            if not isinstance(found, type):
                raise DetrainError(f"{cls} is not a class; only a class can be opaque")
            self._recording.opaque += (found,)
            if any("__call__" in vars(base) for base in found.__mro__[:-1]):
                self.watch_method(found, "__call__", "model")

        return self._request(cls, register)

    def run(
        self, script: str | os.PathLike[str], args: Sequence[str] = (), initial_globals: Mapping[str, Any] | None = None
    ) -> Traced:
        """Run a script as `__main__`. If it raises, so does this, and what was seen until then is in `self.trace`."""
        if not os.path.exists(script):
            raise DetrainError(f"there is no script {os.fspath(script)}; check the path")
        return self.run_target(Target.of_script(os.fspath(script), args), initial_globals)

    def run_module(
        self, name: str, args: Sequence[str] = (), initial_globals: Mapping[str, Any] | None = None
    ) -> Traced:
        """Run a module as `python -m` does."""
        return self.run_target(Target.of_module(name, args), initial_globals)

    def run_target(self, target: Target, initial_globals: Mapping[str, Any] | None = None) -> Traced:
        assert target.entry
        project = Project(find_root(target.entry), str(target.entry))
        with as_main(project, [*map(str, target.args)], target.module) as main, contextlib.ExitStack() as cleanup:
            namespace = vars(main)
            namespace.update({**(initial_globals or {}), **namespace})
            cleanup.callback(self._close, namespace)
            self._open(project, {target.entry.stem: main, target.module or "__main__": main}, marks_sources=True)
            self.detector.libraries.watch_time()
            if target.module:
                name = f"{target.module}.__main__" if target.entry.stem == "__main__" else target.module
                main.__spec__ = importlib.util.find_spec(name)  # This imports the packages above it.
                main.__package__ = name.rpartition(".")[0]
            try:
                exec(self._marked(project.script), namespace)
            except StepLimitReached:
                debug.swallowed()
            except SystemExit as error:
                if error.code not in (None, 0):
                    raise
                debug.swallowed()
        return Traced({name: value for name, value in namespace.items() if name != ALIAS}, self.trace)

    def __enter__(self) -> Tracer:
        caller = os.path.abspath(stack.above().f_code.co_filename)
        try:
            self._open(Project(find_root(Path(caller)), caller), {}, marks_sources=False)
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._close(stack.above().f_globals)

    def _request(self, target: Any, apply: Callable[[Any, str], None]) -> Tracer:
        if isinstance(target, str) and not ("." in target and all(map(str.isidentifier, target.split(".")))):
            raise DetrainError(
                f"{target!r} is not a dotted name; give one such as module.function or module.Class.method"
            )
        self._requests.append((target, apply))
        if self._is_open:
            self._waiting.append((target, apply))
            self.look_for_names()
        return self

    def _open(self, project: Project, mains: dict[str, ModuleType], *, marks_sources: bool) -> None:
        if marks.Open.tracer:
            raise DetrainError("a Tracer is open already; let it finish before you start another")
        self.trace, self._project, self._mains = Trace(), project, mains
        self._recording = Recording(self.trace, project, nests_models=self._ops)
        self.detector = LoopDetector(project, self._recording.now, self._steps)
        self._patcher, self._namespaces = Patcher(), list[dict[str, Any]]()
        self.undo = contextlib.ExitStack()
        self._patcher.on_undo(self.undo.close)
        self._waiting, self._importing = list(self._requests), list[str]()
        self._watched: set[tuple[type, str]] = set()
        self._loaders: dict[int, str] = {}
        self._is_open, self._is_looking, marks.Open.tracer = True, False, self
        self._patcher.wrap(SourceFileLoader, "exec_module", self._exec_module)
        if marks_sources:
            self._patcher.wrap(SourceFileLoader, "get_code", self._get_code)
        for library in WITH_CALLS:
            if library in sys.modules:
                self._probe(library)
        self.look_for_names()

    def _close(self, *namespaces: dict[str, Any]) -> None:
        if not self._is_open:
            return
        self._is_open = self._recording.is_on = False
        marks.Open.tracer = None
        self._namespaces += namespaces
        try:
            self._patcher.undo()
        finally:
            self.conclude()

    def conclude(self) -> Trace:
        """Work out the loops from what has been seen so far."""
        self.detector.report(self.trace)
        self.trace.never_found = [target for target, _ in self._waiting]
        return self.trace

    def _marked(self, file: str) -> Any:
        with self._recording.unseen():
            marked = mark(file)
        self.detector.add_sites(file, marked.sites)
        return marked.code

    def _get_code(self, original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        if self._project.owns(loader.path):
            with debug.suppress(DetrainError):  # Python has its own words for a file that does not parse.
                return self._marked(loader.path)
        return original(loader, name)

    def _exec_module(self, original: Callable[..., Any], loader: SourceFileLoader, module: ModuleType) -> None:
        name, is_library = module.__name__, not self._project.owns(loader.path)
        self._importing += [name] * is_library
        try:
            original(loader, module)
        finally:
            if is_library:
                self._importing.remove(name)
        if self._is_open:
            if name in WITH_CALLS:
                self._probe(name)
            self.look_for_names()

    def _probe(self, library: str) -> None:
        with self._recording.unseen():
            if self._defaults:
                probes(library).watch_calls(self)
            if self._ops and library in WITH_OPERATIONS:
                self.undo.enter_context(probes(library).watch_operations(self._recording.operation))

    def look_for_names(self) -> None:
        """Patch what has come to exist. A library that is still being imported is left in peace until it is whole."""
        if not self._waiting or self._is_looking:
            return
        self._is_looking = True
        try:
            unfinished = {name.partition(".")[0] for name in self._importing}
            for request in list(self._waiting):
                target, apply = request
                if not isinstance(target, str):
                    found: tuple[Any, str] | None = targets.holder_of(target)
                else:
                    found = None if target.partition(".")[0] in unfinished else targets.resolve(target, self._mains)
                if found:
                    self._waiting.remove(request)
                    apply(*found)
        finally:
            self._is_looking = False

    def _wrap(self, owner: Any, name: str, watch: Watch) -> None:
        targets.wrap(self._patcher, owner, name, functools.partial(self._recording.wrapper, watch), self._namespaces)

    # What the probes of the libraries call.

    def watch_method(
        self, owner: type, name: str, kind: str, *, like: str = "", then: Callable[[Any, Any], None] | None = None
    ) -> None:
        if (owner, name) not in self._watched and (kind != "model" or not self._is_model(owner)):
            self._watched.add((owner, name))
            after = (lambda call: then(call.args[0], call.result)) if then else None
            self._wrap(owner, name, Watch(name, kind, after=after, like=like))

    def _is_model(self, cls: type) -> bool:
        return any((base, "__call__") in self._watched for base in cls.__mro__)

    def updated(self, optimizer: object, what: str) -> None:
        self.detector.updated(optimizer, what)

    def began_drawing(self, iterator: object, loader: str) -> None:
        def drew(call: Invocation) -> None:
            if description := self._loaders.get(id(call.args[0])):
                self.detector.drew(description)

        cls, key = type(iterator), id(iterator)
        with debug.suppress(TypeError, DetrainError):  # A subclass may return a generator, which takes no patch.
            weakref.finalize(iterator, self._loaders.pop, key, None)
            self._loaders[key] = loader
            for name in ("__next__", "get_next_as_optional"):
                if hasattr(cls, name) and (cls, name) not in self._watched:
                    self._watched.add((cls, name))
                    self._wrap(cls, name, Watch(name, "loader", after=drew))

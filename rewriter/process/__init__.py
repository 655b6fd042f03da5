"""All that is process-wide, in one object."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from rewriter import messages
from rewriter.errors import DetrainError
from rewriter.patching.features import Feature, Table, installing
from rewriter.patching.imports import Callback
from rewriter.patching.patcher import Patcher, StandIn
from rewriter.process.entropy import Entropy
from rewriter.process.observer import Observer, RunView
from rewriter.script.project import Project
from rewriter.state.baseline import Digests
from rewriter.state.handler import Parts, TypeHandler
from rewriter.state.registry import HANDLE, HandlerRegistry
from rewriter.workspace.settings import Settings

Driver = Callable[[Any], "Callable[..., Any] | None"]


@dataclass(frozen=True)
class GlobalState:
    """State that no variable holds, such as a library's global generator."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    reseed: Callable[[int], None] | None = None
    feature: Feature | None = None


class Refused(TypeHandler):
    """For an object that only a feature which is off could restore. Reading one fails, so its loop is not saved."""

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose

    def read(self, obj: Any) -> Parts:
        raise DetrainError(f"{self._purpose} is off")


class Process:
    def __init__(self, settings: Settings, root: Path, script: str) -> None:
        self.settings, self.root = settings, root
        self.project = Project(root, script)
        self.rank, self.ranks = 0, 1
        self.coordinator: Any = None
        """Going away: use `session.has_peers` and `session.exchange`."""
        self.seed = 0
        self.entropy = Entropy(0)
        self.patcher = Patcher()
        self.handlers = HandlerRegistry(self.project)
        self.handlers.register(Feature, HANDLE)  # The closure of each patched function leads to one.
        self.handlers.register_plain(StandIn)
        self.digests = Digests()
        self.global_state: dict[str, GlobalState] = {}
        self.library_objects: dict[str, Any] = {}
        """Objects that a library keeps globally, by name. They are saved like the script's variables."""
        self.trainers: list[Driver] = []
        self.tracing: list[Callable[[], bool]] = []
        """Each tells whether a library is tracing the script's code into a graph, where our calls must do nothing."""
        self.observers: list[Observer] = []
        self.remembered: dict[str, Any] = {}
        self.session: RunView | None = None
        self.forked_from: RunView | None = None
        self.child = False
        """This process was started by the script's, through fork or multiprocessing."""
        self._early: dict[str, Any] = {}
        self._warned: set[str] = set()
        self._on_close: list[Callable[[], object]] = []

    def on_close(self, callback: Callable[[], object]) -> None:
        """Have `close` call back, to undo what the patcher does not know of: a thread, a lock, a module's state."""
        self._on_close.append(callback)

    def close(self) -> None:
        """Undo all that was installed, the latest first, so that another run can be opened in this interpreter."""
        try:
            with ExitStack() as undo:  # It runs every callback, even if one raises.
                undo.callback(self.patcher.undo)
                for callback in self._on_close:
                    undo.callback(callback)
        finally:
            self._on_close.clear()
            self.session = None
            if Current.process is self:
                Current.process = None

    def on_import(self, name: str, callback: Callback) -> None:
        """Call back once the script has imported a module. The callback is a feature of its own."""
        asker = installing.get()
        plugin = asker.plugin if asker else ""

        def guarded(module: Any) -> None:
            if asker is None or asker.on:
                with self._feature(asker.library if asker else name, asker.purpose if asker else "", plugin=plugin):
                    callback(module)

        self.patcher.on_import(name, guarded)

    def feature(
        self, purpose: str, sole_saver_of: tuple[type, ...] = (), plugin: str = ""
    ) -> AbstractContextManager[Feature]:
        """Install one part of an adapter in a `with` block, imports of the library's private modules included.

        `purpose` fits the sentence "... is off", which the user reads if this release of the library does not fit it.
        `sole_saver_of` names public classes that a general restore would damage: with the feature off, a loop that can
        reach one is not saved. `plugin` names the other package whose code it is; inner features inherit that.
        """
        outer = installing.get()
        plugin = plugin or (outer.plugin if outer else "")
        return self._feature(outer.library if outer else "a library", purpose, sole_saver_of, plugin)

    def install_features(self, package: str, **purposes: str) -> None:
        """Import each named module of an adapter's package, and call its `install`, as a feature of its own."""
        for module, purpose in purposes.items():
            with self.feature(purpose):
                importlib.import_module(f"{package}.{module}").install(self)

    def _feature(
        self, library: str, purpose: str, refused: tuple[type, ...] = (), plugin: str = ""
    ) -> AbstractContextManager[Feature]:
        tables: list[Table] = [self.handlers._registered, self.global_state, self.library_objects]
        tables += (self.trainers, self.tracing, self.observers)
        feature = Feature(library, purpose, self.warn, tables, plugin)
        feature.undo.append(self.handlers._by_class.clear)
        feature.undo += (functools.partial(self.handlers.register, cls, Refused(purpose)) for cls in refused)
        return feature.installed()

    def add_global_state(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], None],
        reseed: Callable[[int], None] | None = None,
    ) -> None:
        self.global_state[name] = GlobalState(read, write, reseed, installing.get())
        if name in self._early:
            write(self._early.pop(name))

    def read_global_state(self) -> dict[str, Any]:
        """Reading draws no random number, changes nothing that the script computes, and starts no device."""
        states = dict(self._early)
        for name, global_state in list(self.global_state.items()):
            try:
                states[name] = global_state.read()
            except Exception as error:
                if global_state.feature is None or not global_state.feature.is_misfit(error):
                    raise
                global_state.feature.turn_off(error)
        return states

    def write_global_state(self, states: dict[str, Any]) -> None:
        """A library that the first run imported inside the loop gets its state when this run imports it."""
        self._early = {name: state for name, state in states.items() if name not in self.global_state}
        for name, global_state in list(self.global_state.items()):
            if name in states:
                global_state.write(states[name])

    def remember(self, name: str, value: Any) -> Any:
        """Return what the run first had for a setting that changes the bits, such as a number of threads."""
        return self.remembered.setdefault(name, value)

    def say(self, text: str) -> None:
        messages.say(text if self.ranks == 1 else f"rank {self.rank}: {text}")

    def warn(self, name: str, text: str) -> None:
        if text in self._warned or name in self.settings.silence:
            return
        self._warned.add(text)
        if self.settings.strict and threading.current_thread() is threading.main_thread():
            raise messages.stop(f"{text} [{name}; an error under DETRAIN_STRICT]")
        messages.say(f"warning: {text} [{name}]" if self.ranks == 1 else f"warning: rank {self.rank}: {text} [{name}]")


class Current:
    """Where `start` leaves its outcome."""

    process: Process | None = None
    disabled = False
    told: ClassVar[set[object]] = set()


def current() -> Process | None:
    """Return the process, or None where `start` has not run."""
    return Current.process

"""`Process`: what we keep for one run, from its opening to its closing. It knows nothing of loops or checkpoints."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from rewriter import messages
from rewriter.cpython import switch
from rewriter.errors import DetrainError
from rewriter.patching.features import Feature, Table, installing
from rewriter.patching.imports import Callback
from rewriter.patching.patcher import Patcher, StandIn
from rewriter.process.entropy import Entropy
from rewriter.process.observer import Observer, RunView
from rewriter.process.source_cache import SourceCache
from rewriter.script.project import Project
from rewriter.state.context import GlobalState, StateContext
from rewriter.state.handler import IGNORED, Parts, TypeHandler
from rewriter.store.location import REPLAYED_HOME
from rewriter.workspace.settings import Settings

TrainerFinder = Callable[[Any], "Callable[..., Any] | None"]
"""Given a method such as `model.fit`, it returns what to call instead, or None if the method is another library's."""


class Refused(TypeHandler):
    """For an object that only a feature which is off could restore. Reading one fails, so its loop is not saved."""

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose

    def read(self, obj: Any) -> Parts:
        raise DetrainError(f"{self._purpose} is off")


@dataclass
class LibraryLoops:
    """What adapters have said of their libraries' own loops. `engine/library_calls.py` works with it."""

    packages: set[str] = field(default_factory=set)
    """Those that have a loop which can be saved."""
    trainer_methods: list[tuple[type, str]] = field(default_factory=list)
    """The methods that adapters can drive, until they are patched."""
    is_routing: bool = False
    """The script has made a wrapped call inside which a library may call one of those."""
    driven: list[int] = field(default_factory=list)
    """The ids of the trainers that are being driven."""


class Process:
    """The settings, the patches, the type handlers and the observers. Each part adds its own in its `install`."""

    def __init__(self, settings: Settings, root: Path, script: str | Project) -> None:
        self.settings, self.root = settings, root
        self.project = Project(root, script) if isinstance(script, str) else script
        self.source_cache = SourceCache(self.project, trust=settings.trust)
        self.rank, self.ranks = 0, 1
        self.seed = 0
        self.entropy = Entropy(0)
        self.patcher = Patcher()
        switch.turn(settings.cpython)
        self.patcher.on_undo(functools.partial(switch.turn, True))
        self.state = StateContext(self.project)
        self.handlers = self.state.handlers
        self.add_global_state = self.state.add_global_state
        self.read_global_state, self.write_global_state = self.state.read_global_state, self.state.write_global_state
        self.handlers.register(Feature, IGNORED)  # The closure of each patched function leads to one.
        self.handlers.register_plain(StandIn)
        self.library_objects: dict[str, Any] = {}
        """Objects that a library keeps globally, by name. They are saved like the script's variables."""
        self.left_alone: list[str] = []
        """The real paths of files and folders that are a library's own: neither inputs nor outputs."""
        self.trainers: list[TrainerFinder] = []
        self.library_loops = LibraryLoops()
        self.tracing: list[Callable[[], bool]] = []
        """Each tells whether a library is tracing the script's code into a graph, where our calls must do nothing."""
        self.observers: list[Observer] = []
        self.flushers: list[Callable[[], None]] = []
        """Each has a library write out what it has queued for the script's files."""
        self.scanners: list[Callable[[bytes], None]] = []
        self.cells: list[bytes] = []
        """A notebook's source, which no file holds. See `scanning`."""
        self.remembered: dict[str, Any] = {}
        self.session: RunView | None = None
        self.forked_from: RunView | None = None
        """In a forked child, its copy of the parent's session."""
        self.child = False
        """This process was started by the script's, through fork or multiprocessing."""
        self.is_replay = REPLAYED_HOME in os.environ
        """`detrain-rewrite replay` is running past steps again, so nothing may be saved or reported anywhere."""
        self._warned: set[str] = set()
        self._on_close: list[Callable[[], object]] = []

    @property
    def global_state(self) -> dict[str, GlobalState]:
        return self.state.global_state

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

    def _feature(
        self, library: str, purpose: str, refused: tuple[type, ...] = (), plugin: str = ""
    ) -> AbstractContextManager[Feature]:
        tables: list[Table] = [self.handlers._registered, self.global_state, self.library_objects]
        tables += (self.trainers, self.tracing, self.observers)
        feature = Feature(library, purpose, self.warn, tables, plugin)
        feature.undo.append(self.handlers._by_class.clear)
        feature.undo += (functools.partial(self.handlers.register, cls, Refused(purpose)) for cls in refused)
        return feature.installed()

    def remember(self, name: str, value: Any) -> Any:
        """Return what the run first had for a setting that changes the bits, such as a number of threads."""
        return self.remembered.setdefault(name, value)

    def say(self, text: str) -> None:
        messages.say(text if self.ranks == 1 else f"rank {self.rank}: {text}")

    def warn(self, name: str, text: str) -> None:
        """Warn once for each text. `name` is the word by which a user silences it; under DETRAIN_STRICT it stops."""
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
    """The code of the loops that have said that no run is open."""


def current() -> Process | None:
    """Return the process, or None where `start` has not run."""
    return Current.process

"""All that is process-wide, in one object."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rewriter.runtime import messages
from rewriter.runtime.entropy import Entropy
from rewriter.runtime.imports import Callback, ImportWatcher
from rewriter.runtime.observer import Observer
from rewriter.runtime.patcher import Moved, Patcher
from rewriter.runtime.project import Project
from rewriter.runtime.state.baseline import Digests
from rewriter.runtime.state.registry import Kinds
from rewriter.workspace.settings import Settings

if TYPE_CHECKING:
    from rewriter.runtime.ranks.team import Team
    from rewriter.runtime.session import Session

Driver = Callable[[Any], "Callable[..., Any] | None"]


@dataclass(frozen=True)
class Ambient:
    """State that no variable holds, such as a library's global generator."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    reseed: Callable[[int], None] | None = None


class Process:
    def __init__(self, settings: Settings, root: Path, script: str) -> None:
        self.settings, self.root = settings, root
        self.project = Project(root, script)
        self.rank, self.ranks = 0, 1
        self.team: Team | None = None
        """The link to the other ranks, if there are any."""
        self.seed = 0
        self.entropy = Entropy(0)
        self.patcher = Patcher()
        self.kinds = Kinds(self.project)
        self.digests = Digests()
        self.ambient: dict[str, Ambient] = {}
        self.trainers: list[Driver] = []
        self.tracing: list[Callable[[], bool]] = []
        """Each tells whether a library is tracing the script's code into a graph, where our calls must do nothing."""
        self.observers: list[Observer] = []
        self.remembered: dict[str, Any] = {}
        self.session: Session | None = None
        self.forked_from: Session | None = None
        self.child = False
        """This process was started by the script's, through fork or multiprocessing."""
        self._imports = ImportWatcher()
        self._early: dict[str, Any] = {}
        self._warned: set[str] = set()

    def on_import(self, name: str, callback: Callback) -> None:
        def guarded(module: Any) -> None:
            try:
                callback(module)
            except (Moved, ImportError, AttributeError) as error:
                self.warn("adapter", f"our support for {name} does not fit, so a resume may not be exact: {error}")

        self._imports.watch(name, guarded)

    def add_ambient(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], None],
        reseed: Callable[[int], None] | None = None,
    ) -> None:
        self.ambient[name] = Ambient(read, write, reseed)
        if name in self._early:
            write(self._early.pop(name))

    def read_ambient(self) -> dict[str, Any]:
        return {**self._early, **{name: state.read() for name, state in list(self.ambient.items())}}

    def write_ambient(self, states: dict[str, Any]) -> None:
        """A library that the first run imported inside the loop gets its state when this run imports it."""
        self._early = {name: state for name, state in states.items() if name not in self.ambient}
        for name, ambient in list(self.ambient.items()):
            if name in states:
                ambient.write(states[name])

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

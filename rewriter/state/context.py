"""What saving and restoring need to know of the process: its handlers, its global state, and known digests."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from rewriter import debug
from rewriter.patching.features import Feature, installing
from rewriter.script.project import Project
from rewriter.state.chunking import Chunker
from rewriter.state.registry import HandlerRegistry


@dataclass(frozen=True)
class GlobalState:
    """State that no variable holds, such as a library's global RNG."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    reseed: Callable[[int], None] | None = None
    feature: Feature | None = None


class KnownDigests:
    """The last known digest of each array's memory, so that the next baseline need not hash it again."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], str]] = {}

    def get(self, obj: Any) -> str | None:
        entry = self._known.get(id(obj))
        return entry[1] if entry and entry[0]() is obj else None

    def set(self, obj: Any, digest: str) -> None:
        known, key = self._known, id(obj)
        with debug.suppress(TypeError):  # It takes no weak reference, so it will be hashed again.
            known[key] = (weakref.ref(obj, lambda _: known.pop(key, None)), digest)


class StateContext:
    """A process has one, and gives it to each `Baseline`."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.handlers = HandlerRegistry(project)
        self.digests = KnownDigests()
        self.chunker = Chunker()
        self.global_state: dict[str, GlobalState] = {}
        self.wait_for_tasks: Callable[[], None] = lambda: None
        """Waits for the script's pools and threads, which may change any object or load a library with an RNG."""
        self.threads_at_rest: Callable[[], AbstractContextManager[None]] = nullcontext
        """Keeps the script's own threads still for a block, in which the state is read or written."""
        self.takes_shares = False
        """Snapshots note what another number of ranks would need. See `shares`."""
        self.relies_on_set_up = True
        """The unchanged part of a large array or dataset that changes may be left for set-up to make again."""
        self.instances_vary = False
        """A resume has found that set-up fills a large dataset's instances anew each time, and has warned of it."""
        self._unclaimed: dict[str, Any] = {}
        """Restored global state of libraries that this process has yet to import."""

    def add_global_state(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], None],
        reseed: Callable[[int], None] | None = None,
    ) -> None:
        self.global_state[name] = GlobalState(read, write, reseed, installing.get())
        if name in self._unclaimed:
            write(self._unclaimed.pop(name))

    def read_global_state(self) -> dict[str, Any]:
        """Reading draws no random number, changes nothing that the script computes, and starts no device."""
        states = dict(self._unclaimed)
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
        self._unclaimed = {name: state for name, state in states.items() if name not in self.global_state}
        for name, global_state in list(self.global_state.items()):
            if name in states:
                global_state.write(states[name])

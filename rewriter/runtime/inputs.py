"""The text and settings files that the script reads outside its loops, and how they differ from an earlier start's."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Collection
from types import FrameType
from typing import TYPE_CHECKING, Any

import xxhash

from rewriter.runtime.outputs import vault
from rewriter.runtime.outputs.calls import StandIn
from rewriter.runtime.outputs.scope import Scope
from rewriter.runtime.project import read_bytes

if TYPE_CHECKING:
    from rewriter.runtime.process import Process

Files = dict[str, str | None]
"""Fingerprints, by the path within the project."""

_MOST_TO_HASH = 64 << 20
_MOST_FILES = 100
_MOST_SET_UPS = 20
_TICK_SECONDS = 0.02
"""A file's time may lag the clock by this much."""
_SETTINGS_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".txt", ".csv", ".py")
_OF_THE_MACHINE = ("/proc/", "/sys/", "/dev/", "/etc/hostname", "/run/secrets/", "/var/run/secrets/")
_RELAYS = ("pathlib", "codecs")
_OURS = ("rewriter.store", "rewriter.workspace", "rewriter.runtime")


class Inputs:
    def __init__(self, process: Process) -> None:
        self._process, self._project, self._scope = process, process.project, Scope(process)
        self._files: Files = {}
        self._later: Files = {}
        self._chosen: set[str] = set()
        """Those that are neither caches nor downloads, so that it matters whether they are there at all."""
        self._written: set[str] = set()
        self._began = time.time() - _TICK_SECONDS
        self._ended: float | None = None

    def watch(self) -> None:
        # Libraries keep references to `open`, and others patch it after us, so this stays and only falls silent.
        watched = StandIn("io", "open", io.open, self._open)
        if builtins.open is io.open:
            self._process.patcher.set(builtins, "open", watched)
        self._process.patcher.set(io, "open", watched)

    def so_far(self) -> dict[str, Any]:
        return {"files": dict(self._files), "chosen": sorted(self._chosen), "began": self._began}

    def adopt(self, read: dict[str, Any]) -> None:
        self._files.update(read["files"])
        self._chosen.update(read["chosen"])
        self._began = read["began"]

    def end_set_up(self) -> None:
        self._ended = time.time()
        self._chosen = {name for name in self._chosen - self._written if os.path.exists(self._path(name))}

    def details(self, before: dict[str, Any]) -> dict[str, Any]:
        """Return the record's part, given what earlier starts of the run recorded."""
        set_ups = [span for span in before.get("set_ups", []) if span[0] != self._began]
        return {
            "files": before.get("files", {}) | self._files,
            "chosen": sorted(self._chosen),
            "set_ups": [*set_ups[: _MOST_SET_UPS - 1], [self._began, self._ended or self._began]],
        }

    def are_on_disk(self, files: Files, but: Collection[str] = ()) -> bool:
        return all(name in but or self._fingerprint(name) == value for name, value in files.items())

    def change(self, before: dict[str, Any], written: Callable[[], Collection[str]]) -> str | None:
        """After set-up, say which file it found otherwise than it first did. `written` lists the run's outputs."""
        files = before.get("files", {})
        if changed := [name for name, value in self._files.items() if files.get(name, value) != value]:
            return f"{changed[0]} changed"
        # The record is of rank 0's files, and only the journal can tell the run's own from the user's.
        if self._process.rank or not self._process.settings.outputs or "chosen" not in before:
            return None
        # The same contents may come under another name, as from a job's scratch folder.
        new = [name for name in sorted(self._chosen) if self._files[name] not in files.values()]
        new = [name for name in new if len(files) < _MOST_FILES and not self._is_made_by_set_up(name, before)]
        gone = [name for name in before["chosen"] if files[name] not in self._files.values()]
        gone = [name for name in gone if not os.path.exists(self._path(name))]
        own = written() if new or gone else ()
        changes = [f"set-up now reads {name}" for name in new if name not in own]
        changes += [f"{name} is gone" for name in gone if name not in own]
        return next(iter(changes), None)

    def take_later(self) -> Files:
        """Return what was read since the last outermost loop."""
        later, self._later = self._later, {}
        return later

    def later_change(self, before: Files, now: Files) -> str | None:
        for name, value in now.items():
            with contextlib.suppress(OSError):  # What this process wrote follows from its state, or from the clock.
                if before.get(name, value) != value and os.path.getmtime(self._path(name)) < self._began:
                    return f"{name} changed"
        return None

    def _is_made_by_set_up(self, name: str, before: dict[str, Any]) -> bool:
        """A C library or a child process may have written it, unseen, for later starts to read."""
        try:
            status = os.stat(self._path(name))
        except OSError:
            return True
        spans = [*before["set_ups"], (self._began, time.time())]
        return any(start <= moment <= end for start, end in spans for moment in (status.st_mtime, status.st_ctime))

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        session = self._process.session
        if session and not session.active and isinstance(file, (str, os.PathLike)):
            with contextlib.suppress(OSError, TypeError, ValueError):
                self._note(os.path.abspath(file), mode, sys._getframe(2))
        return original(file, mode, *args, **kwargs)

    def _note(self, path: str, mode: str, caller: FrameType) -> None:
        files = self._files if self._ended is None else self._later
        if len(files) >= _MOST_FILES:
            return
        name = self._project.relative(path)
        if not set(mode).isdisjoint("wax+"):
            self._written.add(name)
        elif name not in self._written and name not in files and self._counts(path, name, mode, caller):
            files[name] = self._fingerprint(name)
            if self._ended is None and self._scope.admits(os.path.realpath(path), folder=False) and self._scope.site():
                self._chosen.add(name)

    def _counts(self, path: str, name: str, mode: str, caller: FrameType) -> bool:
        while caller.f_back and str(caller.f_globals.get("__name__")).partition(".")[0] in _RELAYS:
            caller = caller.f_back
        if path.startswith(_OF_THE_MACHINE) or str(caller.f_globals.get("__name__")).startswith(_OURS):
            return False
        direct = self._project.owns_frame(caller)
        if not direct and not self._project.owns(path) and not any(os.path.basename(path) in a for a in sys.argv[1:]):
            return False
        is_settings = path.endswith(_SETTINGS_SUFFIXES[: None if direct else -1]) or (direct and "b" not in mode)
        is_source = path == self._project.script or path in self._project.sources
        hidden = any(part.startswith(".") for part in name.split("/")[:-1])
        return is_settings and not is_source and not hidden and os.path.isfile(path)

    def _path(self, name: str) -> str:
        return os.path.join(self._process.root, name)

    def _fingerprint(self, name: str) -> str | None:
        path = self._path(name)
        try:
            size = os.path.getsize(path)
            if size > _MOST_TO_HASH:
                return f"{size} {vault.digest(path, size)}"
            return xxhash.xxh3_64_hexdigest(read_bytes(path))
        except OSError:
            return None

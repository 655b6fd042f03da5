"""The text and settings files that the script reads outside its loops, and how they differ from an earlier start's."""

from __future__ import annotations

import functools
import io
import os
import pathlib
import sys
import time
from collections.abc import Callable, Collection
from typing import Any

import xxhash

from rewriter import credentials, debug
from rewriter.identity.change import Change
from rewriter.outputs import calls
from rewriter.outputs.contents import digest, is_under
from rewriter.outputs.plans import Asked
from rewriter.outputs.scope import Scope
from rewriter.process import Process
from rewriter.script.project import read_bytes

Files = dict[str, str | None]
"""Fingerprints, by the path within the project."""
PathTest = Callable[[str], bool]

_MOST_TO_HASH = 64 << 20
_MOST_BINARY = 1 << 20
"""A larger file that is read as bytes is data, which is compared as the arrays that set-up makes of it."""
_MOST_GUESSABLE = 256
_MOST_FILES = 100
_MOST_SET_UPS = 20
_TICK_SECONDS = 0.02
"""A file's time may lag the clock by this much."""
_SETTINGS_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".txt", ".csv", ".py")
_OF_THE_MACHINE = (
    "/proc/",
    "/sys/",
    "/dev/fd/",
    "/dev/std",
    "/dev/nvidia",
    "/etc/hostname",
    "/run/secrets/",
    "/var/run/secrets/",
)
_RELAYS = ("pathlib", "codecs")
"""The standard library's modules whose reads count as their caller's."""


class Inputs:
    """Fingerprints what is read while no loop is open. `before` is always an earlier start's `details`."""

    def __init__(self, process: Process) -> None:
        self._process, self._project = process, process.project
        self._scope, self._hashes = Scope(process.project, str(process.root)), credentials.SlowHashes()
        self._files: Files = {}
        self._later: Files = {}
        self._chosen: set[str] = set()
        """Those that are neither caches nor downloads, so that it matters whether they are there at all."""
        self._made: set[str] = set()
        """Those of them that set-up made, unseen, before it read them. It makes them again on a new machine."""
        self._asked: set[str] = set()
        """What the project's code looked for in set-up and did not find."""
        self._absent: set[str] | None = None
        """Those of them that set-up did not go on to make."""
        self._written: set[str] = set()
        self._guessable: set[str] = set()
        """The fingerprints that could give a secret away, and so are stored only behind a slow hash."""
        self._began = time.time() - _TICK_SECONDS
        self._ended: float | None = None

    def watch(self) -> None:
        patcher = self._process.patcher
        calls.stand_in(patcher, io, "open", self._open)
        for name in ("exists", "lexists", "isfile", "isdir"):
            patcher.stand_in(os.path, name, self._ask)
        for name in ("exists", "is_file", "is_dir"):
            patcher.wrap(pathlib.Path, name, self._ask)

    def so_far(self) -> dict[str, Any]:
        read = {"files": dict(self._files), "chosen": sorted(self._chosen), "guessable": sorted(self._guessable)}
        return read | {"began": self._began}

    def adopt(self, read: dict[str, Any]) -> None:
        self._files.update(read["files"])
        self._chosen.update(read["chosen"])
        self._guessable.update(read["guessable"])
        self._began = read["began"]

    def end_set_up(self) -> None:
        self._ended = time.time()
        self._chosen = {name for name in self._chosen - self._written if os.path.exists(self._path(name))}
        self._made = {name for name in self._chosen if self._is_made_by_set_up(name, {"set_ups": []})}
        self._absent = {name for name in self._asked if not os.path.lexists(self._path(name))}

    def details(self, before: dict[str, Any]) -> dict[str, Any]:
        """Return the record's part, given what earlier starts of the run recorded."""
        set_ups = [span for span in before.get("set_ups", []) if span[0] != self._began]
        made = sorted(self._made.union(before.get("made", ())))
        return {
            "files": before.get("files", {}) | self._stored(self._files),
            "chosen": sorted(self._chosen),
            "made": made,
            "asked": sorted(self._asked.union(before.get("asked", ())))[: 2 * _MOST_FILES],
            "absent": before.get("absent", []) if self._absent is None else sorted(self._absent),
            "set_ups": [*set_ups[: _MOST_SET_UPS - 1], [self._began, self._ended or self._began]],
        }

    def absent_paths(self) -> list[str]:
        return [os.path.realpath(self._path(name)) for name in self._absent or ()]

    def asked(self, before: dict[str, Any]) -> Asked:
        real = {name: os.path.realpath(self._path(name)) for name in before.get("asked", ())}
        read = (os.path.realpath(self._path(name)) for name in before.get("files", ()))
        return Asked(
            {*real.values(), *read}, [path for name, path in real.items() if name not in before.get("absent", ())]
        )

    def are_on_disk(self, files: Files, but: Collection[str] = ()) -> bool:
        return all(name in but or self._matches(value, self._fingerprint(name)) for name, value in files.items())

    def change_on_disk(self, before: dict[str, Any], is_restorable: PathTest, is_written: PathTest) -> Change | None:
        """Before any file is touched, say which one set-up would find otherwise than it first did."""
        for name, value in before.get("files", {}).items():
            now = self._fingerprint(name)
            # A file outside the project may come again under another name, as from a job's scratch folder.
            is_needed = name in before.get("chosen", ()) and name not in before.get("made", ())
            matters = now is not None or (is_needed and not os.path.isabs(name))
            if matters and not self._matches(value, now) and not is_restorable(self._path(name)):
                return Change("file", f"{name} changed" if now else f"{name} is gone")
        for name in before.get("absent", ()):
            path = self._path(name)
            if os.path.isfile(path) and not (self._scope.is_cached(path) or is_written(path)):
                return Change("file", f"set-up would now find {name}")
        return None

    def change(self, before: dict[str, Any], is_written: PathTest) -> Change | None:
        """After set-up, say which file it found otherwise than it first did."""
        files = before.get("files", {})
        for name, value in self._files.items():
            if name in files and not self._matches(files[name], value):
                return Change("file", f"{name} changed")
        # The record is of rank 0's files, and only the journal can tell the run's own from the user's.
        if self._process.rank or not self._process.settings.outputs or "chosen" not in before:
            return None
        is_renamed = functools.partial(self._has_contents, files.values())
        new = [name for name in sorted(self._chosen) if name not in files and not is_renamed([self._files[name]])]
        new = [name for name in new if len(files) < _MOST_FILES and not self._is_made_by_set_up(name, before)]
        # Release 0.1 recorded no file that was read as bytes.
        new = [name for name in new if "asked" in before or name.endswith(_SETTINGS_SUFFIXES)]
        gone = [name for name in before["chosen"] if not os.path.exists(self._path(name))]
        gone = [name for name in gone if not self._has_contents([files[name]], self._files.values())]
        changes = [f"set-up now reads {name}" for name in new if not is_written(self._path(name))]
        changes += [f"{name} is gone" for name in gone if not is_written(self._path(name))]
        return Change("file", changes[0]) if changes else None

    def take_later(self) -> Files:
        """Return what was read since the last outermost loop."""
        later, self._later = self._later, {}
        return self._stored(later)

    def later_change(self, before: Files, now: Files) -> Change | None:
        for name in filter(before.__contains__, now):
            with debug.suppress(OSError):  # What this process wrote follows from its state, or from the clock.
                is_same = before[name] == now[name] or self._matches(before[name], self._fingerprint(name))
                if not is_same and os.path.getmtime(self._path(name)) < self._began:
                    return Change("file", f"{name} changed")
        return None

    def _stored(self, files: Files) -> Files:
        return {name: self._hashes.of(value) if value in self._guessable else value for name, value in files.items()}

    def _matches(self, stored: str | None, now: str | None) -> bool:
        if stored and now and stored.startswith(self._hashes.PREFIX):
            return self._hashes.matches(stored, now)
        return stored == now

    def _has_contents(self, stored: Collection[str | None], now: Collection[str | None]) -> bool:
        return any(self._matches(one, other) for one in stored for other in now)

    def _is_made_by_set_up(self, name: str, before: dict[str, Any]) -> bool:
        """Tell whether a file dates from some set-up, whose C code or child may have written it for later starts."""
        try:
            status = os.stat(self._path(name))
        except OSError:
            debug.swallowed()
            return True
        spans = [*before["set_ups"], (self._began, time.time())]
        return any(start <= moment <= end for start, end in spans for moment in (status.st_mtime, status.st_ctime))

    def _ask(self, original: Callable[..., bool], path: Any, *args: Any, **kwargs: Any) -> bool:
        found = original(path, *args, **kwargs)
        if not found and self._ended is None and len(self._asked) < _MOST_FILES:
            with debug.suppress(OSError, TypeError, ValueError):
                self._note_absent(os.path.abspath(path))
        return found

    def _note_absent(self, path: str) -> None:
        caller = calls.caller(past=_RELAYS)
        if caller and self._project.owns_frame(caller) and not path.startswith(_OF_THE_MACHINE):
            try:
                os.lstat(path)
            except (FileNotFoundError, NotADirectoryError):
                debug.swallowed()
                self._asked.add(self._project.relative(path))

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        session = self._process.session
        if session and not session.active and isinstance(file, (str, os.PathLike)):
            with debug.suppress(OSError, TypeError, ValueError):
                self._note(os.path.abspath(file), mode)
        return original(file, mode, *args, **kwargs)

    def _note(self, path: str, mode: str) -> None:
        files = self._files if self._ended is None else self._later
        if len(files) >= _MOST_FILES:
            return
        name = self._project.relative(path)
        if not set(mode).isdisjoint("wax+"):
            self._written.add(name)
        elif name not in self._written and name not in files and self._counts(path, name, mode):
            files[name] = self._fingerprint(name)
            debug.log(f"{name} was read outside the loops, so it is part of the run's identity")
            real = os.path.realpath(path)
            if self._ended is None and self._scope.site(real) and not self._scope.is_cached(real):
                self._chosen.add(name)
        elif self._ended is None and len(self._asked) < _MOST_FILES:
            self._note_absent(path)

    def _counts(self, path: str, name: str, mode: str) -> bool:
        """Tell whether a file that is being read may hold the experiment's settings."""
        caller = calls.caller(past=_RELAYS)
        if path.startswith(_OF_THE_MACHINE) or caller is None or calls.is_own_work(caller):
            return False
        direct = self._project.owns_frame(caller)
        if not direct and not self._project.owns(path) and not any(os.path.basename(path) in a for a in sys.argv[1:]):
            return False
        if any(is_under(os.path.realpath(path), each) for each in self._process.left_alone):
            return False
        is_source = path == self._project.script or path in self._project.sources
        if is_source or any(part.startswith(".") for part in name.split("/")[:-1]) or not os.path.isfile(path):
            return False
        if path.endswith(_SETTINGS_SUFFIXES[: None if direct else -1]):
            return True
        return direct and ("b" not in mode or os.path.getsize(path) <= _MOST_BINARY)

    def _path(self, name: str) -> str:
        return os.path.join(self._process.root, name)

    def _fingerprint(self, name: str) -> str | None:
        path = self._path(name)
        try:
            size = os.path.getsize(path)
            if size > _MOST_TO_HASH:
                return f"{size} {digest(path, size)}"
            found = xxhash.xxh3_64_hexdigest(data := read_bytes(path))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            debug.swallowed()
            return None
        if size <= _MOST_GUESSABLE or (size <= 64 << 10 and credentials.without_keys_in_source(data) != data):
            self._guessable.add(found)
        return found

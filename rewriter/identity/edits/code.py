"""Describe the project's code for a run's record, and compare the code on disk with such a description."""

from __future__ import annotations

import ast
import io
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from rewriter import collector, credentials, debug
from rewriter.identity.edits import syntax
from rewriter.identity.edits.coverage import Coverage
from rewriter.identity.edits.position import path_to
from rewriter.identity.edits.program import Program, Unit
from rewriter.identity.edits.reach import Progress, Reach, Unseen
from rewriter.script.project import read_bytes
from rewriter.script.stack import frames

if TYPE_CHECKING:
    from rewriter.process import Process

VERSION = 1
"""Of the record's `executed`. Raise it whenever the same code would get another digest; an edit is then a new run."""
_QUICK_BYTES = 200_000
_WORKER_STARTERS = [f"multiprocessing.popen_{way}" for way in ("fork", "forkserver", "spawn_posix", "spawn_win32")]
_Place = tuple[str, int, str]
"""A code object's file, first line and name."""


class _Call(NamedTuple):
    """A frame of the project's on the stack."""

    code: _Place
    line: int
    loops: int
    """How many open loops it has."""
    first_turns: tuple[int, ...]
    """The lines of those that are in their first iteration."""


class Code:
    """Follows which of the project's code is loaded and run, and judges edits against an earlier record of that."""

    def __init__(self, process: Process, hashes: credentials.SlowHashes) -> None:
        self._process, self._project, self._hashes = process, process.project, hashes
        self._cache = process.source_cache
        self._coverage = Coverage(process.patcher)
        self._read: dict[str, bytes | None] = {}
        self._whole: dict[tuple[str, bytes], list[str]] = {}
        self._program: tuple[dict[str, bytes], Program | None] = ({}, None)
        self._described: dict[object, dict[str, Any] | None] = {}
        self._was_asked = False

    def watch(self) -> None:
        self._project.note_source(self._project.script)
        self._process.patcher.wrap(SourceFileLoader, "get_code", self._get_code)
        self._process.patcher.wrap(io, "open_code", self._open_code)
        for frame in self._frames():
            if frame.f_code.co_name == "<module>":
                self._coverage.watch(frame.f_code)

    def _get_code(self, original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        if not self._project.owns(loader.path):
            return original(loader, name)
        self._project.note_source(loader.path)
        code = original(loader, name)
        if isinstance(code, CodeType):
            self._coverage.watch(code)
        return code

    def _open_code(self, original: Callable[..., Any], path: str) -> Any:
        """`runpy.run_path` reads a file of settings this way, and leaves no module behind."""
        if isinstance(path, str) and path.endswith(".py") and self._project.owns(path):
            self._project.note_source(os.path.abspath(path))
        return original(path)

    def _frames(self) -> list[FrameType]:
        """Return the project's frames, outermost first."""
        own = filter(self._project.owns_frame, frames())
        return [frame for frame in own if os.path.isfile(frame.f_code.co_filename)][::-1]

    def _loaded(self) -> dict[str, bytes]:
        for module in self._project.modules().values():
            self._project.note_source(vars(module).get("__file__") or "")
        return {self._project.relative(file): source for file, source in list(self._project.sources.items())}

    def _on_disk(self, name: str) -> bytes | None:
        if name not in self._read:
            try:
                self._read[name] = read_bytes(os.path.join(self._process.root, name))
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
                debug.swallowed()
                self._read[name] = None
        return self._read[name]

    def _sources(self, before: dict[str, Any]) -> dict[str, bytes]:
        """Return the modules of this start and of the earlier ones, which may have imported some inside a loop."""
        loaded = self._loaded()
        earlier = {name: self._on_disk(name) for name in before.get("code", {}) if name not in loaded}
        return {name: source for name, source in earlier.items() if source is not None} | loaded

    def files(self, before: dict[str, Any]) -> dict[str, list[str]]:
        """Return the record's `code`: for each module, the digests of its bytes and of its whole syntax tree."""
        sources = self._sources(before)
        for key in sources.items():
            if key not in self._whole:
                both = (xxhash.xxh3_64_hexdigest(key[1]), self._cache.digest(key[1], syntax.syntax_digest))
                self._whole[key] = [self._to_store(digest, key[1]) for digest in both]
        return {name: self._whole[name, source] for name, source in sources.items()}

    def _to_store(self, digest: str, source: bytes) -> str:
        """With the rest of a file at hand, a plain digest would confirm a guess at a password in it."""
        return self._hashes.of(digest) if self._cache.has_keys(source) else digest

    def _matches(self, stored: str, digest: str) -> bool:
        return self._hashes.matches(stored, digest) if stored.startswith(self._hashes.PREFIX) else stored == digest

    def edited(self, identity: dict[str, Any]) -> list[str]:
        """Name the modules whose syntax differs from a run's, whether or not that matters."""
        return [
            name
            for name, (whole, tree) in identity.get("code", {}).items()
            if (source := self._on_disk(name)) is None
            or not (
                self._matches(whole, xxhash.xxh3_64_hexdigest(source))
                or self._matches(tree, self._cache.digest(source, syntax.syntax_digest))
            )
        ]

    def changed(self, identity: dict[str, Any]) -> str | None:
        """Name a module whose edits may have changed a run's steps so far."""
        edited, executed = self.edited(identity), identity.get("executed") or {}
        if not edited or executed.get("version") != VERSION:
            return next(iter(edited), None)  # With no record of what had run, any edit counts.
        sources = {name: self._on_disk(name) for name in executed["digests"]}
        if lost := [name for name in edited if sources.get(name) is None]:
            return lost[0]
        found = {name: source or b"" for name, source in sources.items()}
        try:
            differing = self._cache.answer(found, ("differing", executed), lambda: self._differing(found, executed))
        except RecursionError:
            debug.swallowed()
            return edited[0]
        debug.log(f"edited: {edited}; of the code that had run, what differs is in: {differing or 'none'}")
        return next((name for name in edited if name in differing), edited[0]) if differing else None

    def _differing(self, sources: dict[str, bytes], executed: dict[str, Any]) -> list[str]:
        stack = {key: [(field, index) for field, index in path] for key, path in executed["stack"].items()}
        progress = Progress(set(executed["ran"]), stack, Unseen(executed["unseen"]))
        program = self._parsed(sources)
        now = Reach(program, progress).digests() if program else {}
        return [name for name, old in executed["digests"].items() if not self._matches(old, now.get(name, ""))]

    def _parsed(self, sources: dict[str, bytes]) -> Program | None:
        if sources != self._program[0]:
            trees = {name: syntax.parse(source) for name, source in sources.items()}
            sound: Mapping[str, ast.Module] = {name: tree for name, tree in trees.items() if tree}
            self._program = sources, Program(sound) if len(sound) == len(trees) else None
        return self._program[1]

    def executed(self, resumed: dict[str, Any] | None, forced: bool) -> dict[str, Any] | None:
        """Return the record's `executed`, given the identity of the checkpoint that this start went on from.

        Call this on the stack that is being saved. None if the code cannot be analysed now, so that any edit counts.
        """
        sources, codes, calls = self._sources(resumed or {}), self._coverage.ran(), self._calls()
        unseen, earlier = self._unseen(), (resumed or {}).get("executed") or {}
        if resumed is not None:  # What the skipped steps called is known only from their record.
            is_known = earlier.get("version") == VERSION and not forced
            unseen = max(unseen, Unseen(earlier["unseen"])) if is_known else Unseen.ANYWHERE
        key = (len(sources), len(codes), tuple(calls), unseen, self._is_first_loop())
        if self._must_postpone(sources):
            return None
        if key not in self._described:
            self._described[key] = None
            asked = (sorted(set(map(self._place, codes))), calls, unseen, earlier.get("ran", []))
            question = ("executed", asked, self._is_first_loop())
            with debug.suppress(RecursionError), collector.paused():
                self._described[key] = self._cache.answer(sources, question, lambda: self._describe(sources, *asked))
        return self._described[key]

    def _must_postpone(self, sources: dict[str, bytes]) -> bool:
        """The first analysis of a large project takes seconds, which a save on a signal may not have."""
        session, was_asked, self._was_asked = self._process.session, self._was_asked, True
        is_large = sum(map(len, sources.values())) > _QUICK_BYTES
        return is_large and not was_asked and session is not None and session.stop_requested

    def _describe(
        self, sources: dict[str, bytes], places: list[_Place], calls: list[_Call], unseen: Unseen, ran_before: list[str]
    ) -> dict[str, Any] | None:
        """The result is cached, so whatever this reads of the process must be part of the question in `executed`."""
        if not (program := self._parsed(sources)):
            return None
        units = (program.at(*place) for place in (*places, *(call.code for call in calls)))
        ran = {*ran_before, *(unit.key for unit in units if unit and unit.is_function)}
        progress, running = Progress(ran, {}, unseen), list[Unit]()
        for call in calls:
            unit = program.at(*call.code)
            if unit is None or unit.is_class or unit.key in progress.stack:
                break
            path, loops = path_to(unit.node.body, call.line, call.first_turns)
            if path and (not unit.name or sum(other.key == unit.key for other in program.named(unit.short_name)) == 1):
                running.append(unit)
                progress.stack[unit.key] = path
            if running[-1:] != [unit] or loops != call.loops:
                break  # What this statement calls may have run to its end before.
        reach = Reach(program, progress)
        # Counting the rest of one function may show a second call of another.
        while repeated := [index for index, unit in enumerate(running) if not self._is_first_call(reach, unit)]:
            del running[repeated[0] :]
            progress.stack = {unit.key: progress.stack[unit.key] for unit in running}
            reach = Reach(program, progress)
        digests = {name: self._to_store(digest, sources[name]) for name, digest in reach.digests().items()}
        stack = {key: [list(step) for step in path] for key, path in progress.stack.items()}
        return {"version": VERSION, "ran": sorted(ran), "stack": stack, "unseen": int(unseen), "digests": digests}

    def _is_first_call(self, reach: Reach, unit: Unit) -> bool:
        """Tell whether a running unit cannot have run before, given that the same holds for its caller."""
        if not unit.is_function:
            return unit.file == self._project.relative(self._project.script) or self._is_first_loop()
        calls, values = reach.calls_and_values(unit)
        if unit.is_special or calls + values > 1:
            return False
        # A library that was handed the function may call it many times, and each call would have entered a loop.
        return (calls == 1 and not unit.is_wrapped) or self._is_first_loop()

    def _is_first_loop(self) -> bool:
        session = self._process.session
        return session is not None and session.is_first_pass()

    def _place(self, code: CodeType) -> _Place:
        return self._project.relative(code.co_filename), code.co_firstlineno, code.co_name

    def _calls(self) -> list[_Call]:
        active = self._process.session.active if self._process.session else []
        calls = []
        for frame in self._frames():
            own = [loop for loop in active if loop.frame is frame]
            first = tuple(loop.line for loop in own if not loop.count and loop is not active[-1])
            # A loop that `break` has left is saved from the line after it, before that line runs.
            is_left = active and own[-1:] == active[-1:] and own[-1].was_left
            line = own[-1].line if is_left else frame.f_lineno
            calls.append(_Call(self._place(frame.f_code), line or 0, len(own), first))
        return calls

    def _unseen(self) -> Unseen:
        watched = {os.path.abspath(file) for file in self._coverage.files}
        sources = list(self._project.sources.items())
        if self._process.ranks > 1 or any(b"def " in code and os.path.abspath(f) not in watched for f, code in sources):
            return Unseen.ANYWHERE
        return Unseen.IN_WORKERS if any(name in sys.modules for name in _WORKER_STARTERS) else Unseen.NOWHERE

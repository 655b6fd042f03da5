"""Type handlers for open file objects: their place, and how to open them again. The journal has their contents."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
from types import ModuleType
from typing import Any

from rewriter import debug
from rewriter.outputs.handles import point, raw_of
from rewriter.outputs.hooks import Hooks
from rewriter.outputs.position import position_of
from rewriter.process import Process, current
from rewriter.state.builtin.instances import INSTANCE
from rewriter.state.handler import Disposable, External, Inexact, Parts, Recipe, TypeHandler, Unsavable

_DIALECT = (
    "delimiter",
    "doublequote",
    "escapechar",
    "lineterminator",
    "quotechar",
    "quoting",
    "skipinitialspace",
    "strict",
)
_HANDLE = External()


class RegularFile(TypeHandler):
    """A regular file that `open` made. It is moved to its place last, when the files have been restored."""

    weak = True  # Or a file that the script drops without closing would never be flushed.

    def __init__(self, hooks: Hooks | None) -> None:
        self._hooks = hooks
        self._places: list[tuple[Any, int | None]] = []
        self._unopened: list[tuple[Any, str]] = []

    def read(self, obj: Any) -> Parts:
        if obj.closed:
            return {"closed": True}
        if not obj.writable():
            return {"position": position_of(obj)}
        obj.flush()
        return {
            "position": None
            if raw_of(obj).tell() >= os.fstat(obj.fileno()).st_size and not obj.readable()
            else position_of(obj)
        }

    def unreadable(self, obj: Any) -> str | None:
        if obj.closed or obj.writable() or position_of(obj) is not None:
            return None
        return f"the place in {obj.name} cannot be read while a loop takes its lines"

    def write(self, obj: Any, parts: Parts) -> None:
        if parts.get("closed"):
            obj.close()
        elif not obj.closed:
            self._places.append((obj, parts.get("position")))
            if not obj.writable() and parts.get("position") is not None:
                obj.seek(parts["position"])  # A generator may read from it before the restore is over.

    def recipe(self, obj: Any) -> Recipe:
        if obj.closed:
            raise Disposable
        path = self._path_of(obj)
        if path is None:
            raise Unsavable("it is an open file that has no name")
        text = (
            (obj.encoding, obj.errors, _newline_of(obj), obj.line_buffering)
            if isinstance(obj, io.TextIOWrapper)
            else None
        )
        process = current()
        root = os.path.join(os.path.realpath(process.root), "") if process else os.sep
        return reopen, (path.removeprefix(root), str(raw_of(obj).name), obj.mode, text, raw_of(obj) is obj)

    def _path_of(self, obj: Any) -> str | None:
        tracker = self._hooks and self._hooks.tracker
        known: list[Any] = [handle.path for handle in (tracker.handles if tracker else ()) if handle.file() is obj]
        with debug.suppress(OSError):
            known.append(os.readlink(f"/proc/self/fd/{obj.fileno()}"))
        for name in (*known, raw_of(obj).name):
            with debug.suppress(OSError, TypeError):
                if os.path.samestat(os.stat(os.fspath(name)), os.fstat(obj.fileno())):
                    return str(os.path.realpath(name))
        return None

    def reopen(self, path: str, name: str, mode: str, text: tuple[Any, ...] | None, unbuffered: bool) -> Any:
        writes = not set(mode).isdisjoint("wax+")
        encoding, errors, newline, by_line = text or (None, None, None, False)
        source = path if not writes and os.path.isfile(path) else os.devnull
        buffering = 0 if unbuffered else 1 if by_line else -1
        file = open(source, mode.replace("x", "w"), buffering, encoding, errors, newline)  # noqa: SIM115
        raw_of(file).name = name
        self._unopened.append((file, path))
        return file

    def settle(self) -> None:
        """The files are as they were at the snapshot: point the objects at them."""
        unopened, places, self._unopened, self._places = self._unopened, self._places, [], []
        hooks = self._hooks
        for file, path in unopened:
            if file.closed:
                continue
            try:
                with hooks.own_work() if hooks else contextlib.nullcontext():
                    point(file, path)
            except OSError as error:
                raise Inexact(f"{path} cannot be opened again: {error.strerror}") from error
            if hooks and hooks.tracker and file.writable() and path in hooks.tracker.records:
                hooks.attach(file, path, by_library=False)
        for file, position in places:
            if not file.closed and position is not None:
                file.seek(position)


def reopen(path: str, *how: Any) -> Any:
    process = current()
    assert process
    handler = process.handlers.of(_RegularFileKey())
    assert isinstance(handler, RegularFile)
    return handler.reopen(os.path.join(os.path.realpath(process.root), path), *how)


class _RegularFileKey:
    """The class under which `reopen` finds the process's `RegularFile` handler."""


def _newline_of(file: Any) -> str | None:
    """The object has no attribute for its `newline` argument, but it holds the string."""
    # Text that is yet to be written, or was read ahead, could be taken for it. A seek drops both.
    if type(raw_of(file)) is io.FileIO and (position := position_of(file)) is not None:
        file.seek(position)
    held = gc.get_referents(file)
    universal = any(isinstance(part, io.IncrementalNewlineDecoder) for part in held)
    choices = ("",) if universal else ("", "\n", "\r", "\r\n")
    return next((part for part in held if type(part) is str and part in choices), None)


class Compressed(TypeHandler):
    """A gzip, bz2 or lzma file, or text over one. Its place is reached by unpacking up to there."""

    def read(self, obj: Any) -> Parts:
        return {} if obj.closed or obj.writable() else {"position": position_of(obj)}

    def unreadable(self, obj: Any) -> str | None:
        if obj.closed or obj.writable() or position_of(obj) is not None:
            return None
        return "the place in a compressed text file cannot be read while a loop takes its lines"

    def write(self, obj: Any, parts: Parts) -> None:
        if not obj.closed and parts.get("position") is not None:
            obj.seek(parts["position"])

    def recipe(self, obj: Any) -> Recipe:
        if obj.closed:
            raise Disposable
        packed = obj.buffer if isinstance(obj, io.TextIOWrapper) else obj
        name = getattr(packed, "name", None)
        if obj.writable() or not isinstance(name, str) or not os.path.isfile(name):
            raise Unsavable("a compressed file that was opened inside the loop cannot be opened again at its place")
        text = () if packed is obj else (obj.encoding, obj.errors, _newline_of(obj))
        return unpack, (type(packed).__module__, name, *text)


def unpack(module: str, name: str, *text: Any) -> Any:
    packed = importlib.import_module(module).open(name, "rb")
    return io.TextIOWrapper(packed, *text) if text else packed


class InMemory(TypeHandler):
    def read(self, obj: Any) -> Parts:
        return {"closed": True} if obj.closed else {"value": obj.getvalue(), "position": obj.tell()}

    def write(self, obj: Any, parts: Parts) -> None:
        if parts.get("closed"):
            obj.close()
        elif isinstance(obj, io.StringIO):  # `write` would translate the line ends a second time.
            obj.__setstate__((parts["value"], obj.__getstate__()[1], parts["position"], None))  # type: ignore[attr-defined,index]
        else:
            obj.seek(0)
            obj.truncate()
            obj.write(parts["value"])
            obj.seek(parts["position"])

    def recipe(self, obj: Any) -> Recipe:
        if isinstance(obj, io.StringIO):
            return io.StringIO, ("", None if obj.closed else obj.__getstate__()[1])  # type: ignore[index]
        return io.BytesIO, ()


class CsvFile(TypeHandler):
    """A csv reader or writer. Between two rows it is its file and its dialect."""

    frozen = True

    def read(self, obj: Any) -> Parts:
        for part in gc.get_referents(obj):
            if hasattr(obj, "writerow") and getattr(part, "__name__", None) == "write" and hasattr(part, "__self__"):
                return {"file": part.__self__}
            if not hasattr(obj, "writerow") and hasattr(type(part), "__next__"):
                return {"file": part}
        return {}

    def recipe(self, obj: Any) -> Recipe:
        file = self.read(obj).get("file")
        if file is None:
            raise Unsavable("we cannot tell which file this csv object uses")
        if getattr(file, "closed", False):
            raise Disposable
        return table, (hasattr(obj, "writerow"), file, *(getattr(obj.dialect, name) for name in _DIALECT))


def table(writes: bool, file: Any, *dialect: Any) -> Any:
    import csv

    return (csv.writer if writes else csv.reader)(file, **dict(zip(_DIALECT, dialect, strict=True)))


def register(process: Process, hooks: Hooks | None) -> RegularFile:
    files, compressed, in_memory = RegularFile(hooks), Compressed(), InMemory()

    def choose(file: Any) -> TypeHandler:
        try:
            raw = raw_of(file)
            if type(raw).__module__ in ("gzip", "bz2", "lzma"):
                return compressed
            if type(raw) is io.FileIO and (file.closed or (raw.fileno() > 2 and os.path.isfile(raw.fileno()))):
                return files
        except ValueError:  # Detached.
            debug.swallowed()
        return INSTANCE if process.project.owns_class(type(file)) else _HANDLE

    def on_csv(csv: ModuleType) -> None:
        for made in (csv.reader(()), csv.writer(io.StringIO())):
            process.handlers.register(type(made), CsvFile())

    for cls in (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO):
        process.handlers.register(cls, choose)
    process.handlers.register(io.StringIO, in_memory)
    process.handlers.register(io.BytesIO, in_memory)
    process.handlers.register(_RegularFileKey, files)
    process.on_import("csv", on_csv)
    for module, name in (("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile")):
        process.on_import(module, lambda found, name=name: process.handlers.register(getattr(found, name), compressed))  # type: ignore[misc]
    return files

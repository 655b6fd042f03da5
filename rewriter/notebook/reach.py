"""What a cell can reach, with a digest for each variable. The same state has the same digests in any kernel."""

from __future__ import annotations

import ast
import copy
import datetime
import io
import logging
import os
import pickle
import re
import sys
import time
import uuid
from collections import deque
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from rewriter import collector, credentials, debug
from rewriter.notebook import names
from rewriter.notebook.cells import Notebook
from rewriter.notebook.names import History, Uses
from rewriter.process import Process
from rewriter.state import fingerprints
from rewriter.state.baseline import read
from rewriter.state.handler import External, Memory, Parts, TypeHandler, Unsavable

SIMPLE = (type(None), bool, int, float, complex, str, bytes)
MODULE = "import "
"""How the name of a root begins that is one of the project's modules."""
_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_LOADED = [clock() for clock in _CLOCKS]


@dataclass(eq=False)
class Seen:
    """One mutable object, as it was."""

    obj: Any
    handler: TypeHandler
    variable: str
    parts: Parts | None = None
    items: Any = None
    """For a large container of plain data, a shallow copy in the place of `parts`."""
    digest: str | None = None
    data: bytearray | None = None


class Globals:
    """Stands for the module of a file that `%run` has run, which is in no table of modules."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables


class Reach:
    """Walks from the variables that some code reads, and on through the globals of each function that it meets."""

    def __init__(
        self, process: Process, notebook: Notebook, variables: Parts, history: History, *, lax: bool = False
    ) -> None:
        """With `lax`, a model's being in training or in evaluation mode makes no difference."""
        self._process, self._notebook, self._history, self._lax = process, notebook, history, lax
        self.variables = variables
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.digests: dict[str, str] = {}
        """By variable. An object that several lead to counts for the first."""
        self.seen: list[Seen] = []
        self.globals: dict[str, Globals] = {}
        self.text_sets: list[str] = []
        """The variables that lead to a set of strings."""
        self.open_files: list[str] = []
        """The variables that lead to a file that is open for writing."""
        self._numbers: dict[int, int] = {}
        self._roots: deque[tuple[str, Any]] = deque()
        self._unordered: list[tuple[str, Any]] = []
        self._spans = [(first, clock()) for first, clock in zip(_LOADED, _CLOCKS, strict=True)]
        process.handlers.wait_for_devices()

    def walk(self, uses: Uses) -> Reach:
        """Take the digests of all that such code can reach."""
        self._follow(uses)
        held = self._process.library_objects  # Open figures, under `@pyplot`, are left as they are.
        self._roots += ((name, held[name]) for name in sorted(held) if not name.startswith("@"))
        # A compiler or a pipeline may hide a function that it was given, and that function's globals with it.
        behind, _ = self._history.behind(self.read)
        self._follow(Uses(frozenset(name for name in behind if self._is_code(self.variables.get(name)))))
        with collector.paused():
            while self._roots:
                name, value = self._roots.popleft()
                self.digests[name] = self.digest_of(name, value)
            for name, member in self._unordered:  # They come in another order in each process, so they do not count.
                self.digest_of(name, member)
        return self

    def _is_code(self, value: Any) -> bool:
        return type(value) is FunctionType or (isinstance(value, type) and self._notebook.owns_class(value))

    def _follow(self, uses: Uses) -> None:
        self.written |= uses.written
        modules = self._notebook.modules() if uses.imported else {}
        imported = {MODULE + name: each for name, each in modules.items() if uses.imported & {*name.split("."), name}}
        known = {**self.variables, **imported, **self.globals}
        everything = (name for name in self.variables if uses.reflects and not names.OUTPUT_HISTORY.fullmatch(name))
        for name in sorted({*uses.read, *imported, *self.globals, *everything} - self.read):
            self.read.add(name)
            if name in known:
                self._roots.append((name, known[name]))

    def digest_of(self, variable: str, value: Any) -> str:
        digest, handlers = xxhash.xxh3_128(), self._process.handlers
        waiting: deque[tuple[Any, Any, bool]] = deque([(variable, value, False)])
        while waiting:
            key, obj, in_library = waiting.popleft()
            if (handler := handlers.of(obj)) is None:
                told = self._plain(key, obj, in_library)
            elif id(obj) in self._numbers or obj is self._notebook.module:
                told = f"object {self._numbers.get(id(obj))}"
            else:
                self._numbers[id(obj)] = len(self.seen)
                self.seen.append(seen := Seen(obj, handler, variable))
                told, parts = self._look(seen, is_variable=obj is value)
                if type(obj).__module__ not in ("builtins", "collections"):
                    in_library = not self._notebook.owns_class(type(obj))
                waiting += ((name, part, in_library) for name, part in parts.items())
            digest.update(f"{self._plain('', key, in_library)}={told};".encode(errors="backslashreplace"))
        return digest.hexdigest()

    def _look(self, seen: Seen, is_variable: bool) -> tuple[str, Parts]:
        """Note an object. Return what can be told of it without its parts, and those."""
        obj, handler, cls = seen.obj, seen.handler, type(seen.obj)
        told, is_container = f"{cls.__module__}.{cls.__qualname__}", cls in fingerprints.CLASSES
        if cls in (set, frozenset):
            if len(obj) > 1 and is_variable and any(type(member) in (str, bytes) for member in obj):
                self.text_sets.append(seen.variable)
        elif is_container and len(obj) >= fingerprints.SMALLEST and (found := fingerprints.digest_of(obj)):
            seen.items, seen.digest = copy.copy(obj), found
            return f"{told} {found}", {}
        try:
            parts = seen.parts = dict(read(handler, obj))
            fixed = handler.fixed(obj)
        except Unsavable:
            debug.swallowed()
            return told + self._making_of(seen.variable), {}
        told += f" {self._plain('', fixed, True)}"
        if isinstance(handler, Memory):
            seen.digest = handler.digest(obj)
            told += f" {seen.digest}"
        elif isinstance(obj, FunctionType):
            told += self._code(obj)
        elif isinstance(obj, ModuleType):
            told += obj.__name__
        elif isinstance(obj, logging.FileHandler) or (isinstance(obj, io.IOBase) and _is_output(obj)):
            self.open_files.append(seen.variable)
        elif callable(obj) and not isinstance(obj, type) and (inner := _own(obj, "__wrapped__")):
            parts = {**parts, "__wrapped__": inner}
        elif is_variable and not (parts or fixed or is_container or isinstance(handler, External)):
            told += self._making_of(seen.variable)
        if not handler.ordered:
            members = [part for key, part in parts.items() if type(key) is int]
            plain = [each for each in members if self._process.handlers.of(each) is None]
            self._unordered += ((seen.variable, each) for each in members if self._process.handlers.of(each))
            return f"{told} {len(members)} {sorted(self._plain('', each, False) for each in plain)}", {}
        return told, {**parts, "@class": cls} if self._notebook.owns_class(cls) else parts

    def _code(self, function: FunctionType) -> str:
        code, variables = function.__code__, function.__globals__
        is_notebooks = variables is vars(self._notebook.module)
        if not (is_notebooks or self._notebook.owns(code.co_filename)):
            return f" {function.__module__}.{code.co_name}"
        uses, home = names.uses_of(code), str(variables.get("__name__"))
        if is_notebooks:
            self._follow(uses)
        elif getattr(sys.modules.get(home), "__dict__", None) is variables:
            self._follow(Uses(imported=uses.imported | {home}))
        else:
            self.globals.setdefault(MODULE + self._notebook.relative(code.co_filename), Globals(variables))
            self._follow(Uses(imported=uses.imported))
        return _without_places(code)

    def _making_of(self, variable: str) -> str:
        """For an object that cannot be seen into, go by the assignments to its variable, and by what those read."""
        statements = [each for each in self._history.makers.get(variable, ()) if isinstance(each, ast.Assign)]
        self._follow(Uses(frozenset(name for each in statements for name in names.names_in(each))))
        return repr(list(map(ast.dump, statements)))

    def _plain(self, key: Any, value: Any, in_library: bool) -> str:
        """Spell a value, unless it is one that differs in each process and says nothing of the experiment."""
        cls = type(value)
        if self._is_reading(value) or (cls is int and 1 << 42 < value < 1 << 48 and not value % 8):
            return "a time or an address"
        if in_library and (cls is uuid.UUID or (cls is int and value > 999 and value == os.getpid())):
            return "of this process"
        if (cls is str and credentials.is_credential(str(key), value)) or (self._lax and key == "training"):
            return "left out"
        if in_library and cls is str:
            return repr(_UUID.sub("", value))
        if cls in SIMPLE:
            return hex(value) if cls is int else repr(value)
        if cls is tuple:
            return repr([self._plain("", each, in_library) for each in value])
        if hasattr(value, "__qualname__"):
            return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
        with debug.suppress(Exception):
            pickler = pickle.Pickler(buffer := io.BytesIO())
            pickler.fast = True  # No memo, so that equal values give equal bytes.
            pickler.dump(value)
            return xxhash.xxh3_128_hexdigest(buffer.getvalue())
        return cls.__qualname__

    def _is_reading(self, value: Any) -> bool:
        """Tell whether a value is what a clock showed while this kernel ran."""
        if type(value) is datetime.datetime and value.year > 2000:
            value = value.timestamp()
        elif type(value) is int and 1 << 60 < value < 1 << 63:
            value /= 1e9
        elif type(value) is not float or value.is_integer():
            return False
        return any(first <= value <= last for first, last in self._spans)


def _own(obj: Any, name: str) -> Any:
    with debug.suppress(AttributeError):
        return object.__getattribute__(obj, "__dict__").get(name)
    return None


def _is_output(file: Any) -> bool:
    with debug.suppress(OSError, ValueError):
        return bool(file.writable() and os.path.isfile(file.fileno()) and file.fileno() > 2)
    return False


def _without_places(value: Any) -> str:
    """Spell code without its file and lines, which change when a cell is moved or run again."""
    if isinstance(value, CodeType):
        counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
        told = value.co_code, value.co_names, value.co_varnames, counts, getattr(value, "co_exceptiontable", b"")
        return f"{told} {_without_places(value.co_consts)}"
    if type(value) is frozenset:
        return repr(sorted(map(_without_places, value)))
    return repr(list(map(_without_places, value)) if type(value) is tuple else value)

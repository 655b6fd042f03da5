"""A digest of every value that the script holds, by the path that reaches it."""

from __future__ import annotations

import pickle
import re
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import xxhash

from rewriter import debug
from rewriter.diagnose import values
from rewriter.diagnose.arrays import as_array
from rewriter.engine.selfcheck.sampling import is_rng
from rewriter.state import fingerprints
from rewriter.state.handler import External, Memory, TypeHandler, Unsavable

if TYPE_CHECKING:
    from rewriter.process import Process

TENSOR, RNG, VALUE = "tensor", "generator", "value"
GLOBAL_RNG = "global generator"
"""The scope of the RNGs that no variable holds."""
State = dict[str, tuple[str, str, str]]
"""`scope|path`: which of the three it is; its digest, or a short value itself; and its library's name for it."""

_CONTAINERS = ("builtins", "collections", "types", "argparse", "array", "functools")
_TABLE = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")


def read_state(process: Process, scopes: dict[str, Any], roots: dict[str, Any]) -> State:
    """`scopes` are the user's frames and modules, and `roots` what an adapter added for a library's loop."""
    with process.state.threads_at_rest():
        return _Reader(process).read(list(_variables(process, scopes, roots)))


def _variables(process: Process, scopes: dict[str, Any], roots: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    frames = [name for name in scopes if name.startswith("@frame")]
    # A restore may change the order of the names, and which of two names reaches an object first must not change.
    for label in (*reversed(frames), *(name for name in scopes if name not in frames)):
        scope, handler = scopes[label], process.handlers.of(scopes[label])
        title = f"{scope.frame.f_code.co_name}()" if label in frames else label.removeprefix("@module ")
        variables = (
            {name: value for name, value in handler.read(scope).items() if isinstance(name, str)} if handler else {}
        )
        yield from ((f"{title}|{name}", variables[name]) for name in sorted(variables))
    yield from ((f"fit|{name}", value) for name, value in sorted(roots.items()) if not name.startswith("@"))


class _Reader:
    """Inside a library's objects only tensors and RNGs count: the rest is full of addresses, ids and times."""

    def __init__(self, process: Process) -> None:
        self._process, self._kind_of = process, process.handlers.of
        self._state: State = {}
        self._seen: dict[int, Any] = {}

    def read(self, variables: list[tuple[str, Any]]) -> State:
        own_names = {id(value): path for path, value in reversed(variables)}
        self._seen = {id(value): value for _, value in variables}
        # Models go first, so that a weight is named after its layer and not after its place in an optimizer.
        for path, value in sorted(variables, key=lambda variable: not self._is_model(variable[1])):
            if own_names[id(value)] == path or self._kind_of(value) is None or as_array(value):
                self._walk(path, value)
        for name, global_state in list(self._process.global_state.items()):
            if global_state.reseed:  # The others are not RNGs, but our own records.
                self._state[f"{GLOBAL_RNG}|{name}"] = (RNG, values.digest(global_state.read()) or "", "")
        return self._state

    def _is_model(self, value: Any) -> bool:
        handler = self._kind_of(value)
        return handler is not None and type(handler).weights is not TypeHandler.weights

    def _walk(self, path: str, value: Any) -> None:
        waiting: deque[tuple[str, Any, str | None]] = deque([(path, value, VALUE)])
        while waiting:
            path, value, counts_as = waiting.popleft()
            with debug.suppress(Unsavable):
                for key, part, part_counts_as in self._visit(path, value, counts_as):
                    if self._kind_of(part) is not None:
                        if id(part) in self._seen:
                            continue
                        self._seen[id(part)] = part
                    elif part_counts_as is None:
                        continue
                    waiting.append((path + _step(value, key), part, part_counts_as))

    def _visit(self, path: str, value: Any, counts_as: str | None) -> Iterator[tuple[Any, Any, str | None]]:
        """Note what the object itself holds, and yield its parts."""
        handler, cls = self._kind_of(value), type(value)
        if (array := as_array(value)) is not None and not values.is_numpy_scalar(value):
            counts_as = RNG if counts_as == RNG else TENSOR
            self._note(path, counts_as, values.digest(value) or "no values", array.name)
            return
        if handler is None:
            self._note(path, counts_as, _plain(value))
            return
        # An iterator may be restored as another of the same effect. What it gives is compared instead.
        if isinstance(handler, External) or (hasattr(cls, "__next__") and not self._process.project.owns_class(cls)):
            return
        if isinstance(handler, Memory):
            self._note(path, TENSOR, handler.digest(value))
            return
        if self._process.project.owns_class(cls):
            counts_as = VALUE
        elif counts_as == RNG or is_rng(value.__class__):
            counts_as = RNG
        elif str(cls.__module__) not in _CONTAINERS and not isinstance(value, type):
            counts_as = None
        if cls in fingerprints.CLASSES:
            whole = _whole(value)
            self._note(path, counts_as, f"{cls.__name__} of {len(value)}" + (f", {whole}" if whole else ""))
            if whole:
                return
        parts = handler.read(value)
        if not parts and counts_as and isinstance(fixed := handler.fixed(value), str):
            self._note(path, counts_as, fixed)
        if handler.ordered:
            for key, part in parts.items():
                # A project's class that extends a library's has that library's private attributes too.
                is_borrowed = isinstance(key, str) and key.startswith("_") and self._extends_library(cls)
                yield key, part, None if is_borrowed else counts_as

    def _extends_library(self, cls: type) -> bool:
        owns = self._process.project.owns_class
        return owns(cls) and any(
            not owns(base) and base.__module__ not in (*_CONTAINERS, "abc") for base in cls.__mro__
        )

    def _note(self, path: str, counts_as: str | None, digest: str | None, label: str = "") -> None:
        if counts_as and digest is not None:
            self._state[_TABLE.sub(r".\1", path)] = (counts_as, digest, label)


def _whole(container: Any) -> str | None:
    """Return one digest for a set, or for a large container of plain data."""
    if isinstance(container, set | frozenset):
        return values.digest(sorted(filter(None, map(values.digest, container))))
    digest = fingerprints.digest_of(container) if len(container) >= fingerprints.SMALLEST else None
    return digest and digest[:16]


def _plain(value: Any) -> str | None:
    value = value.item() if values.is_numpy_scalar(value) else value
    if type(value) in values.SIMPLE or type(value) is tuple:
        words = values.describe(value)
        return f"{words} {values.digest(value)}" if "..." in words or type(value) is tuple or words == "int" else words
    if callable(value):
        return None
    try:
        return xxhash.xxh3_64_hexdigest(pickle.dumps(value))
    except Exception:
        debug.swallowed()
        return None


def _step(holder: Any, key: Any) -> str:
    if isinstance(key, bytes):
        return f".{key.decode()}"
    if isinstance(key, str) and not issubclass(type(holder), dict):
        return f".{key}"
    return f"[{key[1]}]" + ".key" * (key[0] == 0) if isinstance(key, tuple) else f"[{key!r}]"

"""Variables that hold part of an output's name. Set-up gives them new values, and a restore gives back the first."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from rewriter.runtime.outputs.aliases import is_asked_for, shape, translate
from rewriter.runtime.state.instances import attributes
from rewriter.runtime.state.kind import Kind

if TYPE_CHECKING:
    from rewriter.runtime.process import Process

_DEEPEST = 4
_WIDEST = 500
_MOST_HOLDERS = 200
_SHORTEST, _LONGEST = 4, 400
_MOMENTS = ("datetime", "date")
_SETTINGS = ("Namespace", "SimpleNamespace")


class Variable(NamedTuple):
    name: str
    value: Any
    holder: Any
    kind: Kind | None
    key: Any


def text_of(value: Any) -> str | None:
    """Spell a value as it would stand in a path."""
    cls = type(value)
    if cls is str:
        return value if _SHORTEST <= len(value) <= _LONGEST else None
    if cls is int:
        return str(value) if 10**8 < value < 10**40 else None  # A clock's reading.
    if issubclass(cls, PurePath):
        return str(value)
    if cls.__name__ in _MOMENTS:
        return str(value)
    return str(value)[:8] if cls.__name__ == "UUID" else None


def variables(process: Process) -> Iterator[Variable]:
    """List the user's variables that could be a name, and the like in their settings and their own objects."""
    assert process.session
    scopes = process.session.scopes()
    waiting: deque[tuple[str, Any, Kind | None, int]] = deque()
    waiting += ((name, scope, process.kinds.of(scope), 0) for name, scope in scopes.items())
    seen = set(map(id, scopes.values()))
    while waiting:
        name, holder, kind, depth = waiting.popleft()
        parts = kind.read(holder) if kind else _items(holder)
        for key, value in list(parts.items() if kind else islice(parts.items(), _WIDEST)):
            cls = type(value)
            if text_of(value) is not None:
                yield Variable(f"{name}.{key}", value, holder, kind, key)
            elif cls not in process.kinds.plain and depth < _DEEPEST and len(seen) < _MOST_HOLDERS + len(scopes):
                holds_names = issubclass(cls, dict) or cls.__name__ in _SETTINGS or process.project.owns_class(cls)
                if holds_names and id(value) not in seen and not issubclass(cls, type):
                    seen.add(id(value))
                    waiting.append((f"{name}.{key}", value, None, depth + 1))


def in_names(process: Process, names: str) -> dict[str, Any]:
    """Return the variables whose text stands in `names`, the run's outputs."""
    return {variable.name: variable.value for variable in variables(process) if _stands_in(process, variable, names)}


def _stands_in(process: Process, variable: Variable, names: str) -> bool:
    value = variable.value
    if type(value).__name__ not in _MOMENTS:
        return _last_part(str(text_of(value))) in names
    digits = re.sub(r"[-_:.T ]", "", names)
    if not any(value.strftime(form) in digits for form in ("%m%d", "%d%m", "%H%M")):
        return False
    # One that the script never spells out is a stopwatch, and setting it back would spend the time of the pause.
    spelled = re.compile(rf"\b{re.escape(str(variable.key))}(\.strftime|\.isoformat|:%|\}})".encode())
    return any(map(spelled.search, list(process.project.sources.values())))


def give_back(process: Process, first: dict[str, Any], pairs: dict[str, str], folder: str, *, edited: bool) -> None:
    """`pairs` are the paths that have been joined, and `folder` is what relative paths were relative to."""
    found = list(variables(process))
    given = set(os.environ.values())
    stamps, changes = {}, {}
    for variable in found:
        was, now = text_of(first.get(variable.name)), str(text_of(variable.value))
        if was is None or was == now or now in given or type(first[variable.name]) is not type(variable.value):
            continue
        if not edited or (shape(was) == shape(now) and not is_asked_for(_last_part(now))):
            changes[variable.name] = first[variable.name]
            if len(now) > _SHORTEST + 1:
                stamps[now] = was
    for variable in found:
        value = changes.get(variable.name, variable.value)
        if variable.name not in changes and isinstance(value, (str, PurePath)) and str(value) not in given:
            text = _renamed(str(value), stamps, pairs, folder)
            value = value if text == str(value) else type(value)(text)
        if value is variable.value:
            continue
        if variable.kind:
            variable.kind.write(variable.holder, {**variable.kind.read(variable.holder), variable.key: value})
        else:
            dict.__setitem__(_items(variable.holder), variable.key, value)


def _items(holder: Any) -> dict[Any, Any]:
    return holder if issubclass(type(holder), dict) else attributes(holder)


def _last_part(text: str) -> str:
    last = os.path.basename(text.rstrip("/" + os.sep))
    return last if len(last) >= _SHORTEST else text if len(text) >= _SHORTEST else "\n"


def _renamed(text: str, stamps: dict[str, str], pairs: dict[str, str], folder: str) -> str:
    """Mend a name that was built from a new one, such as that of a file which is yet to be written."""
    for now in sorted(stamps, key=len, reverse=True):
        if now in text:
            return text.replace(now, stamps[now])
    if "\0" in text or not any(os.path.basename(new) in text for new in pairs):
        return text
    path = os.path.realpath(os.path.join(folder, text)) if os.path.isabs(text) else os.path.join(folder, text)
    first = translate(os.path.normpath(path), pairs)
    if first == os.path.normpath(path) or (not os.path.isabs(text) and translate(folder, pairs) != folder):
        return text
    return (first if os.path.isabs(text) else os.path.relpath(first, folder)) + text[len(text.rstrip("/")) :]

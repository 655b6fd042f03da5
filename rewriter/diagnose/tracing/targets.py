"""Finding what a dotted name means, and putting a wrapper wherever the script could reach it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.patching.patcher import Patcher

Function = Callable[..., Any]


def resolve(name: str, modules: dict[str, ModuleType]) -> tuple[Any, str] | None:
    """Return the holder of the name's last part, and that part, or None if it is not there yet. It imports nothing."""
    *path, last = name.split(".")
    for length in range(len(path), 0, -1):
        module = ".".join(path[:length])
        if (owner := modules.get(module) or sys.modules.get(module)) is not None:
            try:
                for part in path[length:]:
                    owner = getattr(owner, part)
                getattr(owner, last)
            except AttributeError:
                debug.swallowed()
                return None
            return owner, last
    return None


def holder_of(function: Any) -> tuple[Any, str]:
    """Return where a function, method or class is defined."""
    if isinstance(function, type):
        return function, "__init__"
    if inspect.ismethod(function):
        return function.__self__, function.__name__
    module = getattr(function, "__module__", None)
    for attribute in ("__qualname__", "__name__"):
        found = resolve(f"{module}.{getattr(function, attribute, '')}", {})
        if found and getattr(*found) is function:
            return found
    raise DetrainError(f"cannot tell where {function!r} is defined; give its dotted name, as in module.Class.method")


class Patches:
    def __init__(self) -> None:
        self._patcher = Patcher()
        self._originals: dict[int, tuple[Function, Function]] = {}

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        """Replace a function or a method of any sort by `make(function)`. A class stands for its `__init__`."""
        if isinstance(getattr(owner, name), type):
            owner, name = getattr(owner, name), "__init__"
        found = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
        replacement: Any
        if isinstance(found, staticmethod | classmethod):
            replacement = type(found)(make(found.__func__))
        elif isinstance(found, property) and found.fget:
            replacement = found.getter(make(found.fget))
        elif not callable(found):
            raise DetrainError(
                f"{name} is a {type(found).__name__}, which cannot be called; name a function or a method"
            )
        elif isinstance(owner, type) and not hasattr(type(found), "__get__"):
            replacement = staticmethod(make(found))  # A function in its place would be given the instance.
        else:
            replacement = make(found)
        try:
            self._patcher.set(owner, name, replacement)
        except (TypeError, AttributeError):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise DetrainError(
                f"{label}.{name} is built in and cannot be replaced; watch a function that calls it"
            ) from None
        if isinstance(owner, ModuleType):
            self._originals[id(replacement)] = (replacement, found)
            for namespace, alias, value in _names_in_modules():
                if value is found:  # as after `from x import f`
                    namespace[alias] = replacement

    def undo(self, *namespaces: dict[str, Any]) -> None:
        """Put everything back, also under the names that were imported meanwhile, in modules and in these."""
        self._patcher.undo()
        if self._originals:
            for namespace, alias, value in _names_in_modules(*namespaces):
                while id(value) in self._originals:
                    value = namespace[alias] = self._originals[id(value)][1]
        self._originals.clear()


def _names_in_modules(*others: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    namespaces = list(others)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != "rewriter":
            with debug.suppress(AttributeError):
                namespaces.append(
                    object.__getattribute__(module, "__dict__")
                )  # A lazy module loads on any other access.
    for namespace in namespaces:
        for alias, value in list(namespace.items()):
            yield namespace, alias, value

"""Finding what a dotted name means, and putting a wrapper wherever the script could reach it."""

import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.patching.patcher import Patcher

Function = Callable[..., Any]
Namespaces = Sequence[dict[str, Any]]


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


def wrap(patcher: Patcher, owner: Any, name: str, make: Callable[[Function], Function], namespaces: Namespaces) -> None:
    """Replace a function or a method of any sort by `make(function)`. A class stands for its `__init__`.

    Other names for a function, as after `from x import f`, follow it: in all modules, and in `namespaces`.
    """
    if isinstance(getattr(owner, name), type):
        owner, name = getattr(owner, name), "__init__"
    found = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
    replacement: Any
    if isinstance(found, staticmethod | classmethod):
        replacement = type(found)(make(found.__func__))
    elif isinstance(found, property) and found.fget:
        replacement = found.getter(make(found.fget))
    elif not callable(found):
        raise DetrainError(f"{name} is a {type(found).__name__}, which cannot be called; name a function or a method")
    elif isinstance(owner, type) and not hasattr(type(found), "__get__"):
        replacement = staticmethod(make(found))  # A function in its place would be given the instance.
    else:
        replacement = make(found)
    try:
        patcher.set(owner, name, replacement)
    except (TypeError, AttributeError):
        label = getattr(owner, "__name__", type(owner).__name__)
        raise DetrainError(
            f"{label}.{name} is built in and cannot be replaced; watch a function that calls it"
        ) from None
    if isinstance(owner, ModuleType):
        _rebind(found, replacement, namespaces)
        patcher.on_undo(lambda: _rebind(replacement, found, namespaces))  # Also the names imported meanwhile.


def _rebind(old: object, new: object, others: Namespaces) -> None:
    namespaces = list(others)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != "rewriter":
            with debug.suppress(AttributeError):  # A lazy module loads on any other kind of access.
                namespaces.append(object.__getattribute__(module, "__dict__"))
    for namespace in namespaces:
        for alias, value in list(namespace.items()):
            if value is old:
                namespace[alias] = new

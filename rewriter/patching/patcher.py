"""Everything that we patch goes through here, so that it can be undone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rewriter.patching.features import REMEDY, Moved, installing

__all__ = ["Moved", "Patcher", "require", "require_call"]

_ABSENT = object()


def require(owner: object, *names: str) -> None:
    """Guard a reach into a library's private parts."""
    for name in names:
        if not hasattr(owner, name):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise Moved(f"this release has no `{label}.{name}`; {REMEDY}")


def require_call(function: Callable[..., Any], *args: object, **kwargs: object) -> None:
    """Guard a call of a library's private function that we make outside a wrapper. The function is not run."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise Moved(f"`{function.__qualname__}` takes other arguments in this release; {REMEDY}") from None


class Patcher:
    """A patch that is made while a feature is being installed belongs to that feature, and goes when it goes."""

    def __init__(self) -> None:
        self._applied: list[tuple[object, str, object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a module, class or instance."""
        patch = (owner, name, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)
        self._applied.append(patch)
        if feature := installing.get():
            feature.undo.append(functools.partial(self._take_back, patch, value))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Make calls of a function or plain method go to `wrapper(original, *args, **kwargs)`."""
        require(owner, name)
        original = getattr(owner, name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        feature = installing.get()
        self.set(owner, name, functools.wraps(original)(feature.guard(original, wrapper) if feature else patched))

    def undo(self) -> None:
        while self._applied:
            _put_back(*self._applied.pop())

    def _take_back(self, patch: tuple[object, str, object], value: object) -> None:
        owner, name, _ = patch
        if vars(owner).get(name) is value:  # Otherwise a later patch lies over it, and must stay.
            self._applied = [other for other in self._applied if other is not patch]
            _put_back(*patch)


def _put_back(owner: object, name: str, before: object) -> None:
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)

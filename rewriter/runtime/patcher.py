"""Everything that we patch goes through here, so that it can be undone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rewriter.errors import DetrainError

_ABSENT = object()


class Moved(DetrainError):
    """A library no longer has a part that an adapter relies on."""


def require(owner: object, *names: str) -> None:
    """Guard a reach into a library's private parts."""
    for name in names:
        if not hasattr(owner, name):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise Moved(f"this release has no `{label}.{name}`; upgrade detrain-rewrite, or use an older release")


class Patcher:
    def __init__(self) -> None:
        self._applied: list[tuple[object, str, object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a module, class or instance."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self._applied.append((owner, name, before))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Make calls of a function or plain method go to `wrapper(original, *args, **kwargs)`."""
        require(owner, name)
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(owner, name, patched)

    def undo(self) -> None:
        while self._applied:
            owner, name, before = self._applied.pop()
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

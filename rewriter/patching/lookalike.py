"""A wrapper for a function that libraries know by looking it up in their tables."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any


class Lookalike:
    """Sends calls to `wrapper(original, ...)`, and as a key is equal to the original."""

    def __init__(self, module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
        self._original, self._wrapper, self._name = getattr(module, name), wrapper, name
        functools.update_wrapper(self, self._original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return self._name  # Pickle then finds it by its module and this name, as it would the original.

    def __repr__(self) -> str:
        return repr(self._original)

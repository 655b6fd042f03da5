"""A replacement for a module's function that libraries and pickle take for the function itself."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any


class StandIn:
    """Sends calls to `wrapper(original, ...)`, or straight to the original while there is no wrapper.

    It is equal to the original, so a library finds it in its tables (`os.supports_fd`, Numba's overloads). It is
    pickled by name. Like a built-in function, it does not become a method when a class holds it.
    """

    __name__: str

    def __init__(self, module: str, name: str, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self.__name__ = module, name  # `os.rename` says that it is from `posix`.
        self._original = original
        self._wrapper: Callable[..., Any] | None = None

    def redirect(self, wrapper: Callable[..., Any] | None) -> None:
        self._wrapper = wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wrapper = self._wrapper
        if wrapper is None:
            return self._original(*args, **kwargs)
        return wrapper(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __copy__(self) -> StandIn:
        return self

    def __deepcopy__(self, memo: object) -> StandIn:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        if getattr(sys.modules.get(self.__module__), self.__name__, None) is self:
            return str(self.__name__)
        import pkgutil  # Pickle refuses a name that now means another object.

        return pkgutil.resolve_name, (f"{self.__module__}:{self.__name__}",)

    def __repr__(self) -> str:
        return repr(self._original)

"""Read an array of any library, through that library's probes. Whoever has an array has imported its library."""

import functools
from collections.abc import Callable
from typing import Any

from rewriter import debug
from rewriter.adapters._probing import WITH_ARRAYS, Array
from rewriter.process.adapters import probes


def as_array(value: Any) -> Array | None:
    reader = _reader_for(type(value))  # type: ignore[arg-type]
    return reader(value) if reader else None


@functools.lru_cache(maxsize=4096)
def _reader_for(cls: type) -> Callable[[Any], Array] | None:
    for base in cls.__mro__:
        if library := WITH_ARRAYS.get(str(base.__module__).partition(".")[0]):
            with debug.suppress(ImportError):  # The user's own module has that name.
                if base.__name__ in (found := probes(library)).ARRAY_CLASSES:
                    return found.as_array  # type: ignore[no-any-return]
    return None

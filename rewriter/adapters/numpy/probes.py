"""How `trace` and `verify` read NumPy's arrays."""

from typing import Any

import numpy as np

from rewriter.adapters._probing import Array

ARRAY_CLASSES = ("ndarray", "generic")


def as_array(value: Any) -> Array:
    return Array(str(value.dtype), tuple(value.shape), lambda: bytes_of(value))


def bytes_of(value: Any) -> Any:
    array = np.ascontiguousarray(value)
    if array.dtype.hasobject:  # Its bytes are addresses.
        return repr([item if isinstance(item, str | bytes | int | float) else None for item in array.flat]).encode()
    return array.reshape(-1).view(np.uint8)

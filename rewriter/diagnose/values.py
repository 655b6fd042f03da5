"""A few words and a digest for any value, without running any of its code."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import xxhash

from rewriter import debug
from rewriter.diagnose.arrays import as_array

SIMPLE = (type(None), bool, int, float, complex, str, bytes, range)
_DEEPEST = 4
_MOST_SHOWN = 4
_MOST_HASHED = 10_000


def describe(value: Any, depth: int = 0) -> str:
    """Return `float32[8, 3]` for a tensor, a literal for what is short, and a class's name for the rest."""
    if (array := as_array(value)) is not None:
        return f"{array.dtype}[{', '.join('?' if size is None else str(size) for size in array.shape)}]"
    if type(value) in SIMPLE and not (type(value) is int and value.bit_length() > 256):
        text = repr(value[:80] if type(value) in (str, bytes) else value)
        return text if len(text) <= 60 else f"{text[:57]}..."
    items = _items(value) if depth < 2 else None
    if items is None:
        return value.__name__ if isinstance(value, type) else type(value).__name__
    first = list(itertools.islice(items, _MOST_SHOWN + 1))
    shown = [("" if key is None else f"{key}: ") + describe(item, depth + 1) for key, item in first[:_MOST_SHOWN]]
    inside = ", ".join(shown + ["..."] * (len(first) > _MOST_SHOWN))
    return f"[{inside}]" if isinstance(value, list) else f"({inside})" if isinstance(value, tuple) else f"{{{inside}}}"


def digest(value: Any) -> str | None:
    """Return a digest of the tensors and plain values in it, or None if it has none that can be read."""
    state = xxhash.xxh3_64()
    return state.hexdigest() if _feed(state, value, 0) else None


def has_tensor(value: Any, depth: int = 0) -> bool:
    """NumPy's scalars do not count, since scripts use them as they do Python's."""
    if as_array(value) is not None:
        return not is_numpy_scalar(value)
    items = _items(value) if depth < _DEEPEST else None
    return any(has_tensor(item, depth + 1) for _, item in itertools.islice(items or (), 100))


def is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and any(base.__name__ == "generic" for base in type(value).__mro__)


def _items(value: Any) -> Iterator[tuple[str | None, Any]] | None:
    for base in (list, tuple):
        if issubclass(type(value), base):
            return ((None, item) for item in base.__iter__(value))
    if issubclass(type(value), dict):
        return ((key if type(key) is str else describe(key, 2), item) for key, item in dict.items(value))
    if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__"):
        return (pair for pair in vars(value).items())
    return None


def _feed(state: xxhash.xxh3_64, value: Any, depth: int) -> bool:
    if (array := as_array(value)) is not None:
        try:
            content = array.content()
        except Exception:  # It has no values: it is symbolic, lazy, or on the meta device.
            debug.swallowed()
            return False
        state.update(repr(array[:2]).encode())
        state.update(content)
        return True
    if type(value) in SIMPLE:
        state.update((hex(value) if type(value) is int else ascii(value)).encode() + b"\0")
        return value is not None
    items, found = _items(value) if depth < _DEEPEST else None, False
    state.update(b"[")
    for key, item in itertools.islice(items or (), _MOST_HASHED):
        state.update(ascii(key).encode())
        found |= _feed(state, item, depth + 1)
    state.update(b"]")
    return found

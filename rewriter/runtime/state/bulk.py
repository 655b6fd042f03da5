"""Large containers of plain data, which are fingerprinted whole instead of being walked item by item."""

from __future__ import annotations

import itertools
import marshal
from collections import deque
from typing import Any

import xxhash

SMALLEST = 512
CLASSES = frozenset({list, tuple, dict, set, frozenset, deque})
_SLICE = 4096


class Seal:
    """A container's fingerprint. If its items are immutable, a shallow copy makes later comparisons quick."""

    __slots__ = ("copy", "digest")

    def __init__(self, digest: str, copy: Any) -> None:
        self.digest, self.copy = digest, copy

    def holds(self, container: Any) -> bool:
        if self.copy is None:
            return digest_of(container) == self.digest
        try:
            return bool(container == self.copy) and (type(container) is not dict or list(container) == list(self.copy))
        except Exception:  # An array that was put in since refuses to be compared.
            return False


def seal(container: Any) -> Seal | None:
    """Return a fingerprint, or None if the container holds anything but plain data."""
    digest = digest_of(container)
    return Seal(digest, shallow_copy(container) if _is_hashable(container) else None) if digest else None


def is_immutable_inside(container: Any) -> bool:
    """Tell whether a shallow copy is a complete one."""
    return _is_hashable(container) and digest_of(container) is not None


def shallow_copy(container: Any) -> Any:
    return container if type(container) in (tuple, frozenset) else container.copy()


def digest_of(container: Any) -> str | None:
    # marshal refuses every instance of a user's class, at the speed of C. Its version 2 does not depend on
    # reference counts or on which strings are interned, so equal data gives equal bytes.
    items = iter(container.items() if type(container) is dict else container)
    digest = xxhash.xxh3_128()
    try:
        while piece := list(itertools.islice(items, _SLICE)):
            digest.update(marshal.dumps(piece, 2))
    except ValueError:
        return None
    return digest.hexdigest()


def _is_hashable(container: Any) -> bool:
    try:
        hash(tuple(container.values() if type(container) is dict else container))
    except Exception:
        return False
    return True

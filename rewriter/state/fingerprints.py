"""Large containers of plain data, which are fingerprinted whole instead of being walked item by item."""

from __future__ import annotations

import itertools
import marshal
import operator
from collections import deque
from collections.abc import Iterable
from typing import Any

import xxhash

from rewriter import debug

SMALLEST = 512
CLASSES = frozenset({list, tuple, dict, set, frozenset, deque})
_SLICE = 4096


class Fingerprint:
    """A container's fingerprint. If its items are immutable, a list of them makes later comparisons quick."""

    __slots__ = ("digest", "items")

    def __init__(self, digest: str, items: list[Any] | None) -> None:
        self.digest, self.items = digest, items

    def matches(self, container: Any) -> bool:
        if self.items is not None:
            if len(container) * (2 if type(container) is dict else 1) != len(self.items):
                return False
            # By identity, since `==` would take 0 for 0.0 or False, and overlook the order of a set or a dictionary.
            if all(map(operator.is_, _items(container), self.items)):
                return True
        return digest_of(container) == self.digest


def _items(container: Any) -> Iterable[Any]:
    return itertools.chain(container, container.values()) if type(container) is dict else container


def take(container: Any) -> Fingerprint | None:
    """Return a fingerprint, or None if the container holds anything but plain data."""
    container = _steady(container)
    digest = _digest(container)
    return Fingerprint(digest, list(_items(container)) if _is_hashable(container) else None) if digest else None


def begins_immutable(container: Any) -> bool:
    """Tell from the first few items whether `take` may find that all are immutable."""
    if type(container) not in (list, tuple):
        container = tuple(container.values() if type(container) is dict else container)
    return is_immutable_inside(container[:16])


def is_immutable_inside(container: Any) -> bool:
    """Tell whether this shallow copy is a complete one."""
    return _is_hashable(container) and _digest(container) is not None


def _steady(container: Any) -> Any:
    """Return the items as they are now, taken in one step so that no other thread can change them meanwhile."""
    return container.copy() if type(container) is dict else tuple(container)


def digest_of(container: Any) -> str | None:
    return _digest(_steady(container))


def _digest(container: Any) -> str | None:
    # marshal refuses every instance of a user's class, at the speed of C. Its version 2 does not depend on
    # reference counts or on which strings are interned, so equal data gives equal bytes.
    items = iter(container.items() if type(container) is dict else container)
    digest = xxhash.xxh3_128()
    try:
        while piece := list(itertools.islice(items, _SLICE)):
            digest.update(marshal.dumps(piece, 2))
    except ValueError:
        debug.swallowed()
        return None
    return digest.hexdigest()


def _is_hashable(container: Any) -> bool:
    try:
        hash(tuple(container.values() if type(container) is dict else container))
    except Exception:
        debug.swallowed()
        return False
    return True

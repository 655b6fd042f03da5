"""The position of an `itertools.cycle`, which has no pickle from Python 3.14 on."""

from __future__ import annotations

import ctypes
import gc
import itertools
import sys
from typing import Any

from rewriter.cpython import switch

_WORD = ctypes.sizeof(ctypes.c_void_p)


def read(cycle: Any) -> tuple[Any, list[Any], int]:
    """Return the source, the cycle's own list of what that gave, and the index in the list.

    Until the source has ended the index is -1. From then on the source is None.
    """
    *source, seen = (each for each in gc.get_referents(cycle) if each is not type(cycle))
    return source[0] if source else None, seen, _index(cycle).value


def write(cycle: Any, seen: list[Any], index: int) -> None:
    source, own, _ = read(cycle)
    if not (0 if source is None else -1) <= index < max(len(seen), 1):  # The interpreter does not check it.
        raise ValueError("a cycle's index lies outside its items")
    own[:] = seen
    _index(cycle).value = index


def _index(cycle: Any) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(id(cycle) + object.__basicsize__ + 2 * _WORD)


def _self_test() -> bool:
    if sys.version_info < (3, 14):
        return False
    cycle = itertools.cycle(source := iter("abc"))
    next(cycle)
    during = read(cycle) == (source, ["a"], -1)
    list(itertools.islice(cycle, 4))
    if not during or read(cycle) != (None, ["a", "b", "c"], 2):
        return False
    write(cycle := itertools.cycle(()), ["x", "y"], 1)
    return list(itertools.islice(cycle, 3)) == ["y", "x", "y"]


available = switch.after_self_test(_self_test)

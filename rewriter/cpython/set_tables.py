"""Read and fill a set's hash table as it lies, since a set's order and what `pop` gives depend on its history."""

from __future__ import annotations

import ctypes
import functools
from itertools import chain
from operator import attrgetter
from typing import Any

from rewriter.cpython import switch
from rewriter.cpython.views import view_memory

Table = tuple[int, bytes, bytes]
"""The slot at which `pop` goes on, a flag for each slot that is taken, and each slot's hash."""

_WORD = ctypes.sizeof(ctypes.c_void_p)
_SIGNED: Any = "n"
_DELETED = -1
"""The hash in a slot whose member was removed."""


class _Header(ctypes.Structure):
    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")]


def _header(obj: Any) -> _Header:
    return _Header.from_address(id(obj) + object.__basicsize__)


def _table(header: _Header) -> Any:
    """Return the slots as pairs of words: a member's address, and its hash."""
    return view_memory(header.table, 2 * _WORD * (header.mask + 1)).cast(_SIGNED)


def _members_and_table(obj: Any) -> tuple[list[Any], Any]:
    """Read both in one call that runs no bytecode. Between two calls another thread could grow or free the table."""
    header = [_header(obj)]
    bytes_at = _function("PyBytes_FromStringAndSize", ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)
    lengths = map((1).__add__, map(attrgetter("mask"), header))
    copies = map(bytes_at, map(attrgetter("table"), header), map((2 * _WORD).__mul__, lengths))
    both: list[Any] = list(chain(map(list, map(set.__iter__, [obj])), copies))
    return both[0], memoryview(both[1]).cast(_SIGNED)


def read(obj: Any) -> tuple[list[Any], Table | None]:
    """Return a set's members in order, and its table unless that is empty or not available."""
    if not (available() and _header(obj).fill):
        return list(set.__iter__(obj)), None
    members, table = _members_and_table(obj)
    return members, (_header(obj).finger, bytes(map(bool, table[::2])), table[1::2].tobytes())


def fill(obj: Any, members: list[Any], saved: Table) -> bool:
    """Fill an empty set. Refuse if a hash is not what it was, as for objects that are hashed by their address."""
    if not available():
        return False
    finger, taken, packed = saved
    hashes = memoryview(packed).cast(_SIGNED)
    live = [index for index, used in enumerate(taken) if used and hashes[index] != _DELETED]
    if list(map(hash, members)) != [hashes[index] for index in live]:
        return False
    header = _header(obj)
    if len(taken) > header.mask + 1:
        address = _function("PyMem_Calloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(len(taken), 2 * _WORD)
        if not address:
            raise MemoryError
        header.table, header.mask = address, len(taken) - 1
    table = _table(header)
    for index, used in enumerate(taken):
        if used:
            table[2 * index], table[2 * index + 1] = _tombstone, hashes[index]
    for index, member in zip(live, members, strict=True):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(member))
        table[2 * index] = id(member)
    header.fill, header.used, header.finger = sum(taken), len(live), finger
    return True


def _self_test() -> bool:
    global _tombstone
    sample = {1, 2, 5}
    sample.remove(2)
    header = _header(sample)
    inside = id(sample) + object.__basicsize__ + ctypes.sizeof(header)
    if (header.fill, header.used, header.mask, header.table) != (3, 2, 7, inside):
        return False
    table = _table(header)
    _tombstone = table[4]
    return (table[2], table[5], table[11]) == (id(1), _DELETED, 5)


@functools.cache
def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_tombstone = 0
"""The address that marks a removed member."""
available = switch.after_self_test(_self_test)

"""A set's order, and what `pop` gives, depend on the history of its hash table. So the table is saved as it lies.

The layout is proved at import. Where it is not as expected, sets come back with the same members in another order.
"""

from __future__ import annotations

import ctypes
from itertools import chain
from operator import attrgetter
from typing import Any

from rewriter.cpython import slots
from rewriter.state.handler import Parts, Recipe, TypeHandler, view_memory
from rewriter.state.instances import blank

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
    lengths = map((1).__add__, map(attrgetter("mask"), header))
    copies = map(_bytes_at, map(attrgetter("table"), header), map((2 * _WORD).__mul__, lengths))
    both: list[Any] = list(chain(map(list, map(set.__iter__, [obj])), copies))
    return both[0], memoryview(both[1]).cast(_SIGNED)


def _lay_out(obj: Any, members: list[Any], finger: int, taken: bytes, packed: bytes) -> bool:
    """Fill an empty set. Refuse if a hash is not what it was, as for objects that are hashed by their address."""
    hashes = memoryview(packed).cast(_SIGNED)
    live = [index for index, used in enumerate(taken) if used and hashes[index] != _DELETED]
    if list(map(hash, members)) != [hashes[index] for index in live]:
        return False
    header = _header(obj)
    if len(taken) > header.mask + 1:
        address = _calloc(len(taken), 2 * _WORD)
        if not address:
            raise MemoryError
        header.table, header.mask = address, len(taken) - 1
    table = _table(header)
    for index, used in enumerate(taken):
        if used:
            table[2 * index], table[2 * index + 1] = _TOMBSTONE, hashes[index]
    for index, member in zip(live, members, strict=True):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(member))
        table[2 * index] = id(member)
    header.fill, header.used, header.finger = sum(taken), len(live), finger
    return True


def _find_tombstone() -> int:
    """Return the address that marks a removed member, or 0 if sets are not laid out as we think."""
    sample = {1, 2, 5}
    sample.remove(2)
    header = _header(sample)
    inside = id(sample) + object.__basicsize__ + ctypes.sizeof(header)
    if (header.fill, header.used, header.mask, header.table) != (3, 2, 7, inside):
        return 0
    table = _table(header)
    return int(table[4]) if (table[2], table[5], table[11]) == (id(1), _DELETED, 5) else 0


_TOMBSTONE = _find_tombstone() if slots.AVAILABLE else 0
_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_Calloc", ctypes.pythonapi))
_bytes_at: Any = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class Set(TypeHandler):
    ordered = False

    def read(self, obj: Any) -> Parts:
        if not (_TOMBSTONE and _header(obj).fill):
            return dict(enumerate(set.__iter__(obj)))
        members, table = _members_and_table(obj)
        layout = (_header(obj).finger, bytes(map(bool, table[::2])), table[1::2].tobytes())
        return {**dict(enumerate(members)), "@table": layout}

    def write(self, obj: Any, parts: Parts) -> None:
        members = [parts[index] for index in range(len(parts)) if index in parts]
        set.clear(obj)
        if not (_TOMBSTONE and "@table" in parts and _lay_out(obj, members, *parts["@table"])):
            set.update(obj, members)

    def recipe(self, obj: Any) -> Recipe:
        return blank, (type(obj),)

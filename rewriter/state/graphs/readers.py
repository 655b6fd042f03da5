"""Read the parts of many objects of one class at once. `map` and `chain` keep the work for each part in C."""

from __future__ import annotations

import gc
import marshal
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, compress, repeat
from types import GetSetDescriptorType, MemberDescriptorType, SimpleNamespace
from typing import Any

import xxhash

from rewriter import debug
from rewriter.state.builtin import containers
from rewriter.state.builtin.instances import INSTANCE, attributes, slots_of
from rewriter.state.builtin.pickled import OwnPickle
from rewriter.state.handler import TypeHandler
from rewriter.state.registry import HandlerRegistry

ROW = 8
"""So many objects share a hash, and are saved together if one of them changes."""

_SIMPLE = frozenset({type(None), bool, int, float, complex, str, bytes})
_FROZEN = (tuple, frozenset)
_NOT = bytes([1, 0]).ljust(256)
UNSET = object()
"""Stands for a slot that holds nothing."""


def _is_value(obj: Any, depth: int = 4) -> bool:
    """Tell whether an object is so simple that `marshal` says all about it, and its identity counts for nothing."""
    if type(obj) not in _FROZEN:
        return type(obj) in _SIMPLE
    return _SIMPLE.issuperset(map(type, obj)) or (depth > 0 and all(map(_is_value, obj, repeat(depth - 1))))


class Column:
    """The parts of many objects, end to end. Those that are more than values are `held`, and stand as their ids."""

    __slots__ = ("held", "is_flat", "is_local", "mask", "sizes", "values")

    def __init__(self, sizes: list[int], values: list[Any]) -> None:
        self.sizes, self.values, self.mask = sizes, values, b""
        self.held: list[Any] = []
        self.is_local = False
        """Another process may have other values here, although its objects are as good."""
        self.is_flat = _SIMPLE.issuperset(map(type, values))
        if self.is_flat:
            return
        self.mask = bytes(map(_SIMPLE.__contains__, map(type, values))).translate(_NOT)
        self.held = list(compress(values, self.mask))
        classes = set(map(type, self.held))
        if classes == {tuple} and _SIMPLE.issuperset(map(type, chain.from_iterable(self.held))):
            self.mask, self.held = b"", []
        elif not classes.isdisjoint(_FROZEN):
            self.mask = bytes(map(_is_value, values)).translate(_NOT)
            self.held = list(compress(values, self.mask))
        if self.held:
            self.fill(map(id, self.held))
        else:
            self.mask = b""

    def fill(self, tokens: Iterable[Any]) -> None:
        """Put these in the places of the held objects."""
        deque(map(self.values.__setitem__, compress(range(len(self.mask)), self.mask), tokens), 0)


def row_hashes(columns: list[Column], count: int) -> bytes:
    """Return 8 bytes for each row of `count` objects. They hold addresses, so they are of no use to another process."""
    rows = list(map(slice, range(0, count, ROW), range(ROW, count + ROW, ROW)))
    fields: list[Iterable[Any]] = []
    spans: list[slice] = []
    sizes = None
    for column in columns:
        if column.sizes is not sizes:
            sizes = column.sizes
            starts: list[int | None] = list(accumulate(sizes, initial=0))[:-1:ROW]  # type: ignore[assignment]
            spans = list(map(slice, starts, [*starts[1:], None]))
            fields.append(map(sizes.__getitem__, rows))
        fields.append(map(column.values.__getitem__, spans))
        # Without its zeros at the end, a row's mask does not depend on whether other rows have one.
        fields.append(map(bytes.rstrip, map(column.mask.__getitem__, spans), repeat(b"\0")))
    # Version 2 of `marshal` does not depend on reference counts, nor on which strings are interned.
    return b"".join(map(xxhash.xxh3_64_digest, map(marshal.dumps, zip(*fields, strict=True), repeat(2))))


def _are_flat(containers: Sequence[Any]) -> bool:
    """Tell whether these lists or dictionaries hold nothing but numbers, strings and the like."""
    return _SIMPLE.issuperset(map(type, gc.get_referents(*containers)))


def flat_hashes(containers: Sequence[Any]) -> bytes:
    """Do as `row_hashes` does, in half the time, for containers that were flat. A row that is not has changed."""
    rows: list[Any] = [containers[start : start + ROW] for start in range(0, len(containers), ROW)]
    if not _are_flat(containers):
        rows = [row if _are_flat(row) else None for row in rows]
    return b"".join(map(xxhash.xxh3_64_digest, map(marshal.dumps, rows, repeat(2))))


def _items(holders: Sequence[Any]) -> list[Column]:
    return [Column(list(map(len, holders)), list(chain.from_iterable(holders)))]


def _keys_and_values(tables: Sequence[Any]) -> list[Column]:
    (keys,) = _items(tables)
    return [keys, Column(keys.sizes, list(chain.from_iterable(map(dict.values, tables))))]


class Reader:
    """How to read objects of one class. `accepts`, if given, tells which of them may be members."""

    def __init__(
        self,
        columns: Callable[[Sequence[Any]], list[Column]],
        handler_of: Callable[[Any], Any],
        accepts: Callable[[Any], bool] | None = None,
    ) -> None:
        self.columns, self.handler_of, self.accepts = columns, handler_of, accepts


def for_class(cls: type, handlers: HandlerRegistry) -> Reader | None:
    """Return the reader for the objects of a class, or None if they need nodes."""
    if cls in handlers.in_bulk:
        read, accepts = handlers.in_bulk[cls]
        return Reader(lambda objects: _items(list(map(read, objects))), handlers.of, accepts)
    handler = handlers.of_class(cls)
    if not isinstance(handler, TypeHandler):
        return None

    def one_by_one(objects: Sequence[Any]) -> list[Column]:
        return _keys_and_values(list(map(handler.read, objects)))

    def sets(objects: Sequence[Any]) -> list[Column]:
        tables = one_by_one(objects)
        for column in tables:
            column.is_local = True  # A set's order follows the seed of `hash`.
        return [*tables, Column([1] * len(objects), list(map(frozenset, objects)))]

    if handler is INSTANCE or (isinstance(handler, OwnPickle) and _pickles_attributes(cls)):
        return Reader(_instances(cls), lambda _: INSTANCE)
    if isinstance(handler, OwnPickle):
        return Reader(_instances(cls), lambda _: handler, lambda obj: not handler.needs_pickle(obj))
    if cls is set:  # The order of a set of objects is another in each process.
        return Reader(sets, lambda _: handler, lambda obj: all(map(_is_value, tuple(obj))))
    if cls is tuple:  # A short one of plain values has no handler, and no identity.
        return Reader(_items, lambda _: handler, lambda obj: any(map(handlers.of, obj)) or bool(handlers.of(obj)))
    if cls in (list, deque, dict):
        return Reader(_keys_and_values if cls is dict else _items, lambda _: handler)
    if handler is containers.DERIVED[tuple] and not cls.__dictoffset__:
        return Reader(lambda objects: _items(list(map(tuple, map(tuple.__iter__, objects)))), lambda _: handler)
    if handler in containers.DERIVED.values() and handler.ordered and not handler.frozen:
        return Reader(one_by_one, lambda _: handler)
    return None


def _pickles_attributes(cls: type) -> bool:
    """Tell whether the class's own pickle is known to hold just its attributes."""
    return cls is SimpleNamespace or getattr(getattr(cls, "__getstate__", None), "__module__", None) == "dataclasses"


def _instances(cls: type) -> Callable[[Sequence[Any]], list[Column]]:
    """Read what `Instance.read` does, but for the class."""
    own = next((vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base)), None)
    table_of = own.__get__ if type(own) in (GetSetDescriptorType, MemberDescriptorType) else attributes  # type: ignore[union-attr]
    slots = list(slots_of(cls).values())

    def columns(objects: Sequence[Any]) -> list[Column]:
        found = _keys_and_values(list(map(table_of, objects))) if own or not slots else []
        ones = [1] * len(objects) if slots else []
        return found + [Column(ones, _slot(slot, objects)) for slot in slots]

    return columns


def _slot(slot: Any, objects: Sequence[Any]) -> list[Any]:
    with debug.suppress(AttributeError):
        return list(map(slot.__get__, objects))
    values = []
    for obj in objects:
        try:
            values.append(slot.__get__(obj))
        except AttributeError:
            debug.swallowed()
            values.append(UNSET)
    return values

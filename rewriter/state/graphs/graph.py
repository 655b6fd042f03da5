"""A graph's members as they were at a baseline, and which of them have changed since."""

from __future__ import annotations

import marshal
import operator
import sys
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, compress, count, repeat
from typing import Any

import xxhash

from rewriter import debug
from rewriter.state.graphs.readers import ROW, Column, Reader, flat_hashes, row_hashes
from rewriter.state.handler import TypeHandler

PIECE = 1024
"""A container is taken in pieces of so many items. A piece and the members first found from it are a *block*."""

ALONE = max(map(sys.getrefcount, [[]]))
"""The count that `map` shows for an object which only the mapped list holds."""


def pieces_of(container: Any) -> Iterator[tuple[Any, ...]]:
    """Cut up a container as it is now. A dictionary's items are its keys and values in turn."""
    items = container if type(container) is list else _steady(container)
    return (tuple(items[start : start + PIECE]) for start in range(0, len(items), PIECE))


def _steady(container: Any) -> list[Any]:
    return list(chain.from_iterable(container.copy().items()) if type(container) is dict else container)


@dataclass(slots=True, eq=False)
class Group:
    """Some members of one class and one block, whose positions follow one another."""

    start: int
    objects: tuple[Any, ...]
    cls: type
    reader: Reader
    block: int
    usual: int
    """The reference count of a member that has one holder, beside ours."""
    hashes: bytes = b""
    is_flat: bool = False
    """They are lists or dictionaries that hold no objects, and have `flat_hashes`."""

    def changed(self) -> Sequence[int]:
        """Return the positions of the members in the rows that have changed."""
        size = len(self.objects)
        now = self.hashes if issubclass(self.cls, tuple) else None
        if now is None and {self.cls}.issuperset(map(type, self.objects)):
            with debug.suppress(RuntimeError, ValueError):  # Another thread is changing one.
                now = flat_hashes(self.objects) if self.is_flat else row_hashes(self.reader.columns(self.objects), size)
        if now is None:
            return range(self.start, self.start + size)
        if now == self.hashes:
            return ()
        rows = compress(count(0, ROW), map(operator.ne, memoryview(now).cast("Q"), memoryview(self.hashes).cast("Q")))
        return [self.start + index for row in rows for index in range(row, min(row + ROW, size))]

    def holders(self, addresses: set[int]) -> Iterator[int]:
        """Yield the positions of the members that have one of these objects as a part."""
        for column in self.reader.columns(self.objects) if {self.cls}.issuperset(map(type, self.objects)) else ():
            ends = list(accumulate(column.sizes))
            for place in compress(compress(count(), column.mask), map(addresses.__contains__, map(id, column.held))):
                yield self.start + bisect_right(ends, place)

    def exposed(self) -> Iterable[bool] | None:
        """Tell for each member whether something beside its first holder may lead to it. None if nothing does."""
        objects = self.objects
        if self.cls.__weakrefoffset__ and any(map(weakref.getweakrefcount, objects)):
            return repeat(True)
        if max(map(sys.getrefcount, objects)) <= self.usual:
            return None
        return list(map(self.usual.__lt__, map(sys.getrefcount, objects)))


@dataclass
class Changes:
    positions: list[int] = field(default_factory=list)
    """The members that may have changed."""
    pieces: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    """The container's pieces that are not what they were."""
    length: int = 0
    """How many pieces it has now."""
    is_reordered: bool = False


class Graph:
    """It holds each object whose address it has hashed, so that no other can come to have that address."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.pieces = list(pieces_of(container))
        self.groups: list[Group] = []
        self.size = self.listed = 0
        """How many members there are, and how many the container holds itself. Those come first."""
        self.outsiders: list[Any] = []
        self.constants: list[Any] = []
        """Parts that are saved as they are, such as dates, and compared here by identity."""
        self.linked: set[Graph] = set()
        """The earlier graphs whose members this one leads to."""
        self.is_data = False
        """It holds only containers of plain values and small arrays, and no instance."""
        self.shape = ""
        """A hash of the classes, and of what leads to what."""
        self.digest = ""
        """A hash of that and of all the values. Both are the same in every process."""

    def member(self, position: int) -> tuple[Any, type, TypeHandler]:
        """Return a member, with the class and the handler that it had."""
        group = self.group_of(position)
        obj = group.objects[position - group.start]
        return obj, group.cls, group.reader.handler_of(obj)

    def group_of(self, position: int) -> Group:
        return self.groups[bisect_right(self.groups, position, key=operator.attrgetter("start")) - 1]

    def members(self) -> Iterator[Any]:
        return chain.from_iterable(group.objects for group in self.groups)

    def named_outsiders(self) -> dict[str, Any]:
        """Return the outsiders as parts of the container."""
        return {f"@{number}": obj for number, obj in enumerate(self.outsiders)}

    def changes(self) -> Changes:
        """Compare every part of every member, and the container's items."""
        found = Changes([position for group in self.groups for position in group.changed()])
        for number, piece in enumerate(pieces_of(self.container)):
            before = self.pieces[number] if number < len(self.pieces) else ()
            if len(piece) != len(before) or not all(map(operator.is_, piece, before)):
                found.pieces[number] = piece
            found.length += 1
        found.is_reordered = bool(found.pieces) or found.length != len(self.pieces)
        return found

    def replace(self, addresses: set[int], changes: Changes) -> None:
        """Count as changed what holds objects that will be made anew. A tuple that does is added to them."""
        positions, wanted = set(changes.positions), set(addresses)
        while wanted:
            found = {position for group in self.groups for position in group.holders(wanted)}
            positions |= found
            wanted = {id(obj) for obj, _, handler in map(self.member, found) if handler.frozen} - addresses
            addresses |= wanted
        changes.positions = sorted(positions)
        holding = {
            n: piece for n, piece in enumerate(pieces_of(self.container)) if addresses.intersection(map(id, piece))
        }
        if holding and type(self.container) is tuple:
            addresses.add(id(self.container))
            holding = dict(enumerate(self.pieces))
        changes.pieces |= holding
        changes.is_reordered |= bool(holding)

    def add_to(self, index: dict[int, int], offset: int, changes: Changes) -> None:
        """Note, by address, the position of each member that may be met anywhere but where it was first found."""
        blocks = {self.group_of(position).block for position in changes.positions}
        moved = {*changes.pieces, *range(changes.length, len(self.pieces))}
        for group in self.groups:
            is_loose = group.block in blocks or (group.block in moved and group.start < self.listed)
            if exposed := repeat(True) if is_loose else group.exposed():
                index.update(compress(zip(map(id, group.objects), count(offset + group.start)), exposed))

    def digests_after(self, translations: Callable[[Any], Iterable[Any]]) -> list[str]:
        """Return what `digest` would be under each of some translations of the values."""
        digests: dict[int, Any] = {}
        roots = (Column([len(piece)], list(piece)) for piece in self.pieces)
        for column in chain(roots, chain.from_iterable(group.reader.columns(group.objects) for group in self.groups)):
            if column.is_local:
                continue
            column.fill(repeat(None))
            for number, values in enumerate(translations(column.values)):
                digests.setdefault(number, xxhash.xxh3_128()).update(marshal.dumps(values, 2))
            if not digests:
                break
        return [whole_digest(self.shape, digest.hexdigest()) for digest in digests.values()]


def whole_digest(shape: str, values: str) -> str:
    return xxhash.xxh3_128_hexdigest(f"{shape} {values}".encode())

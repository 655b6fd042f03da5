"""Lists, dictionaries, sets, deques and tuples, and classes derived from them."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from typing import Any

from rewriter.cpython import set_tables
from rewriter.state.builtin.instances import INSTANCE, attributes, blank, refill
from rewriter.state.handler import Parts, Recipe, TypeHandler

SET_TABLE = "@table"

_SIMPLE_KEYS = {str, int}


class Sequence(TypeHandler):
    phase = 0

    def __init__(self, base: Any) -> None:
        self.base = base

    def read(self, obj: Any) -> Parts:
        return dict(enumerate(self.base.__iter__(obj)))

    def write(self, obj: Any, parts: Parts) -> None:
        self.base.clear(obj)
        self.base.extend(obj, parts.values())

    def recipe(self, obj: Any) -> Recipe:
        return (blank_deque, (type(obj), obj.maxlen)) if self.base is deque else (blank, (type(obj),))


def blank_deque(cls: type, length: int | None) -> Any:
    made = blank(cls)
    deque.__init__(made, (), length)
    return made


class Tuple(TypeHandler):
    frozen = True

    def __init__(self, base: Any) -> None:
        self.base = base
        self.ordered = base is tuple

    def read(self, obj: Any) -> Parts:
        return dict(enumerate(self.base.__iter__(obj)))

    def recipe(self, obj: Any) -> Recipe:
        return filled, (type(obj), *self.base.__iter__(obj))


def filled(cls: type, *items: Any) -> Any:
    return blank(cls, items)


class Set(TypeHandler):
    """A set's order, and what `pop` gives, depend on the history of its hash table, so that is saved too."""

    ordered = False

    def read(self, obj: Any) -> Parts:
        members, table = set_tables.read(obj)
        return {**dict(enumerate(members)), SET_TABLE: table} if table else dict(enumerate(members))

    def write(self, obj: Any, parts: Parts) -> None:
        members = [parts[index] for index in range(len(parts)) if index in parts]
        set.clear(obj)
        if not (SET_TABLE in parts and set_tables.fill(obj, members, parts[SET_TABLE])):
            set.update(obj, members)

    def recipe(self, obj: Any) -> Recipe:
        return blank, (type(obj),)


class Mapping(TypeHandler):
    """Simple keys name their values. Any other key is itself state, so both go by position: (0, i) and (1, i)."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def read(self, obj: Any) -> Parts:
        items = obj.copy() if type(obj) is dict else dict(self.base.items(obj))
        if not items or _SIMPLE_KEYS.issuperset(map(type, items)):
            return items
        return {(side, index): part for index, pair in enumerate(items.items()) for side, part in enumerate(pair)}

    def order(self, parts: Parts) -> int:
        # A key's hash may depend on its attributes, so those are written first.
        return int((0, 0) in parts)

    def write(self, obj: Any, parts: Parts) -> None:
        if (0, 0) in parts:
            parts = {parts[0, index]: parts[1, index] for index in range(len(parts) // 2)}
        if type(obj) is dict:
            refill(obj, parts)
            return
        self.base.clear(obj)
        for key, value in parts.items():
            self.base.__setitem__(obj, key, value)

    def recipe(self, obj: Any) -> Recipe:
        return blank, (type(obj),)


class Derived(TypeHandler):
    """A container that has attributes too. Their keys are bytes, which no item's key is."""

    def __init__(self, items: TypeHandler) -> None:
        self.items = items
        self.frozen, self.ordered = items.frozen, items.ordered

    def read(self, obj: Any) -> Parts:
        parts = self.items.read(obj)
        own = attributes(obj)
        if own is obj:
            parts[b"__dict__"] = obj
        elif own or type(obj) is not OrderedDict:
            parts.update((name.encode(), value) for name, value in INSTANCE.read(obj).items())
        if isinstance(obj, defaultdict):
            parts[b"default_factory"] = obj.default_factory
        return parts

    def order(self, parts: Parts) -> int:
        return self.items.order(parts)

    def write(self, obj: Any, parts: Parts) -> None:
        own = {key.decode(): value for key, value in parts.items() if type(key) is bytes}
        if isinstance(obj, defaultdict):
            vars(defaultdict)["default_factory"].__set__(obj, own.pop("default_factory", None))
        if "__dict__" in own:
            object.__setattr__(obj, "__dict__", obj)
        else:
            INSTANCE.write(obj, own)
        self.items.write(obj, {key: value for key, value in parts.items() if type(key) is not bytes})

    def recipe(self, obj: Any) -> Recipe:
        return self.items.recipe(obj)


EXACT: dict[type, TypeHandler] = {
    list: Sequence(list),
    deque: Sequence(deque),
    tuple: Tuple(tuple),
    frozenset: Tuple(frozenset),
    set: Set(),
    dict: Mapping(dict),
}
DERIVED: dict[type, TypeHandler] = {
    base: Derived(handler) for base, handler in {**EXACT, OrderedDict: Mapping(OrderedDict)}.items()
}

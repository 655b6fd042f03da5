"""Instances of classes written in Python: their attributes, slots and class."""

from __future__ import annotations

import dis
import functools
import struct
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType
from typing import Any

from rewriter import debug
from rewriter.state.handler import Parts, Recipe, TypeHandler, Unsavable

_WORD = struct.calcsize("P")


@functools.cache
def slots_of(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def is_transparent(cls: type) -> bool:
    """Tell whether an instance has no room for anything but its attributes and slots."""
    pointers = len(slots_of(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return not cls.__itemsize__ and cls.__basicsize__ <= object.__basicsize__ + pointers * _WORD


def blank(cls: Any, *args: Any) -> Any:
    """Make an instance without running any of the class's own code."""
    for base in cls.__mro__:
        make = vars(base).get("__new__")
        if isinstance(make, BuiltinFunctionType):
            return make(cls, *args)
    raise TypeError(f"cannot make a {cls.__name__}")


def attributes(obj: Any) -> dict[str, Any]:
    """Return the instance's own dictionary, past any `__getattr__`."""
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        debug.swallowed()
        return {}
    except TypeError as error:  # A proxy whose class has copied another's descriptors.
        raise Unsavable(f"a {type(obj).__name__} hides its attributes") from error


class Instance(TypeHandler):
    """Goes past `__getstate__` and `__setattr__`, which drop and transform what an exact copy needs."""

    phase = 0
    ignored: frozenset[str] = frozenset()
    """Attributes that a subclass leaves as set-up made them."""

    def read(self, obj: Any) -> Parts:
        cls: Any = type(obj)
        parts = {"__class__": cls, **attributes(obj)}
        for name, member in slots_of(cls).items():
            try:
                parts[name] = member.__get__(obj)
            except AttributeError:
                debug.swallowed()
                continue
        for name in self.ignored:
            parts.pop(name, None)
        return parts

    def write(self, obj: Any, parts: Parts) -> None:
        parts = dict(parts)
        cls: Any = parts.pop("__class__", type(obj))
        if cls is not type(obj):
            vars(object)["__class__"].__set__(obj, cls)
        for name, member in slots_of(cls).items():
            if name in parts:
                member.__set__(obj, parts.pop(name))
            elif name not in self.ignored and hasattr(obj, name):
                member.__delete__(obj)
        own = attributes(obj)
        parts.update((name, own[name]) for name in self.ignored if name in own)
        refill(own, parts)

    def recipe(self, obj: Any) -> Recipe:
        return blank, (type(obj),)


class Extended(TypeHandler):
    """Adds to a selective handler the attributes that the project's own methods assign. Their keys are bytes."""

    def __init__(self, base: TypeHandler, classes: Iterable[type]) -> None:
        self._base, self.incidental = base, base.incidental
        self.runs_user_code = base.runs_user_code
        methods = (each for cls in classes for each in vars(cls).values() if type(each) is FunctionType)
        steps = (step for method in methods for step in dis.get_instructions(method))
        self._names = sorted({step.argval for step in steps if step.opname == "STORE_ATTR"})

    def read(self, obj: Any) -> Parts:
        own = attributes(obj)
        return {**self._base.read(obj), **{name.encode(): own[name] for name in self._names if name in own}}

    def write(self, obj: Any, parts: Parts) -> None:
        self._base.write(obj, {key: part for key, part in parts.items() if type(key) is not bytes})
        attributes(obj).update({key.decode(): part for key, part in parts.items() if type(key) is bytes})

    def recipe(self, obj: Any) -> Recipe:
        return self._base.recipe(obj)

    def unreadable(self, obj: Any) -> str | None:
        return self._base.unreadable(obj)


def refill(own: dict[Any, Any], parts: Parts) -> None:
    """Give a dictionary these items in this order. Where it can, it never empties it: another thread may be reading."""
    for name in own.keys() - parts.keys():
        own.pop(name, None)
    own.update(parts)
    pairs = zip(list(own), parts, strict=False)
    # Not by `==`, which for tensors as keys gives a tensor.
    if not all(a is b or (type(a) in (str, int) and type(a) is type(b) and a == b) for a, b in pairs):
        own.clear()
        own.update(parts)


INSTANCE = Instance()

"""Objects that cannot be saved attribute by attribute, and so go through a pickle or a pair of functions.

Most are written in C. Some are Python classes that keep their state behind a pointer, as XGBoost's `Booster` does.
"""

from __future__ import annotations

import ctypes
import pickle
import re
import sys
import warnings
from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any

import xxhash

from rewriter import debug
from rewriter.state import stable_ids
from rewriter.state.builtin.code import imported, is_importable
from rewriter.state.builtin.instances import Instance, attributes
from rewriter.state.handler import External, Parts, Recipe, TypeHandler, Unsavable

_STATE, _BUFFER, _KEPT = "@state", "@bytearray ", "@kept "
_POINTERS = (ctypes.c_void_p, ctypes.c_char_p, ctypes._Pointer)
_SMALL = 16
_IDENTITY = re.compile("(^|_)(id|ident|key|hash|seed)$")
"""The names of numbers that only look like addresses."""


class Pickled(TypeHandler):
    """Compared by its pickle, and replaced by a copy once that differs."""

    def _dump(self, obj: Any, aside: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return stable_ids.dumps(obj, aside)
        except Exception as error:
            raise Unsavable(f"a {type(obj).__module__}.{type(obj).__qualname__} cannot be pickled") from error

    def fixed(self, obj: Any) -> object:
        digest = xxhash.xxh3_128()
        digest.update(self._dump(obj, lambda buffer: digest.update(buffer.raw())))
        return digest.hexdigest()

    def recipe(self, obj: Any) -> Recipe:
        return pickle.loads, (self._dump(obj),)


class Decorated(TypeHandler):
    """A callable in C around a function, such as `jax.jit` makes. Its own contents are a cache."""

    def read(self, obj: Any) -> Parts:
        return {"__wrapped__": obj.__wrapped__}

    def recipe(self, obj: Any) -> Recipe:
        return (imported, (obj.__module__, obj.__qualname__)) if is_importable(obj) else PICKLED.recipe(obj)


class ByFunctions(TypeHandler):
    """State that one function takes out and another puts back."""

    runs_user_code = True

    def __init__(
        self, save: Callable[[Any], Any], load: Callable[[Any, Any], object], make: Callable[[], Any] | None = None
    ) -> None:
        self.save, self.load, self.make = save, load, make

    def read(self, obj: Any) -> Parts:
        return {"state": self.save(obj)}

    def write(self, obj: Any, parts: Parts) -> None:
        if "state" in parts:
            self.load(obj, parts["state"])

    def order(self, parts: Parts) -> int:
        return 4  # Last, since the user's function may look at any part of what it is given.

    def recipe(self, obj: Any) -> Recipe:
        return (self.make, ()) if self.make else super().recipe(obj)


class Constant(External):
    """Found again by its name in its module, or else by its pickle."""

    def recipe(self, obj: Any) -> Recipe:
        module, name = getattr(obj, "__module__", None), getattr(obj, "__name__", None)
        if isinstance(module, str) and isinstance(name, str) and getattr(sys.modules.get(module), name, None) is obj:
            return imported, (module, name)
        with debug.suppress(Exception):
            return pickle.loads, (stable_ids.dumps(obj),)
        raise Unsavable(f"this {type(obj).__name__} cannot be found again by its name")


PICKLED, DECORATED, CONSTANT = Pickled(), Decorated(), Constant()
STATE_DICT = ByFunctions(lambda obj: obj.state_dict(), lambda obj, state: obj.load_state_dict(state))


def _defines(cls: type, *names: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__[:-1] for name in names)


def has_own_pickle(cls: type) -> bool:
    return _defines(cls, "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def _may_be_address(value: Any) -> bool:
    """A C library that is called through ctypes often gives its pointers as plain numbers."""
    return type(value) is int and 1 << 42 < value < 1 << 48 and not value % 8


def _owner(value: Any) -> Any:
    """Return the object that a method written in C is bound to, or None."""
    return value.__self__ if type(value) is BuiltinMethodType else None


class Finalized(Instance):
    """An instance whose class has `__del__` and no pickle. If it holds an address, its state is at that address."""

    def unreadable(self, obj: Any) -> str | None:
        own = list(attributes(obj).items())
        name = next((name for name, value in own if _may_be_address(value) and not _IDENTITY.search(name)), None)
        return name and f"its `{name}` points at memory that only a C library can read"


class OwnPickle(Instance):
    """Saved like any instance, except while it holds a part that cannot be saved."""

    def __init__(self, handler_of: Callable[[Any], TypeHandler | None]) -> None:
        self._handler_of = handler_of
        self._unpicklable: dict[type, bool] = {}

    def _is_opaque(self, value: Any) -> bool:
        cls = type(value)
        if cls is not int and cls in self._unpicklable:
            return self._unpicklable[cls]
        if cls in (list, tuple, dict):
            items = list(value.values() if cls is dict else value) if len(value) <= _SMALL else ()
            return any(type(item) not in (list, tuple, dict) and self._is_opaque(item) for item in items)
        if _may_be_address(value) or issubclass(cls, _POINTERS) or cls.__name__ == "PyCapsule":
            return True
        if cls not in self._unpicklable:
            self._unpicklable[cls] = False
            try:
                if self._handler_of(value) is PICKLED:
                    PICKLED.fixed(value)
            except Unsavable:
                debug.swallowed()
                self._unpicklable[cls] = True
        return self._unpicklable[cls]

    def needs_pickle(self, obj: Any) -> bool:
        return any(map(self._is_opaque, super().read(obj).values()))

    def _is_reduced(self, obj: Any) -> bool:
        """`__reduce__` can only make a copy, whereas `__setstate__` writes into the object."""
        return _defines(type(obj), "__reduce__", "__reduce_ex__") and self.needs_pickle(obj)

    def _state(self, obj: Any) -> Any:
        try:
            return obj.__getstate__() if _defines(type(obj), "__getstate__") else dict(attributes(obj))
        except Exception as error:
            raise Unsavable(f"its `__getstate__` raised {error!r}") from error

    def read(self, obj: Any) -> Parts:
        if not any(map(self._is_opaque, (own := super().read(obj)).values())):
            return own
        if self._is_reduced(obj):
            return {}
        state = self._state(obj)
        if type(state) is not dict or not all(type(name) is str for name in state):
            return {_STATE: True, "@": state, **self._dropped(own, {})}
        parts = {_STATE: False, **self._dropped(own, state)}
        for name, value in state.items():  # A fresh bytearray would count as a change, and equal bytes do not.
            parts.update({_BUFFER + name: bytes(value)} if type(value) is bytearray else {name: value})
        return parts

    def _dropped(self, own: Parts, state: Parts) -> Parts:
        """Return the attributes that the pickle loses and we can save, since most pickles are made for other ends.

        A plain value that it gives otherwise may say that the pointer was freed, so that one stands.
        """
        dropped = {}
        for name, value in own.items():
            if name != "__class__" and (name not in state or (state[name] is not value and self._handler_of(value))):
                is_external = isinstance(self._handler_of(value), External) or self._is_opaque(_owner(value))
                if not (is_external or self._is_opaque(value) or self._holds_state(value)):
                    dropped[_KEPT + name] = value
        return dropped

    def fixed(self, obj: Any) -> object:
        return self._is_reduced(obj) and PICKLED.fixed(obj)

    def recipe(self, obj: Any) -> Recipe:
        return PICKLED.recipe(obj) if self._is_reduced(obj) else super().recipe(obj)

    def order(self, parts: Parts) -> int:
        return 4 if _STATE in parts else 0  # Last, since `__setstate__` may look at any part of what it is given.

    def write(self, obj: Any, parts: Parts) -> None:
        if _STATE not in parts:
            if parts:
                super().write(obj, parts)
            return
        kept = {name.removeprefix(_KEPT): value for name, value in parts.items() if name.startswith(_KEPT)}
        if parts[_STATE]:
            obj.__setstate__(parts["@"])
        else:
            state = {name: value for name, value in parts.items() if name != _STATE and not name.startswith(_KEPT)}
            for name in [name for name in state if name.startswith(_BUFFER)]:
                state[name.removeprefix(_BUFFER)] = bytearray(state.pop(name))
            obj.__setstate__(state) if hasattr(type(obj), "__setstate__") else attributes(obj).update(state)
        if kept:
            super().write(obj, super().read(obj) | kept)

    def unreadable(self, obj: Any) -> str | None:
        """A pickle that is made for use after training may leave out what more training needs."""
        if not self.needs_pickle(obj) or self._is_reduced(obj):
            return None
        with debug.suppress(Unsavable):
            if type(state := self._state(obj)) is dict:
                for name, value in list(attributes(obj).items()):
                    if name not in state and self._holds_state(value):
                        return f"its own pickle leaves out `{name}`"
        return None

    def _holds_state(self, value: Any) -> bool:
        """Tell whether a value is an object with a pointer of its own."""
        handler = self._handler_of(value)
        is_object = handler is not None and not isinstance(handler, External) and hasattr(value, "__dict__")
        return is_object and any(map(self._is_opaque, list(attributes(value).values())))

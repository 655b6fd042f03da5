"""Numbers in C memory, as `multiprocessing.Value` and `Array` share with workers. They are written in place."""

from __future__ import annotations

import ctypes
from typing import Any

from rewriter.runtime.state.kind import Kind, Memory, Parts, Recipe
from rewriter.runtime.state.opaque import PICKLED

_POINTERS = "zZPO"


def _element(cls: Any) -> tuple[Any, tuple[int, ...]]:
    lengths = []
    while issubclass(cls, ctypes.Array):
        lengths.append(cls._length_)
        cls = cls._type_
    return cls, tuple(lengths)


def kind_for(obj: Any) -> Kind:
    code = getattr(_element(type(obj))[0], "_type_", None)
    return NUMBERS if isinstance(code, str) and code not in _POINTERS else PICKLED


class Numbers(Memory):
    def size(self, obj: Any) -> int:
        return ctypes.sizeof(obj)

    def address(self, obj: Any) -> int | None:
        return ctypes.addressof(obj)

    def recipe(self, obj: Any) -> Recipe:
        return numbers, (*_element(type(obj)), hasattr(obj, "_wrapper"))  # multiprocessing marks its own so.


def numbers(cls: Any, lengths: tuple[int, ...], is_shared: bool) -> Any:
    for length in reversed(lengths):
        cls = cls * length
    if not is_shared:
        return cls()
    from multiprocessing.sharedctypes import RawValue

    return RawValue(cls)


class Locked(Kind):
    """What `Value` and `Array` return: the numbers, and a lock."""

    frozen = True

    def read(self, obj: Any) -> Parts:
        return {"@": obj.get_obj()}

    def recipe(self, obj: Any) -> Recipe:
        return locked, (obj.get_obj(),)


def locked(obj: Any) -> Any:
    from multiprocessing.sharedctypes import synchronized

    return synchronized(obj)


NUMBERS, LOCKED = Numbers(), Locked()

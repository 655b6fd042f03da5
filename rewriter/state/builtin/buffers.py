"""Numbers and bytes in C memory. They are written in place, since workers or arrays may share them."""

from __future__ import annotations

import ctypes
from array import array
from typing import Any

from rewriter import debug
from rewriter.state.builtin.pickled import PICKLED
from rewriter.state.handler import Disposable, Memory, Parts, Recipe, TypeHandler

_POINTERS = "zZPO"
BUFFERS = (bytearray, array, memoryview)


def _element(cls: Any) -> tuple[Any, tuple[int, ...]]:
    lengths = []
    while issubclass(cls, ctypes.Array):
        lengths.append(cls._length_)
        cls = cls._type_
    return cls, tuple(lengths)


def handler_for(obj: Any) -> TypeHandler:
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


class Buffer(Memory):
    """A `bytearray`, an `array` or a `memoryview`. It is read by a copy, since another thread may make it move."""

    weak = False

    def size(self, obj: Any) -> int:
        try:
            return int(obj.nbytes if type(obj) is memoryview else len(obj) * getattr(obj, "itemsize", 1))
        except ValueError:  # A view that has been released.
            debug.swallowed()
            return 0

    def fetch(self, obj: Any, into: memoryview) -> None:
        into[:] = bytes(obj)[: len(into)] if into else b""

    def put(self, obj: Any, data: memoryview) -> None:
        memoryview(obj).cast("B")[:] = data

    def fixed(self, obj: Any) -> object:
        return self.size(obj)

    def recipe(self, obj: Any) -> Recipe:
        if type(obj) is memoryview:
            if not self.size(obj):
                raise Disposable
            return super().recipe(obj)
        return (zeros, (obj.typecode, len(obj))) if type(obj) is array else (bytearray, (len(obj),))


def zeros(code: str, length: int) -> Any:
    return array(code, bytes(length * array(code).itemsize))


def handler_for_buffer(obj: Any) -> TypeHandler:
    if type(obj) is memoryview:
        with debug.suppress(ValueError):
            if obj.readonly or not obj.c_contiguous:
                return PICKLED
    return BUFFER


class Locked(TypeHandler):
    """What `Value` and `Array` return: the numbers, and a lock."""

    frozen = True

    def read(self, obj: Any) -> Parts:
        return {"@": obj.get_obj()}

    def recipe(self, obj: Any) -> Recipe:
        return locked, (obj.get_obj(),)


def locked(obj: Any) -> Any:
    from multiprocessing.sharedctypes import synchronized

    return synchronized(obj)


NUMBERS, BUFFER, LOCKED = Numbers(), Buffer(), Locked()

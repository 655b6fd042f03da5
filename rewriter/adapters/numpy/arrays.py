"""An array either owns its memory, or is a view: a base, an offset and strides."""

from __future__ import annotations

import math
import mmap
import os
from typing import Any

import numpy as np
import xxhash

from rewriter.plugin import CONSTANT, PICKLED, Host, Memory, Parts, Recipe, TypeHandler, Weight, attributes, view_memory

_CODES = {"f": "F", "i": "I", "u": "U"}
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_SMALL_BYTES = 1 << 16


def install(host: Host) -> None:
    host.register_plain(np.number, np.bool_, np.character, np.datetime64, np.dtype)
    host.register(np.ndarray, _choose)
    host.register_in_bulk(np.ndarray, _contents, _is_small)
    host.register_external("numpy.lib.npyio", "numpy.lib._npyio_impl", "numpy._core._ufunc_config")
    for function in (np.add, np.concatenate):
        if type(function).__module__.startswith("numpy"):
            host.register(type(function), lambda each: None if getattr(np, each.__name__, None) is each else CONSTANT)


def _root(array: Any) -> Any:
    """Return the outermost array of those that share these elements."""
    root, base = array, array.base
    while base is not None:
        if isinstance(base, np.ndarray):
            root = base
        # `as_strided` and `sliding_window_view` put an object of their own between the arrays.
        base = base.base if isinstance(base, np.ndarray) or type(base).__name__ == "DummyArray" else None
    return root


def _choose(array: Any) -> TypeHandler:
    if array.dtype.hasobject:
        return OBJECTS if array.dtype == object else PICKLED
    root = _root(array)
    if root is not array and _is_dense(root):
        return VIEW
    if isinstance(array, np.memmap) and array.filename and isinstance(array.base, mmap.mmap) and array.mode == "r":
        return MAPPED
    return OWNER


def _is_small(array: Any) -> bool:
    """A large array is better compared by itself. A view has no bytes of its own. An empty one loses its base."""
    handler = _choose(array) if array.size and array.dtype.kind in "biufcSU" else None
    return handler is VIEW or (handler is OWNER and array.nbytes <= _SMALL_BYTES)


def _contents(array: Any) -> tuple[Any, ...]:
    is_view = array.base is not None and _choose(array) is VIEW
    held = _root(array) if is_view else xxhash.xxh3_128_digest(array.tobytes())
    return array.dtype.str, array.shape, array.strides if is_view else _own_strides(array), array.flags.writeable, held


def _own_strides(array: Any) -> tuple[int, ...]:
    """Return the strides that an `Owner` has once restored. One with gaps, such as a tensor's column, loses them."""
    if _is_dense(array):
        return array.strides
    return tuple(array.itemsize * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))


def _is_dense(array: Any) -> bool:
    """An array that owns its memory has no gaps, though its axes may lie in any order."""
    return bool(array.flags.forc or array.flags.owndata)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


class _Array(TypeHandler):
    weak = True

    def read(self, obj: Any) -> Parts:
        own = () if type(obj) is np.ndarray else attributes(obj).items()
        return {"@writeable": obj.flags.writeable, **{name: part for name, part in own if name != "_mmap"}}

    def write(self, obj: Any, parts: Parts) -> None:
        if obj.flags.writeable and not parts["@writeable"]:
            obj.flags.writeable = False
        if type(obj) is not np.ndarray:
            attributes(obj).update({name: part for name, part in parts.items() if not name.startswith("@")})

    def fixed(self, obj: Any) -> object:
        return obj.shape, obj.strides, obj.dtype


class Owner(_Array, Memory):
    """An array whose bytes belong to no other array."""

    def fixed(self, obj: Any) -> object:
        return obj.shape, _own_strides(obj), obj.dtype

    def size(self, obj: Any) -> int:
        return int(obj.nbytes)

    def address(self, obj: Any) -> int | None:
        return _address(obj) if _is_dense(obj) else None

    def fetch(self, obj: Any, into: memoryview) -> None:
        np.frombuffer(into, obj.dtype).reshape(obj.shape)[...] = obj

    def put(self, obj: Any, data: memoryview) -> None:
        obj[...] = np.frombuffer(data, obj.dtype).reshape(obj.shape)

    def recipe(self, obj: Any) -> Recipe:
        return owner, (type(obj), obj.dtype, obj.shape, obj.strides if _is_dense(obj) and obj.size else None)

    def layout(self, obj: Any) -> Weight | None:
        code = "BOOL" if obj.dtype.kind == "b" else f"{_CODES.get(obj.dtype.kind)}{obj.itemsize * 8}"
        if code.startswith("None") or obj.itemsize > 8 or not obj.dtype.isnative:
            return None
        return obj, code, obj.shape, 0, tuple(stride // obj.itemsize for stride in obj.strides)

    def borrowed(self, obj: Any) -> bool:
        return obj.base is not None and obj.flags.forc

    def borrow(self, lender: memoryview, *args: Any) -> Any:
        cls, dtype, shape, strides = args
        return np.ndarray.__new__(cls, shape, dtype, lender, 0, strides)


def owner(cls: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Any:
    return np.ndarray.__new__(cls, shape, dtype, strides=strides)


class View(_Array):
    def read(self, obj: Any) -> Parts:
        return {**super().read(obj), "@base": _root(obj)}

    def recipe(self, obj: Any) -> Recipe:
        root = _root(obj)
        return view, (type(obj), root, obj.dtype, _address(obj) - _address(root), obj.shape, obj.strides)


def view(cls: Any, root: Any, dtype: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    if not all(shape):
        return np.ndarray.__new__(cls, shape, dtype)
    return np.ndarray.__new__(cls, shape, dtype, np.asarray(root).ravel("K"), offset, strides)


class Mapped(Memory):
    """A file mapped for reading. It may be far larger than memory, so its fingerprint is taken from samples."""

    def size(self, obj: Any) -> int:
        return 0

    def digest(self, obj: Any) -> str:
        data = view_memory(_address(obj), obj.nbytes)
        digest = xxhash.xxh3_128(str(obj.nbytes).encode())
        for start in range(0, len(data), max(_SAMPLE_BYTES, len(data) // _SAMPLES)):
            digest.update(data[start : start + _SAMPLE_BYTES])
        return digest.hexdigest()

    def recipe(self, obj: Any) -> Recipe:
        return np.memmap, (
            os.fspath(obj.filename),
            obj.dtype,
            "r",
            obj.offset,
            obj.shape,
            "C" if obj.flags.c_contiguous else "F",
        )


class Objects(TypeHandler):
    def read(self, obj: Any) -> Parts:
        return dict(enumerate(obj.flat))

    def write(self, obj: Any, parts: Parts) -> None:
        for index, item in zip(np.ndindex(obj.shape), parts.values(), strict=True):
            obj[index] = item

    def fixed(self, obj: Any) -> object:
        return obj.shape

    def recipe(self, obj: Any) -> Recipe:
        return owner, (type(obj), obj.dtype, obj.shape)


OWNER, VIEW, MAPPED, OBJECTS = Owner(), View(), Mapped(), Objects()

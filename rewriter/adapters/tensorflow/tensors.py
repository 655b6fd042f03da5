"""Type handlers for variables and tensors."""

from __future__ import annotations

import contextlib
import math
import pickle
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash
from tensorflow.python.distribute import values
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops

from rewriter.plugin import IGNORED, Host, Memory, Parts, Recipe, TypeHandler, Unsavable, Weight, view_memory

_SMALL = 1024
_CODES = {"bfloat16": "BF16", "bool": "BOOL", "complex64": "C64"} | {
    f"{family}{bits}": f"{family[0].upper()}{bits}" for family in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}


def install(host: Host) -> None:
    host.register_plain(tf.DType, tf.TensorShape, tf.TensorSpec, tf.compat.v1.Dimension)
    host.register(tf.Tensor, IGNORED)  # One of a graph has no value.
    host.register(ops.EagerTensor, _of_tensor)
    for cls in (resource_variable_ops.BaseResourceVariable, values.DistributedVariable):
        host.register(cls, _of_variable)


def _is_flat(dtype: Any) -> bool:
    return bool(dtype.is_numeric or dtype.is_bool) and not dtype.is_quantized


def _of_tensor(tensor: Any) -> TypeHandler:
    if tensor.dtype in (tf.resource, tf.variant):
        return _OPAQUE
    return _LARGE if _is_flat(tensor.dtype) and math.prod(tensor.shape) > _SMALL else _LITTLE


def _of_variable(variable: Any) -> TypeHandler:
    if not isinstance(_copies(variable)[0].handle, ops.EagerTensor):
        return IGNORED  # Its value is a session's.
    return _VARIABLE if _is_flat(variable.dtype) and variable.shape.is_fully_defined() else _LOOSE


def _bytes(tensor: Any) -> Any:
    """Return a view of a tensor's bytes. The public `numpy` would copy them."""
    return np.asarray(tensor._numpy()).reshape(-1).view(np.uint8)


def _layout(obj: Any) -> Weight | None:
    code, shape = _CODES.get(obj.dtype.name), tuple(obj.shape)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return None if code is None else (obj, code, shape, 0, strides)


def weight_of(variable: Any) -> Weight | None:
    return _layout(variable) if isinstance(variable, tf.Variable) and _of_variable(variable) is _VARIABLE else None


class LittleTensor(TypeHandler):
    def recipe(self, obj: Any) -> Recipe:
        return constant, (pickle.dumps(obj.numpy()), obj.dtype)


def constant(value: bytes, dtype: Any) -> Any:
    return tf.constant(pickle.loads(value), dtype)


class LargeTensor(Memory):
    """A tensor never changes, so it is hashed once, and only a new one is ever written to."""

    def size(self, obj: Any) -> int:
        return math.prod(obj.shape) * obj.dtype.size

    def fetch(self, obj: Any, into: memoryview) -> None:
        into[:] = _bytes(obj).data

    def put(self, obj: Any, data: memoryview) -> None:
        if getattr(obj, "detrain_blank", False):
            view_memory(_bytes(obj).ctypes.data, len(data))[:] = data

    def digest(self, obj: Any) -> str:
        if not hasattr(obj, "detrain_digest"):
            obj.detrain_digest = xxhash.xxh3_128_hexdigest(_bytes(obj))
        return obj.detrain_digest

    def layout(self, obj: Any) -> Weight | None:
        return _layout(obj)

    def recipe(self, obj: Any) -> Recipe:
        return blank_tensor, (tuple(obj.shape), obj.dtype)


def blank_tensor(shape: tuple[int, ...], dtype: Any) -> Any:
    with tf.device("CPU:0"):
        made = tf.fill(shape, tf.zeros([], dtype))
    made.detrain_blank = True
    return made


class Opaque(TypeHandler):
    def recipe(self, obj: Any) -> Recipe:
        raise Unsavable(f"a {obj.dtype.name} tensor that was made inside the loop cannot be made again")


def _copies(variable: Any) -> tuple[Any, ...]:
    return tuple(variable._values) if isinstance(variable, values.DistributedVariable) else (variable,)


def _distinct(variable: Any) -> tuple[Any, ...]:
    """Mirrored copies are equal, whereas each replica has its own share of a metric, or its own seed."""
    copies = _copies(variable)
    is_mirrored = variable.synchronization != tf.VariableSynchronization.ON_READ and variable.dtype.is_floating
    return copies[:1] if is_mirrored else copies


def _value(copy: Any) -> Any:
    """Read past any tape, which would otherwise begin to watch the variable."""
    return tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)


def _recipe(variable: Any) -> Recipe:
    strategy = variable.distribute_strategy if isinstance(variable, values.DistributedVariable) else None
    settings = {
        "name": variable.name.partition(":")[0],
        "dtype": variable.dtype,
        "shape": variable.shape,
        "trainable": variable.trainable,
        "synchronization": variable.synchronization,
        "aggregation": variable.aggregation,
    }
    return blank_variable, (type(variable), pickle.dumps(settings), variable.device, strategy, variable.constraint)


def blank_variable(cls: type, settings: bytes, device: str, strategy: Any, constraint: Any) -> Any:
    given = pickle.loads(settings)
    shape = [size or 0 for size in given["shape"]] if given["shape"].rank else []
    # The class itself, unlike `tf.Variable`, pays no heed to the strategy that the script may be inside now.
    make = tf.Variable if strategy else resource_variable_ops.ResourceVariable
    with strategy.scope() if strategy else contextlib.nullcontext(), tf.device(device):
        made = make(tf.zeros(shape, given["dtype"]), constraint=constraint, **given)
    made.__class__ = cls  # One that was made inside a graph has a class of its own, by which snapshots know it.
    return made


class VariableHandler(Memory):
    def size(self, obj: Any) -> int:
        return math.prod(obj.shape) * obj.dtype.size * len(_distinct(obj))

    def read(self, obj: Any) -> Parts:
        return {"trainable": obj.trainable}

    def write(self, obj: Any, parts: Parts) -> None:
        for copy in _copies(obj):
            copy._trainable = parts["trainable"]  # As Keras does to freeze a layer.

    def fetch(self, obj: Any, into: memoryview) -> None:
        copies = _distinct(obj)
        for row, copy in zip(np.split(np.frombuffer(into, np.uint8), len(copies)), copies, strict=True):
            row[:] = _bytes(_value(copy))

    def put(self, obj: Any, data: memoryview) -> None:
        rows = np.frombuffer(data, obj.dtype.as_numpy_dtype).reshape(-1, *obj.shape)
        for number, copy in enumerate(_copies(obj)):
            # A copy, since TensorFlow may keep the array, and these bytes are a mapped file's.
            copy.assign(np.array(rows[number % len(rows)]), read_value=False)

    def digest(self, obj: Any) -> str:
        digest = xxhash.xxh3_128()
        for copy in _distinct(obj):
            digest.update(_bytes(_value(copy)))
        return digest.hexdigest()

    def layout(self, obj: Any) -> Weight | None:
        return _layout(obj) if len(_distinct(obj)) == 1 else None

    def recipe(self, obj: Any) -> Recipe:
        return _recipe(obj)


class LooseVariable(TypeHandler):
    """One that holds strings, or whose shape may change."""

    def read(self, obj: Any) -> Parts:
        return {"values": pickle.dumps([_value(copy).numpy() for copy in _copies(obj)])}

    def write(self, obj: Any, parts: Parts) -> None:
        for copy, value in zip(_copies(obj), pickle.loads(parts["values"]), strict=True):
            copy.assign(value, read_value=False)

    def recipe(self, obj: Any) -> Recipe:
        return _recipe(obj)


_LITTLE, _LARGE, _OPAQUE, _VARIABLE, _LOOSE = (
    LittleTensor(),
    LargeTensor(),
    Opaque(),
    VariableHandler(),
    LooseVariable(),
)

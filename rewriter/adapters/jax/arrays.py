"""Arrays, and the typed keys that wrap them.

An array never changes, so a step makes new ones and nearly all that a checkpoint holds is made by a recipe. The recipe
keeps all that `jit` compiles for: shape, dtype, weak type, sharding, layout, and whether it is committed.
No view of an array is kept, since that would stop the script from donating it.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import jax
import jax.experimental.layout
import numpy as np
import xxhash
from jax._src.array import ArrayImpl  # `jax.Array` would match tracers and keys too.

from rewriter.adapters.jax import placement
from rewriter.plugin import Host, Memory, Parts, Recipe, TypeHandler, Weight, require

_DTYPES = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16", "uint32": "U32", "int32": "I32",
    "uint64": "U64", "int64": "I64", "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0",
}  # fmt: skip
"""The names that safetensors has. Other dtypes are stored as plain bytes."""
_NAMES = {np.dtype(getattr(jax.numpy, name)): name for name in _DTYPES if hasattr(jax.numpy, name)}
"""NumPy takes long to spell a dtype's name."""
_CACHED_SHARDS = "addressable_shards"
"""JAX keeps this list when an array's memory is replaced, as a restore and each write to a `Ref` do."""
_LARGEST_PEEK = 1 << 20


def install(host: Host) -> None:
    require(ArrayImpl, "_replace_with", "aval", "committed", "format", "unsafe_buffer_pointer")
    live, deleted = Array(), Deleted()
    host.register(ArrayImpl, lambda array: deleted if array.is_deleted() else live)
    # Its class is private, and has moved between releases.
    (keys,) = (cls for cls in jax.Array.__subclasses__() if cls.__name__ == "PRNGKeyArray")
    require(keys, "_replace_with")
    host.register(keys, Key(host))
    # A callback from compiled code may still be about to change the script's objects or files.
    host.observe(synchronize=jax.effects_barrier, flush=jax.effects_barrier)


class Array(Memory):
    """Its bytes are its elements in row order. Of an array that spans processes, they are this process's shards."""

    lends = False  # JAX would not know of the view, and would give the bytes away with a donation.

    def __init__(self) -> None:
        self._fetching: list[tuple[Any, memoryview]] = []

    def fixed(self, obj: Any) -> object:
        return obj.is_deleted()

    def recipe(self, obj: Any) -> Recipe:
        return blank_array, _describe(obj)

    def size(self, obj: Any) -> int:
        if obj.is_fully_addressable:
            return obj.nbytes
        return sum(shard.data.nbytes for shard in _distinct_shards(obj))

    def address(self, obj: Any) -> int | None:
        if obj.is_deleted() or obj.dtype not in _NAMES or not obj.size or len(devices := obj.devices()) > 1:
            return None
        if next(iter(devices)).platform != "cpu" or not obj.is_fully_addressable or _has_own_layout(obj):
            return None
        return obj.block_until_ready().unsafe_buffer_pointer()

    def fetch(self, obj: Any, into: memoryview) -> None:
        for shard in _distinct_shards(obj):
            shard.data.copy_to_host_async()
        self._fetching.append((obj, into))

    def settle(self) -> None:
        fetching, self._fetching = self._fetching, []
        for array, into in fetching:
            for shard, place in _places(array, into):
                place[...] = np.asarray(shard.data)

    def put(self, obj: Any, data: memoryview) -> None:
        places = {str(shard.index): place for shard, place in _places(obj, data)}
        obj._replace_with(_assemble(lambda index: places[str(index)].copy(), *_describe(obj)))

    def digest(self, obj: Any) -> str:
        if obj.is_deleted():  # It was donated after the baseline had listed it.
            return xxhash.xxh3_128_hexdigest(b"")
        return super().digest(obj)

    def peek(self, obj: Any, spans: list[tuple[int, int]]) -> bytes | None:
        if obj.nbytes <= _LARGEST_PEEK or self.address(obj) is not None:
            return super().peek(obj, spans)
        # Any few bytes will do, if they are the same ones in each process. The slice is taken on the device.
        shard = _distinct_shards(obj)[0].data
        return np.asarray(shard.reshape(-1)[:: max(1, shard.size >> 14)]).tobytes()

    def layout(self, obj: Any) -> Weight | None:
        if obj.dtype not in _NAMES or not obj.is_fully_addressable:
            return None
        strides = tuple(math.prod(obj.shape[axis + 1 :]) for axis in range(obj.ndim))
        return obj, _DTYPES[_NAMES[obj.dtype]], obj.shape, 0, strides


class Deleted(TypeHandler):
    """An array that was donated to a call, or deleted. A variable may go on holding it."""

    weak = True

    def recipe(self, obj: Any) -> Recipe:
        return deleted_array, (obj.shape, obj.dtype.name)


class Key(TypeHandler):
    """A typed key is an array of unsigned integers, and the name of the algorithm that reads them."""

    frozen = weak = True

    def __init__(self, host: Host) -> None:
        self._host = host

    def read(self, obj: Any) -> Parts:
        return {"@": obj._base_array}

    def recipe(self, obj: Any) -> Recipe:
        return typed_key, (obj._base_array, jax.random.key_impl(obj))

    def layout(self, obj: Any) -> Weight | None:
        handler = self._host.handler_of(obj._base_array)
        return handler.layout(obj._base_array) if handler else None


def blank_array(shape: tuple[int, ...], dtype: str, *rest: Any) -> Any:
    zeros = np.zeros(shape, jax.numpy.dtype(dtype))
    return _assemble(lambda index: np.asarray(zeros[index]), shape, dtype, *rest)


def deleted_array(shape: tuple[int, ...], dtype: str) -> Any:
    array = blank_array(shape, dtype, False, placement.pack(jax.local_devices(backend="cpu")[0]), None)
    array.delete()
    return array


def typed_key(data: Any, algorithm: Any) -> Any:
    """The key must hold `data` itself, whose bytes are written later."""
    with _any_width(data.dtype):
        stand_in = np.zeros(data.shape, data.dtype)  # `data` may be deleted.
        key = jax.random.wrap_key_data(stand_in, impl=algorithm)
    key._base_array = data
    vars(key).pop("aval", None)
    return key


def _describe(array: Any) -> tuple[Any, ...]:
    """Return the arguments of `blank_array`. An array that is not committed has a device in place of a sharding."""
    is_free = not array.committed and isinstance(array.sharding, jax.sharding.SingleDeviceSharding)
    where = next(iter(array.devices())) if is_free else array.sharding
    layout = array.format.layout.major_to_minor if _has_own_layout(array) else None
    name = _NAMES.get(array.dtype) or array.dtype.name
    return array.shape, name, array.weak_type, placement.pack(where), layout, array.committed


def _assemble(
    piece: Any,
    shape: tuple[int, ...],
    dtype: str,
    is_weak: bool,
    packed: bytes,
    layout: tuple[int, ...] | None,
    is_committed: bool = False,
) -> Any:
    """Make an array with memory of its own. `piece(index)` gives the elements of each shard."""
    where = placement.unpack(packed)
    is_free = isinstance(where, jax.Device)
    sharding = jax.sharding.SingleDeviceSharding(where) if is_free else where
    indices = sharding.addressable_devices_indices_map(shape)
    # A mesh that the script has set would spread each shard over its devices.
    with _any_width(jax.numpy.dtype(dtype)), jax.transfer_guard("allow"), jax.set_mesh(None):
        shards = [
            jax.device_put(piece(index), _single(sharding, device), may_alias=False)
            for device, index in indices.items()
        ]
        whole = jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=jax.numpy.dtype(dtype))
        if layout:
            own = jax.experimental.layout.Layout(major_to_minor=layout)
            whole = jax.device_put(whole, jax.experimental.layout.Format(own, sharding))
            shards = [shard.data for shard in whole.addressable_shards]
    # No public call sets the weak type without compiling, or makes a sharded array that is not committed.
    return ArrayImpl(whole.aval.update(weak_type=is_weak), sharding, shards, committed=is_committed, _skip_checks=True)


def _single(sharding: Any, device: Any) -> Any:
    return jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)


def _any_width(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Keep JAX from cutting 64 bits to 32, as it does unless told otherwise."""
    return jax.enable_x64(True) if dtype.itemsize >= 8 else contextlib.nullcontext()


def _has_own_layout(array: Any) -> bool:
    """Tell whether the device holds the axes in another order than the usual one."""
    if array.ndim < 2 or (layout := array.format.layout) is None:
        return False
    return layout.major_to_minor != tuple(range(array.ndim))


def _distinct_shards(array: Any) -> list[Any]:
    """Return one of each set of this process's replicas."""
    vars(array).pop(_CACHED_SHARDS, None)
    shards = array.addressable_shards
    vars(array).pop(_CACHED_SHARDS, None)
    return list({str(shard.index): shard for shard in shards}.values())


def _places(array: Any, data: memoryview) -> list[tuple[Any, Any]]:
    """Pair each distinct shard with the part of `data` in which it is stored."""
    shards, elements = _distinct_shards(array), np.frombuffer(data, np.uint8).view(array.dtype)
    if array.is_fully_addressable:
        return [(shard, elements.reshape(array.shape)[(*shard.index, ...)]) for shard in shards]
    stacked = elements.reshape(len(shards), *array.sharding.shard_shape(array.shape))
    return [(shard, stacked[number, ...]) for number, shard in enumerate(shards)]

"""The shape and bytes of an array of any library. It imports none: whoever has an array has imported its library."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from rewriter.state.handler import window


class Array(NamedTuple):
    dtype: str
    shape: tuple[Any, ...]
    content: Callable[[], Any]
    """Returns a buffer of the values, or raises if there are none, as for a symbolic tensor."""
    name: str = ""
    """What the library itself calls it."""


def as_array(value: Any) -> Array | None:
    reader = _reader_for(type(value))  # type: ignore[arg-type]
    return reader(value) if reader else None


@functools.lru_cache(maxsize=4096)
def _reader_for(cls: type) -> Callable[[Any], Array] | None:
    for base in cls.__mro__:
        library, name = str(base.__module__).partition(".")[0], base.__name__
        if (library, name) == ("torch", "Tensor"):
            return _torch
        if library == "numpy" and name in ("ndarray", "generic"):
            return _numpy
        if library in ("tensorflow", "keras") and name in ("Tensor", "Variable"):
            return _tensorflow
        if library in ("jax", "jaxlib") and name in ("Array", "ArrayImpl"):
            return _numpy
    return None


def _numpy(value: Any) -> Array:
    return Array(str(value.dtype), tuple(value.shape), lambda: _bytes_of(value))


def _bytes_of(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    array = numpy.ascontiguousarray(value)
    if array.dtype.hasobject:  # Its bytes are addresses.
        return repr([item if isinstance(item, str | bytes | int | float) else None for item in array.flat]).encode()
    return array.reshape(-1).view(numpy.uint8)


def _tensorflow(value: Any) -> Array:
    shape = tuple(value.shape) if getattr(value.shape, "rank", 0) is not None else (None,)
    dtype = str(getattr(value.dtype, "name", value.dtype))
    return Array(dtype, shape, lambda: _bytes_of(value.numpy()), str(getattr(type(value), "path", "") and value.path))


def _torch(value: Any) -> Array:
    torch = sys.modules["torch"]

    def content() -> Any:
        tensor = value.detach()
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            return b"".join(bytes(_torch(part).content()) for part in (tensor.indices(), tensor.values()))
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.resolve_conj().resolve_neg()
        flat = tensor.cpu().reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        # `.numpy()` would mark the storage as not resizable, which the script could notice.
        return window(flat.data_ptr(), flat.numel() * flat.element_size()).tobytes() if _has_memory(flat) else b""

    is_shapeless = value.is_nested or isinstance(value, torch.nn.parameter.UninitializedTensorMixin)
    return Array(str(value.dtype).removeprefix("torch."), (None,) if is_shapeless else tuple(value.shape), content)


def _has_memory(tensor: Any) -> bool:
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError("the tensor has no memory of its own")
    return bool(tensor.numel())

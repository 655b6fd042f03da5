"""What `doctor`, `trace` and `verify` ask of Keras. Its devices and threads are those of its backend."""

from collections.abc import Iterator
from typing import Any

import keras

from rewriter.adapters._probing import Array, Watcher
from rewriter.adapters.numpy.probes import bytes_of

ARRAY_CLASSES = ("Variable",)


def built_with() -> dict[str, object]:
    return {"backend": keras.backend.backend()}


def determinism() -> dict[str, object]:
    return {"floatx": keras.backend.floatx(), "dtype policy": keras.mixed_precision.global_policy().name}


def problems() -> Iterator[tuple[str, str]]:
    if (backend := keras.backend.backend()) not in ("tensorflow", "torch", "jax"):
        yield f"`fit` is not saved on the backend {backend}", "set KERAS_BACKEND to tensorflow, torch or jax"


def watch_calls(watcher: Watcher) -> None:
    def applied(optimizer: Any, _: object) -> None:
        watcher.updated(optimizer, f"{type(optimizer).__name__}.apply")

    watcher.watch_method(keras.layers.Layer, "__call__", "model", like="call")
    watcher.watch_method(keras.optimizers.Optimizer, "__init__", "optimizer")
    name = "apply" if hasattr(keras.optimizers.Optimizer, "apply") else "apply_gradients"  # as before Keras 3
    watcher.watch_method(keras.optimizers.Optimizer, name, "optimizer", then=applied)


def as_array(value: Any) -> Array:
    path = getattr(type(value), "path", "") and value.path
    return Array(str(value.dtype), tuple(value.shape), lambda: bytes_of(value.numpy()), str(path))

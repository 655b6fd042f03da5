"""Keras's account of itself. Its devices and threads are those of its backend."""

from collections.abc import Iterator

import keras


def built_with() -> dict[str, object]:
    return {"backend": keras.backend.backend()}


def determinism() -> dict[str, object]:
    return {"floatx": keras.backend.floatx(), "dtype policy": keras.mixed_precision.global_policy().name}


def problems() -> Iterator[tuple[str, str]]:
    if (backend := keras.backend.backend()) != "tensorflow":
        yield f"resuming `fit` is made for the TensorFlow backend, not {backend}", "set KERAS_BACKEND=tensorflow"

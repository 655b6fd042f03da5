"""Keras's models and optimizers."""

from typing import Any

import keras

from rewriter.adapters.probes.calls import Watcher


def install(watcher: Watcher) -> None:
    def applied(optimizer: Any, _: object) -> None:
        watcher.updated(optimizer, f"{type(optimizer).__name__}.apply")

    watcher.watch_method(keras.layers.Layer, "__call__", "model", like="call")
    watcher.watch_method(keras.optimizers.Optimizer, "__init__", "optimizer")
    name = "apply" if hasattr(keras.optimizers.Optimizer, "apply") else "apply_gradients"  # as before Keras 3
    watcher.watch_method(keras.optimizers.Optimizer, name, "optimizer", then=applied)

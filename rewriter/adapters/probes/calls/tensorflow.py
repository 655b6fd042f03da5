"""TensorFlow's loaders and models."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from rewriter import debug
from rewriter.adapters.probes.calls import Watcher


def install(watcher: Watcher) -> None:
    def began(dataset: Any, iterator: Any) -> None:
        if tf.executing_eagerly():
            count = int(dataset.cardinality())
            watcher.began_drawing(iterator, "tf.data.Dataset" + (f", {count} batches" if count >= 0 else ""))

    watcher.undo.enter_context(eagerly())
    watcher.watch_method(tf.data.Dataset, "__iter__", "loader", then=began)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Run each `tf.function` as Python. Inside a graph there is neither a call to see nor a value."""
    before = tf.config.functions_run_eagerly()
    warnings.filterwarnings("ignore", "Even though the `tf.config.experimental_run_functions_eagerly`")
    ignored = warnings.filters[0]
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
        with debug.suppress(ValueError):
            warnings.filters.remove(ignored)  # type: ignore[attr-defined]

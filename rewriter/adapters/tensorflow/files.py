"""TensorFlow's summaries wait in a queue. The steps before a snapshot are not done again, so theirs are flushed."""

from __future__ import annotations

import weakref
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import summary_ops_v2

from rewriter.plugin import Host, require


def install(host: Host) -> None:
    if not host.tracks_outputs:
        return
    require(summary_ops_v2, "_ResourceSummaryWriter")
    writers: weakref.WeakSet[Any] = weakref.WeakSet()

    def begin(original: Any, writer: Any, *args: Any, **kwargs: Any) -> None:
        original(writer, *args, **kwargs)
        writers.add(writer)

    def flush() -> None:
        for writer in list(writers):
            if tf.executing_eagerly() and not getattr(writer, "_closed", False):
                writer.flush()

    host.wrap(summary_ops_v2._ResourceSummaryWriter, "__init__", begin)
    host.observe(flush=flush)

"""TensorFlow's summaries wait in a queue. The steps before a link are never done again, so theirs must be written."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.python.ops import summary_ops_v2

from rewriter import outputs
from rewriter.patching.patcher import require

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    if not outputs.is_following(process):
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

    process.patcher.wrap(summary_ops_v2._ResourceSummaryWriter, "__init__", begin)
    outputs.before_each_link(process, flush)

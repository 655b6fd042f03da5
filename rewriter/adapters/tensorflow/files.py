"""Tell the journal of the files that TensorFlow writes from C++, so that a resumed set-up does not find them."""

from __future__ import annotations

import os
import weakref
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.python.checkpoint import checkpoint
from tensorflow.python.lib.io import file_io
from tensorflow.python.ops import summary_ops_v2

from rewriter.runtime import outputs
from rewriter.runtime.patcher import require

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def install(process: Process) -> None:
    if not outputs.is_following(process):
        return
    require(summary_ops_v2, "_ResourceSummaryWriter")
    writers: weakref.WeakSet[Any] = weakref.WeakSet()

    def save(original: Any, saver: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
        prefix = _local(file_prefix) if tf.executing_eagerly() else None
        if prefix is None:
            return original(saver, file_prefix, *args, **kwargs)
        os.makedirs(os.path.dirname(prefix) or ".", exist_ok=True)
        with outputs.writing(process, f"{prefix}.index"), outputs.writing(process, f"{prefix}.data-00000-of-00001"):
            return original(saver, file_prefix, *args, **kwargs)

    def write(original: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        with outputs.writing(process, _local(filename)):
            original(filename, *args, **kwargs)

    def delete(original: Any, filename: Any) -> None:
        path = _local(filename)
        os.remove(path) if path and os.path.isfile(path) else original(filename)

    def begin(original: Any, writer: Any, *args: Any, **kwargs: Any) -> None:
        original(writer, *args, **kwargs)
        writers.add(writer)

    def flush() -> None:
        # The steps before a link are never done again, so their summaries must not die with the process.
        for writer in list(writers):
            if tf.executing_eagerly() and not writer._closed:
                writer.flush()

    process.patcher.wrap(checkpoint.TrackableSaver, "save", save)
    process.patcher.wrap(file_io, "atomic_write_string_to_file", write)
    process.patcher.wrap(file_io, "delete_file", delete)
    process.patcher.wrap(summary_ops_v2._ResourceSummaryWriter, "__init__", begin)
    outputs.before_each_link(process, flush)


def _local(name: Any) -> str | None:
    path = os.fsdecode(name) if isinstance(name, (str, bytes, os.PathLike)) else None
    return None if path is None or "://" in path else path

"""TensorFlow: seeds, random ops, `tf.data`, variables and `tf.distribute`.

Keras may be half imported when this runs, so nothing here may touch it. Nothing here starts TensorFlow's runtime or
draws a random number either, because a PyTorch script that only logs to TensorBoard comes here too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph

from rewriter.adapters.tensorflow import datasets, files, generators, objects, tensors, threads
from rewriter.adapters.tensorflow.calls import Calls
from rewriter.adapters.tensorflow.cursors import Cursors
from rewriter.adapters.tensorflow.determinism import Determinism
from rewriter.adapters.tensorflow.pipelines import Pipelines
from rewriter.adapters.tensorflow.random_ops import RandomOps
from rewriter.adapters.tensorflow.streams import Streams

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def install(process: Process) -> None:
    def is_tracing() -> bool:
        if tf.inside_function() and process.session and not process.session.active:
            process.warn("not-saved", "a training loop inside a `tf.function` is not being saved: loop around the call")
        return bool(tf.inside_function())

    process.tracing.append(is_tracing)
    process.patcher.set(
        autograph, "CONVERSION_RULES", (autograph.DoNotConvert("rewriter"), *autograph.CONVERSION_RULES)
    )
    threads.install(process)
    determinism = Determinism(process) if process.settings.deterministic else None
    if determinism:
        determinism.install()
    streams = Streams(process)
    pipelines = Pipelines(process, streams)
    cursors = Cursors(process, streams, pipelines)
    for part in (streams, RandomOps(process, streams), pipelines, cursors, Calls(process, determinism)):
        part.install()
    generators.install(process, streams)
    tensors.install(process)
    objects.install(process)
    files.install(process)
    datasets.install(process, pipelines, cursors)

"""TensorFlow: seeds, random ops, `tf.data`, variables and `tf.distribute`.

Keras may be half imported when this runs, so nothing here may touch it. Nothing here starts TensorFlow's runtime or
draws a random number either, because a PyTorch script that only logs to TensorBoard comes here too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import tensorflow as tf

from rewriter.patching.features import Feature, Moved
from rewriter.state.handler import Hidden

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    def is_tracing() -> bool:
        if tf.inside_function() and process.session and not process.session.active:
            process.warn("not-saved", "a training loop inside a `tf.function` is not being saved: loop around the call")
        return bool(tf.inside_function())

    with process.feature("seeding"):
        tf.random.set_seed(process.seed)
    with process.feature("passing our calls through `tf.function`"):
        process.tracing.append(is_tracing)
    with process.feature("keeping AutoGraph out of our calls"):
        from tensorflow.python.autograph.core import config as autograph

        rules = (autograph.DoNotConvert("rewriter"), *autograph.CONVERSION_RULES)
        process.patcher.set(autograph, "CONVERSION_RULES", rules)
    with process.feature("moving a `tf.data` iterator by replay"):
        process.handlers.register(tf.data.Iterator, Hidden("this release's `tf.data` iterators cannot be read"))
    with process.feature("saving variables and tensors", sole_saver_of=(tf.Variable, tf.Tensor)):
        from rewriter.adapters.tensorflow import tensors

        tensors.install(process)
    tracked = tf.Module.__mro__[-2]  # The base of all that a `tf.train.Checkpoint` can hold.
    with process.feature("saving modules, functions and checkpoints", sole_saver_of=(tracked,)):
        from rewriter.adapters.tensorflow import objects

        objects.install(process)
    process.install_features(
        __name__, threads="keeping the number of threads", files="keeping the files that TensorFlow writes"
    )
    _install_randomness(process)


def _install_randomness(process: Process) -> None:
    with process.feature("saving the random streams") as counting:
        from rewriter.adapters.tensorflow.streams import Streams

        streams = Streams(process)
        streams.install()
    with process.feature("saving the state of random ops") as drawing:
        from rewriter.adapters.tensorflow.random_ops import RandomOps

        drawing.needs(counting)
        RandomOps(process, streams).install()
    with process.feature("seeding each `tf.random.Generator`") as generating:
        from rewriter.adapters.tensorflow import generators

        generating.needs(counting)
        generators.install(process, streams)
    with process.feature("saving `tf.data` pipelines") as reading:
        from rewriter.adapters.tensorflow import datasets

        reading.needs(counting)
        datasets.install(process, streams)
    determinism = None
    if process.settings.deterministic:
        with process.feature("op determinism") as choosing:
            from rewriter.adapters.tensorflow.determinism import Determinism

            choosing.needs(drawing, generating)  # Without them it makes unseeded calls raise.
            determinism = Determinism(process, choosing)
            determinism.install()
    _keep_one(drawing, reading, *([choosing] if process.settings.deterministic else []))
    with process.feature("checking graphs for what a resume would get wrong"):
        from rewriter.adapters.tensorflow.calls import Calls

        Calls(process, determinism).install()


def _keep_one(drawing: Feature, *orderings: Feature) -> None:
    """Unless one of these orders them, a prefetching pipeline and the script would race for the counters of our ops."""

    def check() -> None:
        if not any(feature.on for feature in orderings):
            drawing.turn_off(Moved(f"it needs {orderings[0].purpose}"))

    for feature in orderings:
        feature.undo.append(check)
    check()

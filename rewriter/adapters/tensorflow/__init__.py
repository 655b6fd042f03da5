"""TensorFlow: seeds, random ops, `tf.data`, variables and `tf.distribute`.

Keras may be half imported when this runs, so nothing here may touch it. Nothing here starts TensorFlow's runtime or
draws a random number either, because a PyTorch script that only logs to TensorBoard comes here too.
"""

from __future__ import annotations

import tensorflow as tf

from rewriter.plugin import Host, Unreadable, Writer

_BUNDLE = (".index", ".data-*", "-*.index", "-*.data-*")
WRITERS = {
    "tensorflow": [
        Writer("train.Checkpoint.save", 1, "file_prefix", _BUNDLE, "keep"),
        Writer("saved_model.save", 1, "export_dir", ("/variables/variables.*",)),
        Writer("summary.create_file_writer", 0, "logdir", ("/events.out.tfevents.*.{pid}.*",), "keep", held=False),
        Writer("io.write_file", 0, "filename"),
        Writer("io.TFRecordWriter.__init__", 1, "path", held=True),
    ],
    "tensorflow.python.checkpoint.checkpoint": [Writer("TrackableSaver.save", 1, "file_prefix", _BUNDLE[:2])],
    # TensorFlow's file functions, with `tf.io.gfile` and its checkpoint bookkeeping above them, all end here.
    "tensorflow.python.lib.io._pywrap_file_io": [
        Writer("WritableFile", 0, how="update", held=True),
        *(Writer(name, 0, how="remove") for name in ("DeleteFile", "DeleteRecursively", "RenameFile")),
        *(Writer(name, 1) for name in ("CopyFile", "RenameFile")),
        *(Writer(name, 0, how="keep") for name in ("CreateDir", "RecursivelyCreateDir")),
    ],
}


def install(host: Host) -> None:
    def is_tracing() -> bool:
        if tf.inside_function() and host.run_id and not host.in_loop:
            host.warn("not-saved", "a training loop inside a `tf.function` is not being saved: loop around the call")
        return bool(tf.inside_function())

    with host.feature("seeding"):
        tf.random.set_seed(host.seed)
    with host.feature("passing our calls through `tf.function`"):
        host.pass_through_when(is_tracing)
    with host.feature("keeping AutoGraph out of our calls"):
        from tensorflow.python.autograph.core import config as autograph

        rules = (autograph.DoNotConvert("rewriter"), *autograph.CONVERSION_RULES)
        host.patch(autograph, "CONVERSION_RULES", rules)
    with host.feature("moving a `tf.data` iterator by replay"):
        host.register(tf.data.Iterator, Unreadable("this release's `tf.data` iterators cannot be read"))
    with host.feature("saving variables and tensors", sole_saver_of=(tf.Variable, tf.Tensor)):
        from rewriter.adapters.tensorflow import tensors

        tensors.install(host)
    tracked = tf.Module.__mro__[-2]  # The base of all that a `tf.train.Checkpoint` can hold.
    with host.feature("saving modules, functions and checkpoints", sole_saver_of=(tracked,)):
        from rewriter.adapters.tensorflow import objects

        objects.install(host)
    host.install_features(
        __name__, threads="keeping the number of threads", files="keeping the files that TensorFlow writes"
    )
    _install_randomness(host)


def _install_randomness(host: Host) -> None:
    with host.feature("saving the random streams") as counting:
        from rewriter.adapters.tensorflow.streams import SeedStreams

        streams = SeedStreams(host)
        streams.install()
    with host.feature("saving the state of random ops") as drawing:
        from rewriter.adapters.tensorflow.random_ops import RandomOps

        drawing.needs(counting)
        RandomOps(host, streams).install()
    with host.feature("seeding each `tf.random.Generator`") as generating:
        from rewriter.adapters.tensorflow import generators

        generating.needs(counting)
        generators.install(host, streams)
    with host.feature("saving `tf.data` pipelines") as reading:
        from rewriter.adapters.tensorflow import datasets

        reading.needs(counting)
        datasets.install(host, streams)
    determinism = None
    if host.deterministic:
        with host.feature("op determinism") as choosing:
            from rewriter.adapters.tensorflow.determinism import Determinism

            choosing.needs(drawing, generating)  # Without them it makes unseeded calls raise.
            determinism = Determinism(host, choosing)
            determinism.install()
    # Unless one of these orders them, a prefetching pipeline and the script would race for the counters of our ops.
    drawing.needs_one_of(reading, *([choosing] if host.deterministic else []))
    with host.feature("checking graphs for what a resume would get wrong"):
        from rewriter.adapters.tensorflow.calls import Calls

        Calls(host, determinism).install()

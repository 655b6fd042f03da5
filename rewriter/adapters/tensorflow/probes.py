"""What `doctor`, `trace`, `verify` and the run record ask of TensorFlow. See ../_probing.py."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from rewriter.adapters._probing import Array, Operation, Report, Watcher
from rewriter.adapters.numpy.probes import bytes_of
from rewriter.plugin import debug, require

ARRAY_CLASSES = ("Tensor", "Variable")


def devices() -> list[str]:
    return [
        f"{device.name.removeprefix('/physical_device:').lower()} {_model(device)}".strip()
        for device in tf.config.list_physical_devices()
    ]


def devices_in_use() -> list[str]:
    return [_model(device) or device.device_type for device in tf.config.get_visible_devices("GPU")]


def _model(device: object) -> str:
    return tf.config.experimental.get_device_details(device).get("device_name", "")


def built_with() -> dict[str, object]:
    build = tf.sysconfig.get_build_info()
    has_gpu = tf.test.is_built_with_gpu_support()
    return {
        # Its collectives go over gRPC, or NCCL, which every GPU build for Linux has. It has no call that tells more.
        "MPI": None,
        "Gloo": None,
        "NCCL": has_gpu and sys.platform == "linux",
        "CUDA": tf.test.is_built_with_cuda() and build.get("cuda_version", True),
        "cuDNN": tf.test.is_built_with_cuda() and build.get("cudnn_version", True),
        "ROCm": tf.test.is_built_with_rocm(),
        "XLA": tf.test.is_built_with_xla(),
    }


def threads() -> dict[str, object]:
    counts = {
        "intra-op": tf.config.threading.get_intra_op_parallelism_threads() or os.environ.get("TF_NUM_INTRAOP_THREADS"),
        "inter-op": tf.config.threading.get_inter_op_parallelism_threads() or os.environ.get("TF_NUM_INTEROP_THREADS"),
    }
    return {name: count or "one for each core" for name, count in counts.items()}


def determinism() -> dict[str, object]:
    return {
        "TF32": tf.config.experimental.tensor_float_32_execution_enabled(),
        "XLA auto-clustering": tf.config.optimizer.get_jit() or False,
    }


def problems() -> Iterator[tuple[str, str]]:
    if not tf.executing_eagerly():
        yield (
            "it runs as TensorFlow 1, whose sessions cannot be checkpointed",
            "install TensorFlow 2, unset TF2_BEHAVIOR",
        )


def watch_calls(watcher: Watcher) -> None:
    def began(dataset: Any, iterator: Any) -> None:
        if tf.executing_eagerly():
            count = int(dataset.cardinality())
            watcher.began_drawing(iterator, "tf.data.Dataset" + (f", {count} batches" if count >= 0 else ""))

    watcher.undo.enter_context(_eagerly())
    watcher.watch_method(tf.data.Dataset, "__iter__", "loader", then=began)


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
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


@contextlib.contextmanager
def watch_operations(report: Report) -> Iterator[None]:
    # TensorFlow builds its own debugger on these callbacks, but exports no name for them.
    from tensorflow.python.framework import op_callbacks

    require(op_callbacks, "add_op_callback", "remove_op_callback")

    def ran(
        op_type: str | bytes, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:  # Otherwise a node was only added to a graph.
            name = op_type.decode() if isinstance(op_type, bytes) else op_type
            values = [output for output in outputs or () if output.dtype not in (tf.resource, tf.variant)]
            result = values[0] if len(values) == 1 else values
            report(Operation(name, inputs, result, None, bool(values) and name != "Empty", "Random" in name))

    with _eagerly():
        op_callbacks.add_op_callback(ran)
        try:
            yield
        finally:
            op_callbacks.remove_op_callback(ran)


def as_array(value: Any) -> Array:
    shape = tuple(value.shape) if getattr(value.shape, "rank", 0) is not None else (None,)
    return Array(str(getattr(value.dtype, "name", value.dtype)), shape, lambda: bytes_of(value.numpy()))


class Profiler:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = folder if rank == 0 else folder / f"rank{rank}"
        self._is_running = self._is_recording = False
        self._step = contextlib.ExitStack()

    def warm_up(self) -> None:
        """It has no warm-up of its own, so it gets a session that is thrown away."""
        if not self._is_running:
            tf.profiler.experimental.start(str(self._folder))
            self._is_running = True

    def record(self, step: int) -> None:
        if not self._is_recording:
            if self._is_running:
                self.stop()
            self.warm_up()
            self._is_recording = True
        self._step.close()
        self._step.enter_context(tf.profiler.experimental.Trace("train", step_num=step, _r=1))

    def stop(self) -> None:
        self._step.close()
        self._is_running = False
        tf.profiler.experimental.stop(save=self._is_recording)

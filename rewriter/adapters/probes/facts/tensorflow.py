"""TensorFlow's account of itself."""

import os
import sys
from collections.abc import Iterator

import tensorflow as tf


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

"""MXNet has probes and no `install`: what `doctor` reports of it."""

import os
from collections.abc import Iterator

import mxnet


def devices() -> list[str]:
    return ["cpu", *(f"gpu:{index}" for index in range(mxnet.context.num_gpus()))]


def built_with() -> dict[str, object]:
    # Releases before 1.5 have no list of features, and none lists MPI or Gloo.
    features = mxnet.runtime.Features() if hasattr(mxnet, "runtime") else {}
    names = {"MPI": "MPI", "Gloo": "GLOO", "NCCL": "NCCL", "CUDA": "CUDA", "cuDNN": "CUDNN", "OpenMP": "OPENMP"}
    return {name: bool(features[key].enabled) if key in features else None for name, key in names.items()}


def threads() -> dict[str, object]:
    return {"CPU workers": os.environ.get("MXNET_CPU_WORKER_NTHREADS", "1")}


def determinism() -> dict[str, object]:
    defaults = {"MXNET_ENFORCE_DETERMINISM": "0", "MXNET_CUDNN_AUTOTUNE_DEFAULT": "1"}
    return {name: os.environ.get(name, default) for name, default in defaults.items()}


def problems() -> Iterator[tuple[str, str]]:
    if mxnet.context.num_gpus() and os.environ.get("MXNET_ENFORCE_DETERMINISM") != "1":
        yield "cuDNN may choose kernels that vary from run to run", "set MXNET_ENFORCE_DETERMINISM=1"

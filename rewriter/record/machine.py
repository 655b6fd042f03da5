"""What a run stands on: versions, devices, and the few variables that bear on the bits."""

from __future__ import annotations

import os
import sys
from typing import Any

import rewriter
from rewriter import debug
from rewriter.process.adapters import probes
from rewriter.workspace.computer import usable_cores

# The only variables whose values are ever recorded. Any other might be a secret.
VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG", "CUDA_VISIBLE_DEVICES", "KERAS_BACKEND", "MKL_CBWR", "MKL_NUM_THREADS", "NCCL_ALGO",
    "NCCL_PROTO", "NVIDIA_TF32_OVERRIDE", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHONHASHSEED",
    "TF_DETERMINISTIC_OPS", "TF_ENABLE_ONEDNN_OPTS", "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_XLA_FLAGS",
    "XLA_FLAGS",
)  # fmt: skip

# Libraries whose release can change the numbers.
_LIBRARIES = (
    "PIL", "accelerate", "albumentations", "cv2", "datasets", "deepspeed", "flax", "gym", "gymnasium", "horovod", "jax",
    "jaxlib", "keras", "lightning", "mxnet", "numpy", "optax", "pandas", "pytorch_lightning", "scipy", "sklearn",
    "tensorflow", "tf_keras", "timm", "tokenizers", "torch", "torchaudio", "torchvision", "transformers", "triton",
)  # fmt: skip
_WITH_DEVICES = ("torch", "tensorflow", "jax")


def versions() -> dict[str, str]:
    """Return the versions of the libraries that the script has imported."""
    found = {"python": sys.version.split()[0]}
    for name in _LIBRARIES:
        if isinstance(version := getattr(sys.modules.get(name), "__version__", None), str):
            found[name] = str(version)
    return found


def describe() -> dict[str, Any]:
    accelerators: list[str] = []
    for name in _WITH_DEVICES:
        if hasattr(sys.modules.get(name), "__version__"):
            accelerators += probes(name).devices_in_use()
    return {
        "versions": versions(),
        "detrain_rewrite": rewriter.__version__,
        "platform": " ".join(os.uname()[::2]) if hasattr(os, "uname") else sys.platform,
        "processor": _processor(),
        "cores": usable_cores(),
        "accelerators": accelerators,
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
    }


def _processor() -> str:
    with debug.suppress(OSError), os.fdopen(os.open("/proc/cpuinfo", os.O_RDONLY), "rb") as file:
        for line in file.read(2048).decode(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return os.uname().machine if hasattr(os, "uname") else os.environ.get("PROCESSOR_IDENTIFIER", "")


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Name what differs and could change the bits."""
    was = before.get("versions", {})
    pairs = [(name, was.get(name, version), version) for name, version in now["versions"].items()]
    pairs.append(("the processor", before.get("processor", now["processor"]), now["processor"]))
    old, new = (", ".join(each.get("accelerators", ())) or "none" for each in (before, now))
    pairs.append(("the accelerator", old, new))
    return [f"{name} was {old} and is now {new}" for name, old, new in pairs if old != new]

"""PyTorch's account of itself."""

import os
import shutil
from collections.abc import Iterator

import torch


def devices() -> list[str]:
    found = ["cpu"]
    found += [f"cuda:{index} {torch.cuda.get_device_name(index)}" for index in range(torch.cuda.device_count())]
    return found + ["mps"] * torch.backends.mps.is_available()


def devices_in_use() -> list[str]:
    return [torch.cuda.get_device_name()] if torch.cuda.is_initialized() else []


def built_with() -> dict[str, object]:
    distributed = torch.distributed
    return {
        "MPI": distributed.is_available() and distributed.is_mpi_available(),
        "Gloo": distributed.is_available() and distributed.is_gloo_available(),
        "NCCL": distributed.is_available() and distributed.is_nccl_available(),
        "CUDA": torch.version.cuda or False,
        "cuDNN": torch.backends.cudnn.is_available() and torch.backends.cudnn.version(),
        "ROCm": torch.version.hip or False,
        "MKL": torch.backends.mkl.is_available(),
        "oneDNN": torch.backends.mkldnn.is_available(),
    }


def threads() -> dict[str, object]:
    return {"intra-op": torch.get_num_threads(), "inter-op": torch.get_num_interop_threads()}


def determinism() -> dict[str, object]:
    return {
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "cudnn.deterministic": torch.backends.cudnn.deterministic,
        "float32 matmul precision": torch.get_float32_matmul_precision(),
        "CPU instructions": torch.backends.cpu.get_cpu_capability(),
    }


def problems() -> Iterator[tuple[str, str]]:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if shutil.which("nvidia-smi") and not hidden and not torch.cuda.is_available():
        cause = "this build does not fit the driver" if torch.version.cuda else "this build has no CUDA"
        yield f"there is an NVIDIA driver but no usable GPU: {cause}", "install the build that pytorch.org lists for it"
    workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG")
    if torch.version.cuda and workspace not in (None, ":4096:8", ":16:8"):
        yield f"CUBLAS_WORKSPACE_CONFIG={workspace} lets cuBLAS vary from run to run", "unset it, or set it to :4096:8"

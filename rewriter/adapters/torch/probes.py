"""What `doctor`, `trace`, `verify` and the run record ask of PyTorch. See ../_probing.py."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rewriter.adapters._probing import Array, Operation, Report, Watcher
from rewriter.plugin import debug, view_memory

ARRAY_CLASSES = ("Tensor",)
_UNWRITTEN = ("aten.empty", "aten.new_empty", "aten.resize", "aten.set_", "aten._unsafe_view")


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


def watch_calls(watcher: Watcher) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from torch.utils.data import DataLoader

    # Each class has a `step` of its own, which PyTorch itself replaces when the first instance is made.
    def watch_step(optimizer: Any, _: object = None) -> None:
        watcher.watch_method(type(optimizer), "step", "optimizer")

    def stepped(optimizer: Any, *_: object) -> None:
        watch_step(optimizer)  # It may be older than the trace.
        watcher.updated(optimizer, f"{type(optimizer).__name__}.step")

    def began(loader: Any, iterator: Any) -> None:
        watcher.began_drawing(iterator, _describe(loader))

    watcher.watch_method(torch.nn.Module, "__call__", "model", like="forward")
    watcher.watch_method(torch.optim.Optimizer, "__init__", "optimizer", then=watch_step)
    watcher.watch_method(DataLoader, "__init__", "loader")
    watcher.watch_method(DataLoader, "__iter__", "loader", then=began)
    watcher.undo.callback(register_optimizer_step_post_hook(stepped).remove)


def _describe(loader: Any) -> str:
    parts = [f"{type(loader).__name__} over {type(loader.dataset).__name__}"]
    with debug.suppress(TypeError, NotImplementedError):
        parts.append(f"{len(loader)} batches" + (f" of {loader.batch_size}" if loader.batch_size else ""))
    if isinstance(loader.sampler, torch.utils.data.RandomSampler):
        parts.append("shuffled")
    if loader.num_workers:
        parts.append(f"{loader.num_workers} workers")
    return ", ".join(parts)


def watch_operations(report: Report) -> Any:
    # PyTorch documents dispatch modes, yet keeps their base class in a private module.
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            began = time.perf_counter_ns()
            result = function(*args, **(kwargs or {}))
            name = str(function).removesuffix(".default")
            if not name.startswith("profiler."):
                # `lift_fresh` is a view in name only: it is how data from Python or NumPy comes in.
                computes = name == "aten.lift_fresh" or not (function.is_view or name.startswith(_UNWRITTEN))
                is_random = torch.Tag.nondeterministic_seeded in function.tags
                # The in-place operations on lists of tensors, which optimizers use, return nothing.
                outputs = args[0] if result is None and args else result
                report(Operation(name, args, outputs, began, computes, is_random))
            return result

    return Mode()


def as_array(value: Any) -> Array:
    def content() -> Any:
        tensor = value.detach()
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            return b"".join(bytes(as_array(part).content()) for part in (tensor.indices(), tensor.values()))
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.resolve_conj().resolve_neg()
        flat = tensor.cpu().reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        # `.numpy()` would mark the storage as not resizable, which the script could notice.
        return view_memory(flat.data_ptr(), flat.numel() * flat.element_size()).tobytes() if _has_memory(flat) else b""

    is_shapeless = value.is_nested or isinstance(value, torch.nn.parameter.UninitializedTensorMixin)
    return Array(str(value.dtype).removeprefix("torch."), (None,) if is_shapeless else tuple(value.shape), content)


def _has_memory(tensor: Any) -> bool:
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError("the tensor has no memory of its own")
    return bool(tensor.numel())


class Profiler:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._first: int | None = None
        self._is_running = False
        self._profile = torch.profiler.profile(schedule=self._action, on_trace_ready=self._export, record_shapes=True)

    def _action(self, step: int) -> object:
        actions = torch.profiler.ProfilerAction
        return actions.WARMUP if self._first is None else actions.RECORD

    def _export(self, profile: torch.profiler.profile) -> None:
        # TensorBoard's PyTorch plug-in looks for this ending, and Perfetto opens the file as it is.
        profile.export_chrome_trace(str(self._folder / f"rank{self._rank}.step{self._first}.pt.trace.json"))

    def warm_up(self) -> None:
        if not self._is_running:
            self._profile.start()
            self._is_running = True

    def record(self, step: int) -> None:
        self.warm_up()
        self._first = self._first or step
        self._profile.step_num = step - 1  # The trace then names each step by the run's own count.
        self._profile.step()

    def stop(self) -> None:
        self._profile.stop()

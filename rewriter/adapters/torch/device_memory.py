"""What an accelerator adds to saving tensors: work that is still under way, and captured graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.plugin import Disposable, Host, Recipe, Recreated, SaveLater, TypeHandler, Unsavable

_CAPTURES = "_detrain_captures"


def install(host: Host) -> None:
    def wait() -> None:
        if not host.is_worker:  # A forked worker may not touch a device.
            synchronize()

    host.observe(synchronize=wait)
    host.register(torch.cuda.Stream, Recreated(lambda stream: (new_stream, (stream.device, stream.priority))))
    host.register(torch.cuda.Event, Recreated(lambda _: (recorded_event, ())))
    with host.feature("the warning of CUDA graphs that cannot be saved"):
        host.wrap(torch.cuda.CUDAGraph, "capture_end", _count_capture)
        host.register(torch.cuda.CUDAGraph, GraphHandler())


def synchronize() -> None:
    """Wait for the devices that the script uses, and start no other."""
    for backend in (torch.cuda, getattr(torch, "xpu", None)):
        if backend and backend.is_initialized() and backend.is_available():
            if backend is torch.cuda and backend.is_current_stream_capturing():
                raise SaveLater("a CUDA graph is being captured")
            for index in range(backend.device_count()):
                if backend.memory_reserved(index) or _has_context(backend, index):
                    backend.synchronize(index)
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        torch.mps.synchronize()


def _has_context(backend: Any, index: int) -> bool:
    """With an allocator of the script's own, nothing public tells that a device is in use."""
    ask = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    return backend is torch.cuda and ask is not None and ask(index)


def new_stream(device: torch.device, priority: int) -> Any:
    return torch.cuda.Stream(device, priority)


def recorded_event() -> Any:
    """Whatever the old one marked is over. Its time is of no use in another process."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _count_capture(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    vars(graph)[_CAPTURES] = vars(graph).get(_CAPTURES, 0) + 1
    return original(graph, *args, **kwargs)


class GraphHandler(TypeHandler):
    """A graph is kernels and addresses. One that set-up captured stays valid, since tensors are written in place."""

    def fixed(self, obj: Any) -> object:
        return vars(obj).get(_CAPTURES, 0)

    def recipe(self, obj: Any) -> Recipe:
        if not self.fixed(obj):
            return type(obj), ()
        raise Unsavable("a CUDA graph that was captured inside the loop cannot be captured again; capture it in set-up")


def storage_of(tensor: Any) -> Any:
    """Return a tensor's storage, unless the script cannot read it either.

    Under `torch.compile(mode="reduce-overhead")` each run takes back the memory of the outputs of the run before.
    """
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except RuntimeError as error:
        if "CUDAGraph" in str(error):  # PyTorch has no error class for this.
            raise Disposable from error
        raise
    return storage

"""Make the tensors that the project allocates without filling them hold zeros.

A tensor that a checkpoint leaves out must be the same after each set-up, or the run is another experiment. Whatever
the allocator had left in a buffer that is not yet written would pass for changed data. PyTorch's own switch for this
fills every operation's result, and with NaN, so we patch instead, and only once the project's source asks for it.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from rewriter import debug
from rewriter.patching.lookalike import Lookalike
from rewriter.patching.patcher import require
from rewriter.process.observer import Observer
from rewriter.process.scanning import when_source_has
from rewriter.state.handler import window

if TYPE_CHECKING:
    from rewriter.engine.loops import Loop
    from rewriter.process import Process

_FUNCTIONS = re.compile(rb"\b(?<!np\.)(?<!numpy\.)(new_empty|empty_like|empty_strided|empty\((?!\)))|torch\.empty\b")
_CONSTRUCTORS = re.compile(rb"Tensor\((?![\[)])")
_LARGE_BYTES = 64 << 20


def install(process: Process) -> None:
    when_source_has(process, {_FUNCTIONS: _patch_functions, _CONSTRUCTORS: _clear_allocations_in_set_up})


def _patch_functions(process: Process) -> None:
    original_new_empty = torch.Tensor.new_empty

    def zeroing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        if not torch.compiler.is_compiling() and "out" not in kwargs and process.project.owns_frame(sys._getframe(2)):
            _clear(made)
        return made

    def new_empty(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return zeroing(original_new_empty, tensor, *args, **kwargs)

    require(torch.jit._builtins, "_register_builtin")
    process.handlers.register_plain(Lookalike)
    for name in ("empty", "empty_like", "empty_strided"):
        replacement = Lookalike(torch, name, zeroing)
        torch.jit._builtins._register_builtin(replacement, f"aten::{name}")  # TorchScript knows functions by their ids.
        process.patcher.set(torch, name, replacement)
    process.patcher.set(torch.Tensor, "new_empty", new_empty)


def _clear(tensor: Any) -> None:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        return
    if tensor.is_cpu and tensor.nbytes >= _LARGE_BYTES and tensor.is_contiguous():
        with debug.suppress(RuntimeError):  # Inside `vmap` it has no memory of its own.
            if not torch.frombuffer(window(tensor.data_ptr(), tensor.nbytes), dtype=torch.uint8).any():
                return  # Fresh pages are zero already, and writing would take them into use.
    with debug.suppress(RuntimeError):  # Some types have no operations at all.
        tensor.detach().zero_()


def _clear_allocations_in_set_up(process: Process) -> None:
    """`torch.FloatTensor(3, 4)` is a type's call and cannot be wrapped, but the CPU allocator has a switch."""
    if process.session and process.session.top.entered:
        return
    library = "libc10.dylib" if sys.platform == "darwin" else "libc10.so"
    try:
        loaded = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", library))
        switch = ctypes.c_bool.in_dll(loaded, "FLAGS_caffe2_cpu_allocator_do_zero_fill")
    except (OSError, ValueError):
        debug.swallowed()
        return  # Such a tensor, if never written, then passes for changed data, and the new run says so.

    class Switch(Observer):
        def entered(self, loop: Loop | None) -> None:
            switch.value = False

    switch.value = True
    process.observers.append(Switch())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: Switch().entered(None))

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
from typing import Any

import torch

from rewriter.plugin import Host, above, debug, require, view_memory

# A pattern that begins with a literal is far quicker to search for.
_FUNCTIONS = re.compile(
    rb"empty((?<=\bnew_empty)|(?<=torch\.empty)\b"
    rb"|(?<=\bempty)(?<!np\.empty)(?<!numpy\.empty)(_like|_strided|\((?!\))))"
)
_CONSTRUCTORS = re.compile(rb"Tensor\((?![\[)])")
_LARGE_BYTES = 64 << 20


def install(host: Host) -> None:
    host.when_source_has(_FUNCTIONS, lambda: _patch_functions(host))
    host.when_source_has(_CONSTRUCTORS, lambda: _clear_allocations_in_set_up(host))


def _patch_functions(host: Host) -> None:
    original_new_empty = torch.Tensor.new_empty

    def zeroing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        if not torch.compiler.is_compiling() and "out" not in kwargs and host.owns(above(2)):
            _clear(made)
        return made

    def new_empty(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return zeroing(original_new_empty, tensor, *args, **kwargs)

    require(torch.jit._builtins, "_register_builtin")
    for name in ("empty", "empty_like", "empty_strided"):
        replacement = host.stand_in(torch, name, zeroing)
        torch.jit._builtins._register_builtin(replacement, f"aten::{name}")  # TorchScript knows functions by their ids.
    host.patch(torch.Tensor, "new_empty", new_empty)


def _clear(tensor: Any) -> None:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        return
    if tensor.is_cpu and tensor.nbytes >= _LARGE_BYTES and tensor.is_contiguous():
        with debug.suppress(RuntimeError):  # Inside `vmap` it has no memory of its own.
            if not torch.frombuffer(view_memory(tensor.data_ptr(), tensor.nbytes), dtype=torch.uint8).any():
                return  # Fresh pages are zero already, and writing would take them into use.
    with debug.suppress(RuntimeError):  # Some types have no operations at all.
        tensor.detach().zero_()


def _clear_allocations_in_set_up(host: Host) -> None:
    """`torch.FloatTensor(3, 4)` is a type's call and cannot be wrapped, but the CPU allocator has a switch."""
    if not host.in_set_up:
        return
    library = "libc10.dylib" if sys.platform == "darwin" else "libc10.so"
    try:
        loaded = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", library))
        switch = ctypes.c_bool.in_dll(loaded, "FLAGS_caffe2_cpu_allocator_do_zero_fill")
    except (OSError, ValueError):
        debug.swallowed()
        return  # Such a tensor, if never written, then passes for changed data, and the new run says so.

    def turn_off(*_: object) -> None:
        switch.value = False

    switch.value = True
    host.observe(entered=turn_off, forked=turn_off)
    host.on_undo(turn_off)

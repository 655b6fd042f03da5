"""Accelerate's objects are plain Python, and its loader is a generator, which is saved with the batch that it has
fetched ahead. What is left is the state that it keeps for the whole process, and engines that keep theirs from us."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState

from rewriter.state.registry import HANDLE

if TYPE_CHECKING:
    from rewriter.process import Process

_OPAQUE = ("DEEPSPEED", "MEGATRON_LM", "XLA")


def install(process: Process) -> None:
    def prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if (engine := accelerator.distributed_type.name) in _OPAQUE:
            process.warn("engine", f"{engine} keeps state that we do not know of, so a resume may not be exact")
        return original(accelerator, *args, **kwargs)

    for cls in (AcceleratorState, PartialState):  # They describe this launch: its devices, ranks and backend.
        process.handlers.register(cls, HANDLE)
    process.patcher.wrap(Accelerator, "prepare", prepare)

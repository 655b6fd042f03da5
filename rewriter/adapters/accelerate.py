"""Accelerate's objects are plain Python, and its loader is a generator, which is saved with the batch that it has
fetched ahead. What is left is the state that it keeps for the whole process, and engines that keep theirs from us."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState

from rewriter.plugin import IGNORED, Host

_OPAQUE = ("DEEPSPEED", "MEGATRON_LM", "XLA")


def install(host: Host) -> None:
    def prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if (engine := accelerator.distributed_type.name) in _OPAQUE:
            host.warn("engine", f"{engine} keeps state that we do not know of, so a resume may not be exact")
        return original(accelerator, *args, **kwargs)

    for cls in (AcceleratorState, PartialState):  # They describe this launch: its devices, ranks and backend.
        host.register(cls, IGNORED)
    host.wrap(Accelerator, "prepare", prepare)

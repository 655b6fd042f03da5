"""Seed every device, and keep the process-wide state that changes the bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from rewriter.plugin import Host, Parts, Recipe, TypeHandler, view_memory

BACKENDS = ("cuda", "xpu")


def install(host: Host) -> None:
    def seed(original: Callable[[], int]) -> int:
        drawn = host.entropy() % 2**64
        torch.manual_seed(drawn)
        return drawn

    torch.manual_seed(host.seed)
    host.add_global_state("torch", _read, _write, lambda value: torch.manual_seed(value % 2**64))
    host.register(torch.Generator, GeneratorHandler())
    with host.feature("making `torch.seed` repeatable"):
        host.wrap(torch, "seed", seed)
        host.wrap(torch.random, "seed", seed)
    with host.feature("keeping the keys of hooks apart"):
        host.add_global_state("torch.hooks", lambda: RemovableHandle.next_id, _write_hook_id)
    with host.feature("keeping the number of threads"):
        if (threads := host.remember("torch threads", torch.get_num_threads())) != torch.get_num_threads():
            host.on_undo(functools.partial(torch.set_num_threads, torch.get_num_threads()))
            torch.set_num_threads(threads)


def to_bytes(state: torch.Tensor) -> bytes:
    return bytes(view_memory(state.data_ptr(), state.numel()))


def to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _read() -> dict[str, Any]:
    state = {
        "cpu": to_bytes(torch.get_rng_state()),
        "grad": torch.is_grad_enabled(),
        "dtype": torch.get_default_dtype(),
    }
    for name in BACKENDS:
        backend = getattr(torch, name, None)
        if backend is not None and backend.is_initialized():
            state[name] = [to_bytes(each) for each in backend.get_rng_state_all()]
    if torch.backends.mps.is_available():
        state["mps"] = to_bytes(torch.mps.get_rng_state())
    return state


def _write(state: dict[str, Any]) -> None:
    torch.set_rng_state(to_tensor(state["cpu"]))
    torch.set_grad_enabled(state["grad"])
    torch.set_default_dtype(state["dtype"])
    if "hooks" in state:  # Where earlier releases kept it.
        _write_hook_id(state["hooks"])
    for name in BACKENDS:
        backend = getattr(torch, name, None)
        if name in state and backend and (count := backend.device_count()):
            backend.init()  # Until then a state is only queued, and the queued seed would run after it.
            backend.set_rng_state_all([to_tensor(each) for each in state[name][:count]])
    if "mps" in state:
        torch.mps.set_rng_state(to_tensor(state["mps"]))


def _write_hook_id(saved: int) -> None:
    """A new hook must not take a restored one's key."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, saved)


class GeneratorHandler(TypeHandler):
    is_rng = True

    def read(self, obj: Any) -> Parts:
        return {"@": to_bytes(obj.get_state())}

    def write(self, obj: Any, parts: Parts) -> None:
        obj.set_state(to_tensor(parts["@"]))

    def recipe(self, obj: Any) -> Recipe:
        return (getattr, (torch, "default_generator")) if obj is torch.default_generator else (generator, (obj.device,))


def generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device)

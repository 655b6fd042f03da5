"""The seeds of CUDA and XPU. Until a device starts, PyTorch only queues them, and they cannot be read back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from rewriter.adapters.torch.seeding import BACKENDS
from rewriter.plugin import Host


def install(host: Host) -> None:
    queued = QueuedSeeds(host.seed)

    def from_entropy(seed_with: str, backend: Any, _: Callable[[], None]) -> None:
        getattr(backend, seed_with)(host.entropy() % 2**64)

    for name in BACKENDS:
        backend = getattr(torch, name)
        for suffix in ("", "_all"):
            wrap_both(host, backend, f"manual_seed{suffix}", functools.partial(queued.note, name, suffix))
            wrap_both(host, backend, f"seed{suffix}", functools.partial(from_entropy, f"manual_seed{suffix}", backend))
    host.add_global_state("torch.queued seeds", queued.read, queued.write)


def wrap_both(host: Host, backend: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a function under both of its names, such as `torch.cuda.seed` and `torch.cuda.random.seed`."""
    for owner in (backend, backend.random):
        host.wrap(owner, name, wrapper)


class QueuedSeeds:
    """For each backend, the last seed for all of its devices, and any later one for the current device."""

    def __init__(self, seed: int) -> None:
        self._seeds: dict[str, tuple[int, int | None]] = dict.fromkeys(BACKENDS, (seed, None))

    def note(self, name: str, for_all: str, original: Callable[[int], None], seed: int) -> None:
        original(seed)
        self._seeds[name] = (int(seed), None) if for_all else (self._seeds[name][0], int(seed))

    def read(self) -> dict[str, tuple[int, int | None]]:
        return {name: seeds for name, seeds in self._seeds.items() if not getattr(torch, name).is_initialized()}

    def write(self, saved: dict[str, tuple[int, int | None]]) -> None:
        now = self.read()
        for name, (for_all, for_current) in saved.items():
            if now.get(name) != (for_all, for_current):
                backend = getattr(torch, name)
                backend.manual_seed_all(for_all)
                if for_current is not None:
                    backend.manual_seed(for_current)

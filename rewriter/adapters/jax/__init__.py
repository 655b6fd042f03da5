"""JAX: its arrays and keys, the objects that describe and compile them, and XLA's flags.

JAX has no global RNG, so there is nothing to seed. Optax's states are named tuples of arrays, and need no more.
"""

from __future__ import annotations

import functools
from typing import Any

from rewriter.plugin import Host


def install(host: Host) -> None:
    host.install_features(
        __name__,
        settings="choosing deterministic kernels and saving its settings",
        placement="saving devices, meshes and shardings",
        arrays="saving arrays and keys",
        trees="finding weights in pytrees",
        tracing="passing through loops that it traces",
        functions="saving and checking jitted functions",
    )
    with host.feature("noticing other processes"):
        from jax._src import distributed  # Both `jax.distributed` and libraries call through this class.

        host.wrap(distributed.State, "initialize", functools.partial(_join, host))


def _join(host: Host, original: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    """Processes that compute together must resume from one step, so none may save on its own."""
    original(state, *args, **kwargs)
    host.found_ranks(state.process_id, state.num_processes, f"tcp://{state.coordinator_address}")

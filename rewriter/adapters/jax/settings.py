"""The settings that change the bits: XLA's flags, and JAX's own configuration."""

from __future__ import annotations

import os
from typing import Any

import jax
from jax._src import xla_bridge  # No public call tells when the backends start.

from rewriter.adapters.jax import probes
from rewriter.plugin import Host, debug, require


def install(host: Host) -> None:
    host.add_global_state("jax", probes.determinism, _configure)
    if host.deterministic and probes.has_gpu_plugin():
        _ask_for_deterministic_kernels(host)


def _configure(saved: dict[str, Any]) -> None:
    """The script may change a setting in mid-run, such as the precision of products for a last phase."""
    for name, value in probes.determinism().items():
        if saved.get(name, value) != value:
            jax.config.update(name, saved[name])


def _ask_for_deterministic_kernels(host: Host) -> None:
    """XLA reads its flags once, as the first backend starts. A script may set the variable anew until then."""

    def add_flag() -> None:
        if probes.chosen_kernels() is None:
            debug.log(f"JAX has a plug-in for GPUs, so {probes.DETERMINISTIC} is added to XLA_FLAGS")
            host.setenv("XLA_FLAGS", f"{os.environ.get('XLA_FLAGS', '')} {probes.DETERMINISTIC}".strip())

    def start_backend(original: Any, *args: Any, **kwargs: Any) -> Any:
        add_flag()
        return original(*args, **kwargs)

    require(xla_bridge, "_init_backend", "_backends")
    if not xla_bridge._backends:
        add_flag()
        host.wrap(xla_bridge, "_init_backend", start_backend)
    elif probes.chosen_kernels() is None:
        text = "JAX had started before us, so its GPU kernels may vary from run to run"
        host.warn("nondeterministic", f"{text}; add {probes.DETERMINISTIC} to XLA_FLAGS")

"""JAX has probes and no `install`: what `doctor` reports of it, and how its arrays are read."""

import importlib
import os
from collections.abc import Iterator

import jax

from rewriter.adapters.numpy.probes import as_array as as_array

ARRAY_CLASSES = ("Array", "ArrayImpl")
_DETERMINISTIC = ("--xla_gpu_deterministic_ops=true", "--xla_gpu_exclude_nondeterministic_ops=true")


def devices() -> list[str]:
    return [
        f"{device.platform}:{device.id} {device.device_kind}".removesuffix(f" {device.platform}")
        for device in jax.devices()
    ]


def built_with() -> dict[str, object]:
    # No public call tells which collectives a jaxlib has.
    return {
        "MPI": None,
        "Gloo": None,
        "NCCL": None,
        "jaxlib": importlib.import_module("jaxlib").__version__,
        "backend": jax.default_backend(),
    }


def determinism() -> dict[str, object]:
    names = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable", "jax_default_matmul_precision")
    return {name: getattr(jax.config, name) for name in names if hasattr(jax.config, name)}


def problems() -> Iterator[tuple[str, str]]:
    if jax.default_backend() == "gpu" and not any(flag in os.environ.get("XLA_FLAGS", "") for flag in _DETERMINISTIC):
        yield "XLA may choose GPU kernels that vary from run to run", f"add {_DETERMINISTIC[0]} to XLA_FLAGS"

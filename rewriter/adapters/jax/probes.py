"""What `doctor`, `trace`, `verify` and the run record ask of JAX."""

import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax

from rewriter.adapters._probing import Array
from rewriter.adapters.numpy.probes import bytes_of

ARRAY_CLASSES = ("ArrayImpl", "PRNGKeyArray")
DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
"""It rules out kernels that add in any order, and the choice of kernels by timing them."""
_CHOICE = re.compile(r"--xla_gpu_deterministic_ops(?:=(\S*))?")
_SETTINGS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable", "jax_default_matmul_precision")


def devices() -> list[str]:
    return [
        f"{device.platform}:{device.id} {device.device_kind}".removesuffix(f" {device.platform}")
        for device in jax.devices()
    ]


def devices_in_use() -> list[str]:
    """Several CPU devices count too, since their number decides how sums are split."""
    if not getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return []
    used = jax.local_devices()
    return [] if len(used) == 1 and used[0].platform == "cpu" else [f"{len(used)} x {used[0].device_kind} (JAX)"]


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
    return {name: getattr(jax.config, name) for name in _SETTINGS if hasattr(jax.config, name)}


def problems() -> Iterator[tuple[str, str]]:
    if jax.default_backend() != "gpu":
        return
    varies = "XLA may choose GPU kernels that vary from run to run"
    if chosen_kernels() is False:
        yield varies, "take --xla_gpu_deterministic_ops out of XLA_FLAGS"
    elif chosen_kernels() is None and not has_gpu_plugin():
        yield varies, f"add {DETERMINISTIC} to XLA_FLAGS"


def chosen_kernels() -> bool | None:
    """Tell whether XLA_FLAGS asks for deterministic kernels. None if it does not say."""
    choices = _CHOICE.findall(os.environ.get("XLA_FLAGS", ""))
    return choices[-1].lower() not in ("false", "0") if choices else None


def has_gpu_plugin() -> bool:
    """Tell, without starting a backend, whether JAX's support for CUDA or ROCm is installed."""
    spec = importlib.util.find_spec("jax_plugins")
    plugins = pkgutil.iter_modules(spec.submodule_search_locations or []) if spec else ()
    return any("cuda" in plugin.name or "rocm" in plugin.name for plugin in plugins)


def as_array(value: Any) -> Array:
    def content() -> Any:
        data = jax.random.key_data(value) if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else value
        if data.is_fully_addressable:
            return bytes_of(data)
        return b"".join(bytes_of(shard.data) for shard in data.addressable_shards)

    return Array(str(value.dtype), tuple(value.shape), content)

"""Devices, and the meshes and shardings that name them. None of them changes, and a device has no pickle of its own."""

from __future__ import annotations

import functools
import io
from typing import Any

import jax

from rewriter.plugin import Host, Inexact, Pickler, Recipe, TypeHandler, Unpickler, Unsavable


def install(host: Host) -> None:
    for cls in (jax.Device, jax.sharding.Mesh, jax.sharding.Sharding):
        host.register(cls, Placement())
    host.register_plain(jax.sharding.PartitionSpec, jax.sharding.AbstractMesh)
    host.on_undo(pack.cache_clear)
    host.on_undo(unpack.cache_clear)


class Placement(TypeHandler):
    def recipe(self, obj: Any) -> Recipe:
        return loads, (pack(obj),)


class _NamingDevices(Pickler):
    def persistent_id(self, obj: Any) -> Any:
        return (obj.platform, obj.id) if isinstance(obj, jax.Device) else None


class _FindingDevices(Unpickler):
    def persistent_load(self, name: Any) -> Any:
        platform, number = name
        missing = Inexact(f"it holds arrays for JAX's device {platform}:{number}, which this process does not have")
        try:
            devices = jax.devices(platform)
        except RuntimeError as error:
            raise missing from error
        for device in devices:
            if device.id == number:
                return device
        raise missing


def dumps(obj: Any) -> bytes:
    """Pickle something that may name devices, with each as its platform and number."""
    file = io.BytesIO()
    try:
        _NamingDevices(file, 5).dump(obj)
    except Exception as error:
        raise Unsavable(f"pickling it raised {error!r}") from error
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _FindingDevices(io.BytesIO(data)).load()


# Many arrays share each device or sharding.
pack, unpack = functools.lru_cache(256)(dumps), functools.lru_cache(256)(loads)

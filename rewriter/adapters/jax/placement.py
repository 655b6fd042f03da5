"""Devices, and the meshes and shardings that name them. None of them changes, and a device has no pickle of its own."""

from __future__ import annotations

import functools
import io
from typing import Any

import jax

from rewriter.plugin import Host, Inexact, Instance, Parts, Pickler, Recipe, Unpickler, Unsavable


def install(host: Host) -> None:
    names = ("Mesh", "AbstractMesh", "PartitionSpec", "Sharding")
    for cls in (jax.Device, *(getattr(jax.sharding, name) for name in names)):
        host.register(cls, Placement())
    host.on_undo(pack.cache_clear)
    host.on_undo(unpack.cache_clear)


class Placement(Instance):
    """The recipe is all that a restore needs. The parts serve checkpoints of earlier releases, which stored blanks."""

    def read(self, obj: Any) -> Parts:
        if isinstance(obj, jax.Device | jax.sharding.Sharding):
            return {}
        return {name: part for name, part in super().read(obj).items() if not _is_cache(type(obj), name)}

    def write(self, obj: Any, parts: Parts) -> None:
        if parts and super().read(obj).keys() == {"__class__"}:
            super().write(obj, parts)

    def recipe(self, obj: Any) -> Recipe:
        return loads, (pack(obj),)


def _is_cache(cls: type, name: str) -> bool:
    return isinstance(getattr(cls, name, None), functools.cached_property)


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

"""Flax. Its modules and states are ordinary objects around JAX's arrays, so this only says which are the weights."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import flax

from rewriter.adapters.jax import trees
from rewriter.plugin import Host, Instance, Weight, require


def install(host: Host) -> None:
    def on_nnx(nnx: ModuleType) -> None:
        require(nnx, "iter_graph", "RngState")
        host.register(nnx.Module, Module(host, nnx))

    host.register(flax.core.FrozenDict, Tree(host, "_hash"))  # The hash of a string is another in each process.
    host.on_import("flax.training.train_state", lambda module: host.register(module.TrainState, Tree(host)))
    host.on_import("flax.nnx", on_nnx)
    # Linen numbers its modules, and takes two with one number for the same.
    host.on_import("flax.ids", lambda ids: host.add_global_object("flax's module numbers", ids.uuid))


class Tree(Instance):
    """An object that is a pytree of weights. The attributes in `caches` are emptied by a restore."""

    def __init__(self, host: Host, *caches: str) -> None:
        self._host, self.ignored = host, frozenset(caches)

    def write(self, obj: Any, parts: dict[Any, Any]) -> None:
        super().write(obj, parts)
        for name in self.ignored:
            object.__setattr__(obj, name, None)

    def weights(self, obj: Any) -> dict[str, Weight] | None:
        return trees.weights_in(self._host, obj)


class Module(Instance):
    """An NNX module. Its weights are its variables and bare arrays, but for the keys and counts of its RNGs."""

    def __init__(self, host: Host, nnx: ModuleType) -> None:
        self._host, self._nnx = host, nnx

    def weights(self, obj: Any) -> dict[str, Weight] | None:
        leaves = []
        for path, node in self._nnx.iter_graph(obj):
            if not isinstance(node, self._nnx.RngState | self._nnx.Module):
                value = node.get_raw_value() if isinstance(node, self._nnx.Variable) else node
                leaves.append((".".join(map(str, path)), value))
        return trees.name_weights(self._host, leaves)

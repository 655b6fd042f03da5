"""Pytrees: the weights in one, for `checkpoints export`, and the definitions of their structure."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from rewriter.plugin import Host, Recipe, TypeHandler, Weight, debug, require

_MOST_LEAVES = 50_000
"""A tree with more is data."""


def install(host: Host) -> None:
    require(PyTreeDef, "from_node_data_and_children", "node_data")
    host.register(PyTreeDef, Structure())
    host.add_model_finder(functools.partial(weights_in, host))


def weights_in(host: Host, tree: Any) -> dict[str, Weight] | None:
    """Return the arrays of a pytree that may be a model's parameters, by their paths. Optax's states are left out."""
    if isinstance(tree, jax.Array):
        return None
    try:
        leaves = jax.tree.leaves(tree)
        if len(leaves) > _MOST_LEAVES or not any(map(_may_be_weight, leaves)):
            return None
        pairs = jax.tree_util.tree_leaves_with_path(tree, is_leaf=_is_optimizer_state)
    except Exception:  # Keys that cannot be sorted, a cycle, or the user's own way to flatten.
        debug.swallowed()
        return None
    if not any(_may_be_weight(leaf) for _, leaf in pairs):
        return None
    return name_weights(host, ((jax.tree_util.keystr(path, simple=True, separator="."), leaf) for path, leaf in pairs))


def name_weights(host: Host, leaves: Iterable[tuple[str, Any]]) -> dict[str, Weight]:
    """Say where each named array lies. Other leaves are passed over."""
    found: dict[str, Weight] = {}
    for name, leaf in leaves:
        if (handler := host.handler_of(leaf)) is None:
            continue
        weight = handler.layout(leaf)
        if weight is None and isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            weight = (leaf, "deleted" if leaf.is_deleted() else type(leaf).__name__, (), 0, ())
        if weight:
            while name in found:  # As for the keys "a.b" and "a", "b".
                name += "'"
            found[name] = weight
    return found


def _may_be_weight(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return False
    return bool(leaf.shape) and not leaf.is_deleted() and jax.dtypes.issubdtype(leaf.dtype, jax.numpy.inexact)


def _is_optimizer_state(node: Any) -> bool:
    return str(type(node).__module__).startswith("optax.")


class Structure(TypeHandler):
    """A `PyTreeDef` never changes. Its own pickle fails on the functions that a class may keep beside its leaves."""

    def recipe(self, obj: Any) -> Recipe:
        cls, extra = obj.node_data() or (None, None)
        is_list = type(extra) is list  # A recipe's lists are still empty when it is called.
        return structure, (cls, tuple(extra or ()) if is_list else extra, is_list, *obj.children())


def structure(cls: type | None, extra: Any, is_list: bool, *children: Any) -> Any:
    node = None if cls is None else (cls, list(extra) if is_list else extra)
    return PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, node, children)

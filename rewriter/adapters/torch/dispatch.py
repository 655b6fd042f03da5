"""Step in just before the kernel of one operator, however it is reached: from Python, autograd or compiled code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from rewriter.plugin import Feature, Host, require


def wrap_kernel(host: Host, feature: Feature, name: str, wrapper: Callable[..., Any]) -> None:
    """Make calls of `aten::name` go to `wrapper(kernel, *args, **kwargs)` for as long as the feature is on.

    Every call passes the dispatcher's `BackendSelect` key last before its device's kernel, and only operators that
    take no tensor have anything there. So the device's kernel stays registered, and can be replaced by others.
    """
    require(torch.ops.aten, name)
    operator, ours = getattr(torch.ops.aten, name).default, torch.DispatchKeySet(torch.DispatchKey.BackendSelect)
    require(operator, "redispatch")

    def call(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return feature.guard(functools.partial(operator.redispatch, keys - ours), wrapper)(*args, **kwargs)

    held = [torch.library.Library("aten", "IMPL")]
    held[0].impl(name, call, "BackendSelect", with_keyset=True)
    host.on_undo(held.clear)  # A registration lasts as long as its library, which this keeps alive.

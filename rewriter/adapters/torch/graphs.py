"""Autograd's graphs cannot be saved. Most that outlive a step are spent; a script that uses one again is noticed."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.plugin import Host, Iteration, SaveLater, debug, fall_back

_MOST_NODES = 50


class Graphs:
    """Learns whether the script carries an autograd graph from one step to the next. Saves then wait for its end."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._carried = False

    def follow(self, tensor: Any) -> None:
        """Called for a saved tensor that has a graph: learn whether the script later runs that graph backward."""
        node = tensor.grad_fn
        if type(node).__name__ == "_SeveredBackward" or _is_spent(node):
            return
        if self._carried:
            raise SaveLater("it belongs to an autograd graph that has yet to be run backward")
        if iteration := self._host.iteration:
            node.register_prehook(lambda _: self._found(iteration))

    def _found(self, iteration: Iteration) -> None:
        self._carried = True
        iteration.retract()


def _is_spent(root: Any) -> bool:
    """`backward` frees what the nodes saved, and reading that then raises."""
    waiting = [root]
    for _ in range(_MOST_NODES):
        if not waiting:
            break
        node = waiting.pop()
        try:
            for name in dir(node):
                if name.startswith("_raw_saved_") and not _has_hook(getattr(node, name)):
                    getattr(node, name.removeprefix("_raw"), None)  # A Python function's node has only the raw one.
        except RuntimeError:
            debug.swallowed()
            return True
        waiting += (following for following, _ in node.next_functions if following is not None)
    return False


def _has_hook(saved: Any) -> bool:
    """Reading such a tensor would run the script's code, or under `checkpoint` the forward pass. It is not freed."""
    return any(getattr(each, "unpack_hook", None) for each in (saved if isinstance(saved, tuple) else (saved,)))


class _Severed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, holder: list[torch.Tensor]) -> torch.Tensor:
        return holder[0]

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        fall_back("the script ran backward through a graph that was built before the checkpoint")


def severed(value: torch.Tensor) -> torch.Tensor:
    """Return the value with a graph that cannot be run, where silently giving no gradient would be wrong."""
    with torch.enable_grad():
        return _Severed.apply(torch.zeros((), requires_grad=True), [value])

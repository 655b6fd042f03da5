"""DDP regroups its gradient buckets by the order in which the first gradients arrive, and that changes the sums.

The reducer can be neither read nor written, so we note that order, and a resume shows it to the new reducer in passes
of zeros. There is no public way to run a pass without the model, hence the private methods that `install` names.
"""

from __future__ import annotations

import functools
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from rewriter.adapters.torch.models import ModuleHandler
from rewriter.plugin import IGNORED, WRAPS, Host, Parts, Recipe, Recreated, Unsavable, require

_MOST_PASSES = 4
"""The regrouping follows the first pass, or for a static graph the second."""


def install(host: Host) -> None:
    cls, dist = DistributedDataParallel, torch.distributed
    require(cls, "_pre_forward", "_post_forward", "_ddp_init_helper")
    handler = DdpWrapper(host)
    by_reducer: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()

    def make_reducer(original: Callable[..., None], ddp: Any, parameters: Any, sparse: Any, *args: Any) -> None:
        original(ddp, parameters, sparse, *args)
        handler.histories[ddp] = by_reducer[id(ddp.reducer)] = History(ddp, parameters, sparse)

    # Lightning calls these two itself, past the wrapper, when the script optimizes by hand.
    def prepare(original: Callable[..., None], reducer: Any, outputs: Any) -> None:
        if (history := by_reducer.get(id(reducer))) and not history.regrouped:
            history.begin_pass()
        original(reducer, outputs)

    def regroup(original: Callable[..., bool], reducer: Any) -> bool:
        if (regrouped := original(reducer)) and (history := by_reducer.get(id(reducer))):
            history.regrouped = True
        return regrouped

    host.wrap(cls, "_ddp_init_helper", make_reducer)
    host.wrap(dist.Reducer, "prepare_for_backward", prepare)
    host.wrap(dist.Reducer, "_rebuild_buckets", regroup)
    host.register(cls, handler)
    for handle in (dist.Reducer, dist.Logger, dist.Store, dist.Work):
        host.register(handle, IGNORED)
    world = Recreated(lambda _: (whole_world, ()))
    host.register(dist.ProcessGroup, lambda group: world if group is dist.group.WORLD else IGNORED)


def whole_world() -> Any:
    return torch.distributed.group.WORLD


class History:
    """The parameters, by index, whose gradients arrived in each pass that the reducer learned from."""

    def __init__(self, ddp: Any, parameters: list[torch.Tensor], sparse: list[bool]) -> None:
        self.parameters, self.sparse = parameters, sparse
        self.passes: list[list[int]] = []
        self.regrouped = False
        self.views: dict[int, torch.Tensor] = {}
        self._ddp = weakref.ref(ddp)
        # Hooks on the nodes that the reducer hooks, which leave no trace on the parameters.
        self._nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
        self._hooks = [node.register_hook(functools.partial(self._arrived, at)) for at, node in enumerate(self._nodes)]

    def _arrived(self, index: int, *_: Any) -> None:
        ddp = self._ddp()
        if ddp is None or self.regrouped or (ddp.find_unused_parameters and not ddp.static_graph):
            self._stop()
        elif ddp.require_forward_param_sync and self.passes:  # Otherwise the pass is under `no_sync`.
            self.passes[-1].append(index)

    def begin_pass(self) -> None:
        if len(self.done()) >= _MOST_PASSES:
            self._stop()
        elif self._hooks and (not self.passes or self.passes[-1]):
            self.passes.append([])

    def _stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def done(self) -> list[list[int]]:
        return [order for order in self.passes if order]


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, history: History, order: list[int]) -> torch.Tensor:
        context.history, context.order = history, order
        return anchor.clone()

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        for index in context.order:
            parameter = context.history.parameters[index]
            zeros = torch.zeros_like(parameter)
            torch.autograd.backward(parameter, zeros.to_sparse(1) if context.history.sparse[index] else zeros)
        return None, None, None


class DdpWrapper(ModuleHandler):
    phase = 1  # After the gradients.
    ignored = frozenset(
        {"reducer", "logger", "_has_rebuilt_buckets", "_static_graph_delay_allreduce_enqueued", "_lazy_init_ran"}
    )

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()

    def read(self, obj: Any) -> Parts:
        history = self.histories.get(obj)
        if history is None:
            return super().read(obj)
        grads = [each.grad for each in history.parameters] if obj.gradient_as_bucket_view else []
        viewing = tuple(index for index, grad in enumerate(grads) if grad is not None and _is_view(grad))
        learned = json.dumps([history.done(), history.regrouped])
        return {**super().read(obj), "@learned": learned, "@viewing": json.dumps(viewing)}

    def share(self, obj: Any) -> dict[str, Any]:
        return {WRAPS: obj.module}

    def recipe(self, obj: Any) -> Recipe:
        if obj.process_group is not torch.distributed.group.WORLD or obj._comm_hooks:
            raise Unsavable("a DistributedDataParallel with its own group or hook was made inside the loop")
        return super().recipe(obj)

    def needs_advance(self, obj: Any, parts: Parts) -> bool:
        return "@learned" in parts and self.read(obj).get("@learned") != parts["@learned"]

    def advance(self, obj: Any, parts: Parts) -> None:
        """Every rank comes here for the same snapshot, so the passes find their peers."""
        if obj not in self.histories:  # Made inside the loop, so it needs a reducer, as after unpickling.
            state = {name: part for name, part in parts.items() if not name.startswith(("@", "__"))}
            obj.__setstate__({**state, **dict.fromkeys(self.ignored, False)})
        history = self.histories[obj]
        passes, regrouped = json.loads(parts["@learned"])
        grads = [parameter.grad for parameter in history.parameters]
        obj.require_backward_grad_sync = True
        for parameter in history.parameters:
            parameter.grad = None
        with torch.enable_grad():
            for order in passes[len(history.done()) :]:
                anchor = torch.zeros((), device=history.parameters[0].device, requires_grad=True)
                obj._pre_forward(anchor)
                obj._post_forward(_Pass.apply(anchor, history, order)).backward()
        if regrouped and obj.reducer._rebuild_buckets():
            obj._has_rebuilt_buckets = True
        for index, (parameter, grad) in enumerate(zip(history.parameters, grads, strict=True)):
            if obj.gradient_as_bucket_view and parameter.grad is not None:
                history.views[index] = parameter.grad
            parameter.grad = grad

    def write(self, obj: Any, parts: Parts) -> None:
        super().write(obj, {name: part for name, part in parts.items() if not name.startswith("@")})
        history = self.histories.get(obj)
        # The reducer divides a gradient that lies in its bucket, and multiplies any other by the reciprocal.
        for index in json.loads(parts["@viewing"]) if history else ():
            assert history
            parameter = history.parameters[index]
            if index in history.views and parameter.grad is not None:
                parameter.grad = history.views[index].copy_(parameter.grad)


def _is_view(grad: torch.Tensor) -> bool:
    return grad._base is not None or grad.untyped_storage().nbytes() > grad.nbytes

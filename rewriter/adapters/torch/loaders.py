"""A loader with workers is saved whole: its sampler, the batches that are under way, and each worker's own state.

So moving it to a saved place loads no batch twice, and random augmentation goes on exactly. A loader without workers
is plain Python, and needs nothing from here. PyTorch has no public way to do any of this, so it uses the private
attributes that `install`, `_FIELDS` and `_MACHINERY` name.
"""

from __future__ import annotations

import copy
import itertools
import os
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from torch.utils.data import dataloader

from rewriter.adapters.torch import dealing, workers
from rewriter.plugin import IGNORED, Host, Inexact, Parts, Recipe, TypeHandler, blank, require, require_call

_FIELDS = ("_num_yielded", "_send_idx", "_rcvd_idx", "_task_info", "_tasks_outstanding", "_workers_status")
_MACHINERY = (
    "_base_seed", "_index_queues", "_persistent_workers", "_sampler_iter", "_shutdown", "_worker_queue_idx_cycle"
)  # fmt: skip
_NEWER_FIELDS = ("_workers_num_tasks",)


def install(host: Host) -> None:
    require(dataloader, "_BaseDataLoaderIter", "_MultiProcessingDataLoaderIter")
    cls = dataloader._MultiProcessingDataLoaderIter
    require(cls, "_get_data", "_shutdown_workers")
    # Our own calls pass these arguments and no others.
    require_call(cls.__init__, "iterator", "loader")
    require_call(cls._get_data, "iterator")
    require_call(cls._shutdown_workers, "iterator")
    workers.install(host)

    def begin(original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        original(iterator, *args, **kwargs)
        if "_detrain_seed" in vars(iterator):
            iterator._base_seed = vars(iterator).pop("_detrain_seed")

    def start(original: Callable[..., None], iterator: Any, loader: Any) -> None:
        # A copy, since a loader with persistent workers holds its iterator, and a cycle would keep them running.
        twin = blank(type(loader))
        vars(twin).update(vars(loader), _iterator=None)
        iterator._detrain = _Extras(twin)
        with workers.stoppable():
            original(iterator, loader)
        require(loader, "_iterator")
        require(iterator, *_FIELDS, *_MACHINERY)
        if not loader.__dict__.get("in_order", True):
            host.warn(
                "unordered", "a DataLoader with in_order=False gives its batches in an order that is not repeatable"
            )

    def get_data(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
        arrived = iterator._detrain.arrived
        return arrived.popleft() if arrived else original(iterator, *args, **kwargs)

    host.wrap(dataloader._BaseDataLoaderIter, "__init__", begin)
    host.wrap(cls, "__init__", start)
    host.wrap(cls, "_get_data", get_data)
    handler = IteratorHandler(host)
    host.register(cls, lambda iterator: handler if iterator._detrain.owner == os.getpid() else IGNORED)
    host.register(_Traffic, Traffic())


class _Extras:
    def __init__(self, loader: Any) -> None:
        self.loader, self.owner = loader, os.getpid()
        self.arrived: deque[Any] = deque()
        """Results that we took off the queue, and that the iterator has yet to see."""


def _ask(iterator: Any, requests: dict[int, workers.Request]) -> dict[int, Any]:
    """Return the workers' answers. Each answers after its earlier tasks, whose results are kept for the iterator."""
    arrived = iterator._detrain.arrived
    answers: dict[int, workers.Answer] = {}
    kept = list(arrived)
    arrived.clear()
    try:
        for number, request in requests.items():
            iterator._index_queues[number].put(request)
        while len(answers) < len(requests):
            key, data = iterator._get_data()
            if isinstance(key, workers.Answer):
                answers[key.worker] = key
            else:
                kept.append((key, data))
    finally:
        arrived.extend(kept)
    return answers


def _running(iterator: Any) -> list[int]:
    if iterator._shutdown:
        return []
    return [number for number, live in enumerate(iterator._workers_status) if live or iterator._persistent_workers]


class _Traffic:
    """Stands for all that depends on the workers' pace: their states, the queues, and the iterator's books on those.

    No two runs agree on this at a baseline, so it is saved whole. Only a save looks; a baseline does not wait.
    """

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.saved: dict[str, Any] = {}
        self.problem: str | None = None


class Traffic(TypeHandler):
    def recipe(self, obj: _Traffic) -> Recipe:
        iterator, own = obj.iterator, vars(obj.iterator)
        answers = _ask(iterator, {number: workers.Request() for number in _running(iterator)})
        obj.problem = next((answer.problem for answer in answers.values() if answer.problem), None)
        saved = {
            "fields": {name: copy.copy(own[name]) for name in (*_FIELDS, *_NEWER_FIELDS) if name in own},
            "arrived": [] if iterator._shutdown else list(iterator._detrain.arrived),
            "states": {number: answer.state for number, answer in answers.items()},
            # A whole turn leaves the cycle where it was.
            "turns": [next(iterator._worker_queue_idx_cycle) for _ in iterator._workers_status],
            "over": iterator._shutdown,
        }
        return traffic, (saved,)

    def unreadable(self, obj: _Traffic) -> str | None:
        return obj.problem


def traffic(saved: dict[str, Any]) -> _Traffic:
    made = _Traffic(None)
    made.saved = saved  # It is still empty, and is filled in place.
    return made


class IteratorHandler(dealing.Dealt, TypeHandler):
    phase = 2

    def read(self, obj: Any) -> Parts:
        return {
            "sampler": obj._sampler_iter,
            "@seed": obj._base_seed,
            "@loader": obj._detrain.loader,
            "@traffic": _Traffic(obj),
            **({"@drawn": vars(obj)[dealing.LOG]} if dealing.LOG in vars(obj) else {}),
        }

    def ranked_parts(self, obj: Any) -> Collection[Any]:
        return "sampler", "@seed", "@traffic", "@drawn"

    def go_on_with(self, obj: Any, batches: list[Any], log: dict[str, Any]) -> None:
        if not obj._shutdown:
            extras = obj._detrain
            dealing.restart_workers(obj, extras.loader, batches, log)
            obj._detrain.loader = extras.loader

    def recipe(self, obj: Any) -> Recipe:
        return idle, (type(obj),)

    def needs_advance(self, obj: Any, parts: Parts) -> bool:
        return obj._shutdown and (not parts["@traffic"].saved["over"] or obj._detrain.loader is None)

    def advance(self, obj: Any, parts: Parts) -> None:
        obj._detrain_seed = parts["@seed"]
        dataloader._MultiProcessingDataLoaderIter.__init__(obj, parts["@loader"])

    def write(self, obj: Any, parts: Parts) -> None:
        saved = parts["@traffic"].saved
        if saved["over"]:
            obj._shutdown_workers()
        running = _running(obj)
        requests = {number: workers.Request(saved["states"].get(number, workers.ENDED)) for number in running}
        if problem := next((answer.problem for answer in _ask(obj, requests).values() if answer.problem), None):
            raise Inexact(problem)
        for number in set(running) - saved["states"].keys():
            obj._index_queues[number].put(None)  # It had come to the end of its share.
        obj._detrain.arrived = deque(saved["arrived"])
        obj._sampler_iter, obj._worker_queue_idx_cycle = parts["sampler"], itertools.cycle(saved["turns"])
        vars(obj).update(saved["fields"])
        vars(obj).update({dealing.LOG: parts["@drawn"]} if "@drawn" in parts else {})


def idle(cls: type) -> Any:
    made = blank(cls)
    made._shutdown, made._detrain = True, _Extras(None)
    return made

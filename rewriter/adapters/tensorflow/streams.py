"""Where TensorFlow's random ops get their seeds: counters that a checkpoint can read.

A stock kernel keeps its counter where nothing can reach it. Eager calls count in Python instead, and graphs count in a
variable. Each stream is a key, made from the global seed and the stream's label, and the number of draws so far.
"""

from __future__ import annotations

import os
import pickle
import random
import weakref
from collections import Counter
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash
from tensorflow.python.distribute import device_util
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util, gen_resource_variable_ops, resource_variable_ops
from tensorflow.python.saved_model import save_context

from rewriter.plugin import Host, require

MARK = "detrain_stream"
"""The name of every counter, and of the ops that touch one."""

Label = tuple[Any, ...]


def key_of(*labels: object) -> int:
    return xxhash.xxh32_intdigest(repr(labels).encode()) >> 1


def can_draw() -> bool:
    """An exported graph keeps the stock ops, and so does a graph of TensorFlow 1, which no counter outlives."""
    if context.executing_eagerly():
        return True
    return bool(ops.executing_eagerly_outside_functions() and not save_context.in_save_context())


class SeedStreams:
    """All the counters of this process, which are saved as global state."""

    def __init__(self, host: Host) -> None:
        self._host, self._pid = host, os.getpid()
        self._seed = 0
        self._eager: Counter[Label] = Counter()
        self._variables: dict[Label, Any] = {}
        self._waiting: dict[Label, list[int]] = {}
        """Restored counters whose graph has not been traced yet."""
        self._sites: weakref.WeakKeyDictionary[Any, Counter[Label]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        # The context's own generator still gives the seeds of `shuffle` and of the few ops with no stateless form.
        require(context.Context, "_set_global_seed", "_internal_operation_seed")
        require(context.context(), "_seed", "_rng")
        self._host.wrap(context.Context, "_set_global_seed", self._set_global_seed)
        self._host.add_global_state("tensorflow", self._read, self._write, self._reseed)
        self._reseed(self._host.seed)

    def key(self, *labels: object) -> int:
        return key_of(self._seed, *labels)

    def draw(self, op: str = "", op_seed: int | None = None) -> Any:
        """Return the next seed for a stateless op: two int32, since XLA takes no others."""
        if context.executing_eagerly():
            label: Label = () if op_seed is None else (op, op_seed)
            count = self._eager[label]
            self._eager[label] = count + 1
            return tf.constant(np.array([self.key("eager", label), count]).astype(np.int32))
        handle = self._variable(self._label(op, op_seed)).handle
        with ops.name_scope(MARK):
            before = gen_resource_variable_ops.read_variable_op(handle, tf.int64)
            with ops.control_dependencies([before]):
                gen_resource_variable_ops.assign_add_variable_op(handle, tf.constant([0, 1], tf.int64))
            return tf.cast(before, tf.int32)

    def _label(self, op: str, op_seed: int | None) -> Label:
        graph = ops.get_default_graph()
        # XLA reaches only the variables of the device that it compiles for.
        device = "/device:CPU:0"
        if control_flow_util.GraphOrParentsInXlaContext(graph):
            device = device_util.current() or ""
        if op_seed is None:
            return ((), device)
        # Two calls with one op seed give the same numbers in a graph, which scripts use to crop an image and its mask
        # alike. So each call has its own counter, named in a way that does not depend on the order of tracing.
        while getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        sites = self._sites.setdefault(graph, Counter())
        sites[op, op_seed] += 1
        return ((op, op_seed), device, graph.name, sites[op, op_seed])

    def _first(self, label: Label) -> list[int]:
        return [self.key("graph", label[0] or label), 0]

    def _variable(self, label: Label) -> Any:
        if label not in self._variables:
            value = self._waiting.pop(label, None) or self._first(label)
            # Not `tf.Variable`: a strategy would mirror it, and `tf.function` would take it for the script's.
            with ops.init_scope(), ops.device(None), ops.device(label[1] or None):
                made = resource_variable_ops.ResourceVariable(value, dtype=tf.int64, trainable=False, name=MARK)
            made.handle.detrain_counter = (weakref.ref(made), bool(label[0]))
            self._variables[label] = made
        return self._variables[label]

    def _set_global_seed(self, original: Any, ctx: Any, seed: Any) -> None:
        if seed is None:  # The script asks for fresh entropy.
            seed = self._host.entropy() % 2**31
        original(ctx, seed)
        self._set(int(seed), {}, {})

    def _reseed(self, seed: int) -> None:
        # Not `set_seed`, which calls into a runtime that a forked worker must leave alone.
        ctx = context.context()
        ctx._seed, ctx._rng = seed, random.Random(seed)
        self._set(seed, {}, {})

    def _set(self, seed: int, eager: dict[Label, int], graph: dict[Label, list[int]]) -> None:
        self._seed, self._eager, self._waiting = seed, Counter(eager), dict(graph)
        if self._variables and os.getpid() == self._pid:
            with ops.init_scope():
                for label, variable in self._variables.items():
                    variable.assign(self._waiting.pop(label, None) or self._first(label))

    def _read(self) -> dict[str, Any]:
        graph = dict(self._waiting)
        if os.getpid() == self._pid:
            graph.update((label, variable.numpy().tolist()) for label, variable in self._variables.items())
        generator = pickle.dumps(context.context()._rng.getstate())
        return {"seed": self._seed, "eager": dict(self._eager), "graph": graph, "generator": generator}

    def _write(self, saved: dict[str, Any]) -> None:
        ctx = context.context()
        ctx._seed = saved["seed"]
        ctx._rng.setstate(pickle.loads(saved["generator"]))
        self._set(saved["seed"], saved["eager"], saved["graph"])


def counter_of(handle: Any) -> tuple[Any, bool] | None:
    """If the handle is a counter's, return the variable, and whether it serves an op with a seed of its own."""
    found = getattr(handle, "detrain_counter", None)
    return found and (found[0](), found[1])

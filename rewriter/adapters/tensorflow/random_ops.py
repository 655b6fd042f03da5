"""Send TensorFlow's stateful random ops to their stateless twins, seeded from `SeedStreams`."""

from __future__ import annotations

import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops, random_seed
from tensorflow.python.ops import candidate_sampling_ops, gen_image_ops, gen_random_ops, image_ops_impl
from tensorflow.python.ops import gen_stateless_random_ops as stateless
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model import save

from rewriter.adapters.tensorflow.streams import MARK, SeedStreams, can_draw, counter_of, key_of
from rewriter.plugin import Host, require


def _shuffle(value: Any, seed: Any, name: str | None) -> Any:
    value = tf.convert_to_tensor(value)
    if value.shape.rank == 0:
        return value
    # XLA has no stateless shuffle. Ties among 52 random bits are too rare to matter.
    keys = stateless.stateless_random_uniform(tf.shape(value)[:1], seed, tf.float64)
    return tf.gather(value, tf.argsort(keys), name=name)


def _truncated(shape: Any, means: Any, stdevs: Any, minvals: Any, maxvals: Any, seed: Any, name: str | None) -> Any:
    # The stateful op takes one parameter for each row, whereas the stateless one broadcasts from the right.
    rows = tf.concat([[-1], tf.ones([tf.size(shape) - 1], tf.int32)], 0)
    parameters = (tf.reshape(value, rows) for value in (means, stdevs, minvals, maxvals))
    return stateless.stateless_parameterized_truncated_normal(shape, seed, *parameters, name=name)


def _each(shape: Any, parameter: Any) -> Any:
    """The stateful ops draw `shape` samples for each parameter, and the stateless ones `shape` in all."""
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameter)], 0)


def _gamma(shape: Any, alpha: Any, seed: Any, name: str | None) -> Any:
    return stateless.stateless_random_gamma_v2(_each(shape, alpha), seed, alpha, name=name)


def _poisson(shape: Any, rate: Any, dtype: Any, seed: Any, name: str | None) -> Any:
    return stateless.stateless_random_poisson(_each(shape, rate), seed, rate, dtype, name=name)


_TWINS: dict[str, Callable[..., Any]] = {
    "multinomial": stateless.stateless_multinomial,
    "parameterized_truncated_normal": _truncated,
    "random_gamma": _gamma,
    "random_poisson_v2": _poisson,
    "random_shuffle": _shuffle,
    "random_standard_normal": stateless.stateless_random_normal,
    "random_uniform": stateless.stateless_random_uniform,
    "random_uniform_int": stateless.stateless_random_uniform_int,
    "truncated_normal": stateless.stateless_truncated_normal,
}
_BOX = "sample_distorted_bounding_box_v2"


class RandomOps:
    """The public functions are bound under many names, so the generated ops beneath them are the place to step in."""

    def __init__(self, host: Host, streams: SeedStreams) -> None:
        self._host, self._streams = host, streams
        self._asked = threading.local()

    def install(self) -> None:
        host = self._host
        host.wrap(random_seed, "get_seed", self._get_seed)
        for name, twin in _TWINS.items():
            self._replace(gen_random_ops, name, twin)
        self._replace(gen_image_ops, _BOX, gen_image_ops.stateless_sample_distorted_bounding_box)
        host.patch(image_ops_impl, "config", _NoSeedNeeded(image_ops_impl.config))
        host.patch(candidate_sampling_ops, "random_seed", types.SimpleNamespace(get_seed=self._new_kernel))
        host.wrap(save._AugmentedGraphView, "_breadth_first_traversal", _with_counters)
        require(pfor, "_pfor_converter_registry", "_fallback_converter", "wrap")
        host.wrap(pfor, "_is_stateful_pfor_op", _is_stateful)
        stock = pfor._pfor_converter_registry
        ours = {"ReadVariableOp": _read_for_each, "AssignAddVariableOp": _add_once}
        chosen = {op: functools.partial(_convert, own, stock.get(op)) for op, own in ours.items()}
        host.patch(pfor, "_pfor_converter_registry", {**stock, **chosen})

    def _get_seed(self, original: Any, op_seed: Any) -> Any:
        # The op is told only a mixture of the seeds, from which a seed of its own cannot be told apart.
        self._asked.seed = None if op_seed is None else int(op_seed)
        if not context.executing_eagerly() and (graph := ops.get_default_graph()).seed is None:
            graph.seed = self._streams.key("session")
        seeds = original(op_seed)
        if not context.executing_eagerly() and can_draw():
            ops.get_default_graph()._seed_used = False  # Or `tf.data` warns of a seed that we do not use.
        return seeds

    def _new_kernel(self, op_seed: Any) -> Any:
        """The samplers have no stateless twin. Called eagerly with new seeds, each is a new kernel, with no past."""
        if not context.executing_eagerly():
            return random_seed.get_seed(op_seed)
        return tuple(self._streams.draw("sampler", op_seed and int(op_seed)).numpy().tolist())

    def _replace(self, module: Any, op: str, twin: Callable[..., Any]) -> None:
        require(module, op)
        parameters = inspect.signature(getattr(module, op)).parameters
        defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}

        def replaced(original: Any, *args: Any, **kwargs: Any) -> Any:
            op_seed = vars(self._asked).pop("seed", None)
            if not can_draw():
                return original(*args, **kwargs)
            given = {**defaults, **dict(zip(parameters, args, strict=False)), **kwargs}
            seeds = given.pop("seed"), given.pop("seed2")
            if op == _BOX and not any(seeds):  # The one op that does not ask for seeds when it has none.
                op_seed = None
            return twin(**given, seed=self._streams.draw(op, op_seed))

        self._host.wrap(module, op, replaced)


class _NoSeedNeeded:
    """Stands for `config` in the image ops, which under determinism refuse a random crop that has no seed."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return bool if name == "is_op_determinism_enabled" else getattr(self._config, name)


def _with_counters(original: Any, view: Any) -> Any:
    """A concrete function that was traced before an export holds counters, which the exported object must own."""
    found = original(view)
    functions = (each for each in found[0] if isinstance(each, tf.types.experimental.ConcreteFunction))
    held = {id(handle): counter_of(handle) for function in functions for handle in function.captured_inputs}
    counters = [counter[0] for counter in held.values() if counter]
    view._children_cache[view.root].update((f"{MARK}_{number}", each) for number, each in enumerate(counters))
    return original(view) if counters else found


def _is_stateful(original: Any, op: Any) -> bool:
    return bool(original(op) or (getattr(op, "type", None) == "ReadVariableOp" and MARK in op.name))


def _convert(ours: Any, stock: Any, given: Any) -> Any:
    """Vectorize an op for `tf.vectorized_map`, which would otherwise give every row the same seed."""
    if MARK in given.op.name:
        return ours(given)
    return stock(given) if stock else pfor._fallback_converter(given)


def _read_for_each(given: Any) -> Any:
    value = tf.raw_ops.ReadVariableOp(resource=given.unstacked_input(0), dtype=tf.int64)
    rows = tf.range(tf.cast(given.pfor.loop_len_vector[0], tf.int64))
    return pfor.wrap(value + rows[:, None] * [key_of(given.op.name) | 1, 0], True)


def _add_once(given: Any) -> Any:
    return tf.raw_ops.AssignAddVariableOp(resource=given.unstacked_input(0), value=given.unstacked_input(1))

"""A `tf.data` pipeline as the ops that made it, so that it can be made again with other seeds.

A stock pipeline hides how often it has been shuffled, and its random maps run ahead of the script by however much the
clock allows. Here each pass gets a pipeline of its own, whose seeds follow from the number of the pass. So any pass can
be made again without those before it.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops, gen_resource_variable_ops, lookup_ops

from rewriter.adapters.tensorflow.graphs import Traced

OPS = {
    name: function
    for module in (gen_dataset_ops, gen_experimental_dataset_ops)
    for name, function in vars(module).items()
    if name.partition("_v")[0].endswith("_dataset") or name in ("dummy_seed_generator", "dummy_memory_cache")
    if not name.startswith(("reduce_", "save_", "register_", "initialize_", "unwrap_", "wrap_"))
    if not name.endswith("_fallback")
}
"""The stock ops that make a dataset."""

MAPS = {"map_dataset", "parallel_map_dataset", "parallel_map_dataset_v2"}
AFRESH = ("reshuffle_each_iteration", "rerandomize_each_iteration")
_STRIDE = 0x9E3779B97F4B


class Trait(enum.IntFlag):
    """What holds for a stage, and so for every stage after it."""

    VARIES = 1
    """Each pass differs."""
    LOCKSTEP = 2
    """It must not run ahead of the script, or in parallel."""
    PYTHON = 4
    BUFFERED = 8
    """What Python gave may wait inside it."""
    CACHED = 16


@dataclasses.dataclass(frozen=True)
class Private:
    """Stands for a captured random state. Each pass, or each element of a map, gets a copy with contents of its own."""

    salt: int
    size: int
    dtype: Any

    def copy(self, turn: Any) -> Any:
        seed = tf.stack([tf.constant(self.salt, tf.int64), tf.cast(turn, tf.int64)])
        value = tf.raw_ops.StatelessRandomUniformFullInt(shape=[self.size], seed=seed, dtype=tf.int64)
        handle = gen_resource_variable_ops.var_handle_op(self.dtype, [self.size], shared_name=context.anonymous_name())
        gen_resource_variable_ops.assign_variable_op(handle, tf.cast(value, self.dtype))
        return handle


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands for the empty resource in whose place an op makes its own."""

    op: str


Turns = Callable[["Stage"], Any]


class Stage:
    """One call of an op that makes a dataset. Among its arguments are the stages before it."""

    def __init__(self, op: str, arguments: dict[str, Any], device: str) -> None:
        self.op, self.arguments, self.device = op, arguments, device
        self.traits = Trait(0)
        self.serial: int | None = None
        """Names the count of passes, in a stage that is itself random."""
        self.variant: Any = None

    def values(self) -> Iterator[Any]:
        for value in self.arguments.values():
            yield from value if isinstance(value, list) else (value,)

    def keeps(self) -> bool:
        return self.op.startswith(("cache_", "snapshot_"))

    def lasting(self) -> Any:
        """Return the dataset that stands for all passes. A cache's input is the same whenever it comes to be filled."""
        if self.variant is None:
            with tf.init_scope():
                self.variant = self._make(lambda _: 0, frozen=True) if self.keeps() else self._make(None, frozen=False)
        return self.variant

    def build(self, turns: Turns | None, frozen: bool = False) -> Any:
        """Return the dataset for one pass. `turns` is asked once for each use of a random stage."""
        if turns is None or not self.traits & Trait.VARIES:
            return self.lasting()
        return self._make(turns, frozen and self.op != "repeat_dataset")

    def _make(self, turns: Turns | None, frozen: bool) -> Any:
        turn = turns(self) if turns and self.serial is not None else 0
        per_element = self.op in MAPS and any(isinstance(value, Private) for value in self.values())

        def resolve(value: Any) -> Any:
            if isinstance(value, list):
                return [resolve(item) for item in value if not (per_element and isinstance(item, Private))]
            if isinstance(value, Stage):
                return value.build(turns, frozen)
            if isinstance(value, Private):
                return value.copy(turn)
            if isinstance(value, Placeholder):
                return OPS[value.op]()
            if isinstance(value, Traced):
                return value.function
            if isinstance(value, lookup_ops.LookupInterface):
                return value.resource_handle
            return value.handle if isinstance(value, tf.Variable) else value

        with tf.device(self.device):
            given = {name: resolve(value) for name, value in self.arguments.items()}
            for name in AFRESH:
                if given.get(name):
                    given["seed2"] += tf.cast(turn, tf.int64) * _STRIDE
                    given[name] = not frozen
            if per_element:
                self._seed_each_element(given, turn, frozen)
            return OPS[self.op](**given)

    def _seed_each_element(self, given: dict[str, Any], turn: Any, frozen: bool) -> None:
        """Zip the input with seeds. The map then shares no state, so it can stay parallel and be prefetched."""
        traced, captured = self.arguments["f"], self.arguments["other_arguments"]
        if traced.seeded is None:
            with tf.init_scope():
                traced.seeded = _seeded(traced.function, captured)
        number = {"output_types": [tf.int64], "output_shapes": [[]]}
        seeds = OPS["random_dataset_v2"](
            1, tf.cast(turn, tf.int64), OPS["dummy_seed_generator"](), rerandomize_each_iteration=not frozen, **number
        )
        inputs = traced.function.graph.inputs[: -len(captured)]
        given["f"] = traced.seeded
        given["input_dataset"] = OPS["zip_dataset"](
            [given["input_dataset"], seeds],
            output_types=[*(each.dtype for each in inputs), tf.int64],
            output_shapes=[*(each.shape for each in inputs), []],
        )


def _seeded(function: Any, captured: list[Any]) -> Any:
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in function.graph.inputs]
    count = len(specs) - len(captured)
    shared = [spec for spec, value in zip(specs[count:], captured, strict=True) if not isinstance(value, Private)]

    def seeded_map(*given: Any) -> Any:
        others = iter(given[count + 1 :])
        held = [value.copy(given[count]) if isinstance(value, Private) else next(others) for value in captured]
        # Calling it would pass the function's own captures.
        results = [each.dtype for each in function.graph.outputs]
        return tf.raw_ops.StatefulPartitionedCall(args=[*given[:count], *held], Tout=results, f=function)

    traced = tf.function(seeded_map, autograph=False, experimental_attributes={"_tf_data_function": True})
    return traced.get_concrete_function(*specs[:count], tf.TensorSpec([], tf.int64), *shared)

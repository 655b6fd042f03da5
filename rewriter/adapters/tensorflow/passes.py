"""One pass through a `tf.data` pipeline: its place, and the stages that start it and count its elements."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_resource_variable_ops

from rewriter.adapters.tensorflow import determinism
from rewriter.adapters.tensorflow.stages import OPS, Private, Stage, Trait


class Cursor:
    """The place of one iterator. `turns` says, for each random stage, how many passes came before this one."""

    def __init__(self, stage: Stage, turns: tuple[int, ...], structure: dict[str, Any]) -> None:
        self.stage, self.turns, self.structure = stage, turns, structure
        self.counted = 0
        self.tally: Any = None
        """A variable that the pipeline itself counts in, once graphs draw from it out of Python's sight."""
        self.hidden: str | None = None
        self.pinned = False
        """It cannot be started again."""
        self.digest: int | None = 0
        """Of all that it gave, if Python code made that and no graph drew from it."""
        self.strayed = False
        """A replay gave other elements."""
        self.generators: dict[str, Any] | None = None
        """The global RNGs as the pipeline's Python code sees them, if it has its own."""
        self.sources: dict[tuple[Any, int], None] = {}

    def taken(self) -> int:
        if self.tally is None:
            return self.counted
        return int(gen_resource_variable_ops.read_variable_op(self.tally, tf.int64)[0])

    def live_sources(self) -> list[tuple[dict[int, Any], int]]:
        """Return where the running generators of `from_generator` are kept."""
        self.sources = {(state, key): None for state, key in self.sources if key in state._iterators}
        return [(state._iterators, key) for state, key in self.sources]


def cursor_of(handle: Any) -> Cursor | None:
    return getattr(handle, "detrain_cursor", None)


def tallied(cursor: Cursor, variant: Any) -> Any:
    """Put a stage that counts requests at the end. A selector sees each one, whatever the elements are like."""
    number = {"output_types": [tf.int64], "output_shapes": [[]]}
    if not cursor.stage.traits & Trait.LOCKSTEP:
        variant = OPS["prefetch_dataset"](variant, 1, legacy_autotune=False, **cursor.structure)
    cursor.tally = Private(0, 1, tf.int64).copy(0)
    gen_resource_variable_ops.assign_variable_op(cursor.tally, tf.constant([cursor.counted], tf.int64))
    endless = OPS["range_dataset"](0, 2**63 - 1, 1, **number)
    selector = OPS["map_dataset"](endless, [cursor.tally], _counting(), use_inter_op_parallelism=False, **number)
    return OPS["directed_interleave_dataset"](selector, [variant], stop_on_empty_dataset=True, **cursor.structure)


def open_pass(start: Any, cursor: Cursor, variant: Any, handle: Any, *args: Any, **kwargs: Any) -> Any:
    """Op determinism makes a pipeline that has any state run in lockstep. Ours needs that only where it is shared."""
    stage = cursor.stage
    lockstep = bool(stage.traits & Trait.LOCKSTEP)
    is_stock = variant is stage.variant  # Its optimized form is kept from one pass to the next.
    if is_on_host(stage) and not (is_stock and determinism.is_on()):
        options = _options(prefetch=cursor.tally is None and not lockstep)
        with tf.device(stage.device):
            variant = OPS["options_dataset"](variant, options, **cursor.structure)
    with determinism.required(lockstep or (is_stock and determinism.is_on())):
        return start(variant, handle, *args, **kwargs)


@functools.cache
def _options(prefetch: bool) -> bytes:
    options = tf.data.Options()
    options.deterministic = True
    if not prefetch:
        options.experimental_optimization.inject_prefetch = False
    return bytes(options._to_proto().SerializeToString())


@functools.cache
def _counting() -> Any:
    def count(number: Any, tally: Any) -> Any:
        gen_resource_variable_ops.assign_add_variable_op(tally, tf.ones([1], tf.int64))
        return tf.zeros_like(number)

    traced = tf.function(count, autograph=False, experimental_attributes={"_tf_data_function": True})
    return traced.get_concrete_function(tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.resource))


def is_on_host(stage: Stage) -> bool:
    return "CPU" in stage.device

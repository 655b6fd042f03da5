"""Record each `tf.data` op as a `Stage`, and count the passes through the random ones."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import Counter
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.util import random_seed
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops, lookup_ops, script_ops

from rewriter.adapters.tensorflow.calls import check_random_ops
from rewriter.adapters.tensorflow.graphs import Traced
from rewriter.adapters.tensorflow.stages import AFRESH, MAPS, OPS, Placeholder, Private, Stage, Trait, Turns
from rewriter.adapters.tensorflow.streams import SeedStreams, can_draw, counter_of, key_of
from rewriter.plugin import Host, require

# The variables of `keras.random.SeedGenerator` and `tf.random.Generator`.
_RANDOM_STATES = ("seed_generator_state", "StateVar")
_CHANGEABLE = (tf.Variable, lookup_ops.MutableHashTable, lookup_ops.DenseHashTable)
# Stages that hold no element back between two requests.
_UNBUFFERED = (
    "assert_ auto_shard batch_ concatenate_ directed_ filter_ ignore_ map_ options_ padded_ parallel_batch "
    "parallel_map prefetch_ repeat_ shard_ skip_ take_ zip_"
)


def stage_of(variant: Any) -> Stage | None:
    found = getattr(variant, "detrain_stage", None)
    return found if isinstance(found, Stage) else None


def tagged(stage: Stage) -> Any:
    """Return the stage's dataset as a tensor that leads back to it. Tensors are not collected from a cycle."""
    variant = stage.lasting()
    copy = variant._copy_to_device(variant.device)  # The one way to a second tensor that runs no op.
    copy.detrain_stage = stage
    return copy


class Pipelines:
    """Wraps the ops that make a dataset, and keeps the counts of passes as global state."""

    def __init__(self, host: Host, streams: SeedStreams) -> None:
        self._host, self._streams = host, streams
        self._made = 0
        self._passes: Counter[int] = Counter()
        self._tables: weakref.WeakSet[Any] = weakref.WeakSet()
        self.random: weakref.WeakSet[Stage] = weakref.WeakSet()

    def install(self) -> None:
        require(script_ops, "_py_funcs")
        for op, stock in OPS.items():
            module = gen_dataset_ops if hasattr(gen_dataset_ops, op) else gen_experimental_dataset_ops
            self._host.wrap(module, op, functools.partial(self._record, op, stock))
        for op in ("reduce_dataset", "dataset_to_single_element"):
            self._host.wrap(gen_dataset_ops, op, self._consume)
        self._host.wrap(lookup_ops.LookupInterface, "__init__", self._note_table)
        self._host.wrap(random_seed, "get_seed", self._get_seed)
        self._host.add_global_state("tensorflow.data", self._read, self._write)

    def next_turn(self, stage: Stage) -> int:
        assert stage.serial is not None
        self._passes[stage.serial] += 1
        return self._passes[stage.serial] - 1

    def fresh(self, variant: Any) -> Any:
        """Return the dataset for a new pass, which a graph makes anew each time that it runs."""
        if isinstance(variant, (list, tuple)):
            return type(variant)(self.fresh(each) for each in variant) if any(map(stage_of, variant)) else variant
        stage = stage_of(variant)
        if stage is None or not stage.traits & Trait.VARIES or not can_draw():
            return variant
        return stage.build(self.next_turn if context.executing_eagerly() else self._drawn_turns())

    def _drawn_turns(self) -> Turns:
        first, uses = self._wide_seed(), Counter[Stage]()

        def turn(stage: Stage) -> Any:
            uses[stage] += 1
            return first + (uses[stage] << 48)

        return turn

    def _wide_seed(self) -> Any:
        return tf.raw_ops.StatelessRandomUniformFullInt(shape=[], seed=self._streams.draw(), dtype=tf.int64)

    def _get_seed(self, original: Any, seed: Any) -> Any:
        """With only a global seed, a shuffle that a graph makes would come out the same each time that it is made."""
        if seed is not None or context.executing_eagerly() or not can_draw():
            return original(seed)
        return tf.constant(1, tf.int64), self._wide_seed()

    def _note_table(self, original: Any, table: Any, *args: Any, **kwargs: Any) -> None:
        """A function captures only a table's handle, which a checkpoint could not name."""
        original(table, *args, **kwargs)
        self._tables.add(table)

    def _consume(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*map(self.fresh, args), **{name: self.fresh(value) for name, value in kwargs.items()})

    def _record(self, op: str, stock: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(_parameters(stock), args, strict=False)), **kwargs}
        if "deterministic" in _parameters(stock):
            given["deterministic"] = "true"
        if "sloppy" in given:
            given["sloppy"] = False
        if not context.executing_eagerly():
            return self._consume(stock, **given)
        variant = stock(**given)
        if op.startswith("dummy_"):
            variant.detrain_stage = Placeholder(op)
            return variant
        functions = [value for value in given.values() if isinstance(value, tf.types.experimental.ConcreteFunction)]
        for function in functions:
            check_random_ops(self._host, function)
        variables = {id(each.handle): each for function in functions for each in function.variables if _is_single(each)}
        stage = Stage(op, {name: self._describe(value, variables) for name, value in given.items()}, variant.device)
        self._classify(stage)
        if not stage.keeps():
            stage.variant = variant
        return tagged(stage)

    def _describe(self, value: Any, variables: dict[int, Any]) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._describe(item, variables) for item in value]
        if isinstance(value, tf.types.experimental.ConcreteFunction):
            return Traced(value)
        if not isinstance(value, tf.Tensor):
            return value
        variable, has_own_seed = counter_of(value) or (variables.get(id(value)), False)
        if variable is None:
            owners = (table for table in self._tables if vars(table).get("_resource_handle_value") is value)
            return getattr(value, "detrain_stage", None) or next(owners, value)
        if not counter_of(value) and not variable.name.partition(":")[0].endswith(_RANDOM_STATES):
            return variable
        # The stage takes a stream of its own from the state, which moves on so that the next stage gets another.
        state = variable.numpy()
        if has_own_seed:
            state = np.array([state[0], 0])
        else:
            variable.assign_add(np.eye(len(state), dtype=state.dtype)[1])
        return Private(key_of(state.tolist()) << 31 | key_of(state.tolist(), 1), len(state), variable.dtype)

    def _classify(self, stage: Stage) -> None:
        is_random = any(stage.arguments.get(name) for name in AFRESH)
        for value in stage.values():
            if isinstance(value, Stage):
                stage.traits |= value.traits
        if stage.traits & Trait.PYTHON and not stage.op.startswith(tuple(_UNBUFFERED.split())):
            stage.traits |= Trait.BUFFERED
        for value in stage.values():
            if isinstance(value, Traced) and value.callbacks:
                stage.traits |= Trait.PYTHON | Trait.LOCKSTEP
                is_random = True
            elif isinstance(value, _CHANGEABLE) or (isinstance(value, Private) and stage.op not in MAPS):
                stage.traits |= Trait.LOCKSTEP
            is_random |= isinstance(value, Private)
        if is_random:
            self._made += 1
            stage.serial = self._made
            stage.traits |= Trait.VARIES
            self.random.add(stage)
        if stage.keeps():
            stage.traits = stage.traits & ~Trait.VARIES | Trait.CACHED

    def _read(self) -> tuple[int, dict[int, int]]:
        alive = {stage.serial for stage in self.random}
        self._passes = Counter({serial: count for serial, count in self._passes.items() if serial in alive})
        return self._made, dict(self._passes)

    def _write(self, saved: tuple[int, dict[int, int]]) -> None:
        self._made, self._passes = saved[0], Counter(saved[1])


@functools.cache
def _parameters(op: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(op).parameters)


def _is_single(variable: Any) -> bool:
    return isinstance(variable, tf.Variable) and not isinstance(variable, tf.distribute.DistributedValues)

"""Follow every `tf.data` iterator from its creation: which pass it is, and how many elements it has given."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash
from tensorflow.python.data.ops import dataset_ops, iterator_ops, multi_device_iterator_ops
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_dataset_ops, gen_optional_ops

from rewriter.adapters.tensorflow.passes import Cursor, cursor_of, is_on_host, open_pass, tallied
from rewriter.adapters.tensorflow.pipelines import Pipelines, stage_of
from rewriter.adapters.tensorflow.stages import OPS, Stage, Trait
from rewriter.adapters.tensorflow.streams import SeedStreams
from rewriter.plugin import Host, require

_IGNORE_EXTERNAL_STATE = 1


class Cursors:
    """Gives each iterator a `Cursor`.

    Iterators are made and read through a few generated ops, whichever class or strategy holds them.
    """

    def __init__(self, host: Host, streams: SeedStreams, pipelines: Pipelines) -> None:
        self._host, self._streams, self._pipelines = host, streams, pipelines
        self._forced: tuple[int, ...] | None = None
        self._reading: Cursor | None = None
        self._for_devices = False

    def install(self) -> None:
        wrap = self._host.wrap
        require(dataset_ops.DatasetV2, "_GeneratorState")
        tf.function(lambda: None, experimental_attributes={"_tf_data_function": True})  # It refuses an unknown one.
        self._make_iterator = gen_dataset_ops.make_iterator
        wrap(gen_dataset_ops, "anonymous_iterator_v3", _note_structure)
        wrap(gen_dataset_ops, "anonymous_multi_device_iterator_v3", _note_structure)
        wrap(gen_dataset_ops, "make_iterator", self._start)
        wrap(gen_dataset_ops, "multi_device_iterator_init", self._start)
        wrap(gen_dataset_ops, "iterator_get_next", self._get_next)
        wrap(gen_dataset_ops, "iterator_get_next_as_optional", self._get_next)
        wrap(gen_dataset_ops, "serialize_iterator", _serialize)
        wrap(gen_dataset_ops, "deserialize_iterator", _deserialize)
        wrap(iterator_ops.IteratorSpec, "_to_components", self._to_components)
        wrap(multi_device_iterator_ops.OwnedMultiDeviceIterator, "__init__", self._spread)
        wrap(dataset_ops.DatasetV2._GeneratorState, "get_iterator", self._note_source)

    @contextlib.contextmanager
    def repeating(self, turns: tuple[int, ...]) -> Iterator[None]:
        """Make the next iterator that is created the pass with these turns."""
        self._forced = turns
        try:
            yield
        finally:
            self._forced = None

    def _start(self, original: Any, variant: Any, handle: Any, *args: Any, **kwargs: Any) -> Any:
        stage = stage_of(variant)
        if stage is None or not context.executing_eagerly() or not hasattr(handle, "detrain_structure"):
            return original(self._pipelines.fresh(variant), handle, *args, **kwargs)
        forced, self._forced = self._forced, None
        turns: list[int] = []

        def turn(random: Stage) -> int:
            turns.append(self._pipelines.next_turn(random) if forced is None else forced[len(turns)])
            return turns[-1]

        variant = stage.build(turn)
        cursor = handle.detrain_cursor = Cursor(stage, tuple(turns), handle.detrain_structure)
        is_whole = original.__name__ == self._make_iterator.__name__
        # A device's share and a generator's items cannot be had twice, so these cannot wait to be counted.
        cursor.pinned = self._for_devices or bool(stage.traits & Trait.PYTHON)
        if is_whole and cursor.pinned and is_on_host(stage):
            variant = tallied(cursor, variant)
        if stage.traits & Trait.PYTHON and not is_whole:
            cursor.hidden = "a strategy runs this pipeline's Python code ahead of the training step"
        elif stage.traits & Trait.BUFFERED:
            cursor.generators = self._own_generators(cursor)
        return open_pass(original, cursor, variant, handle, *args, **kwargs)

    def _spread(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._for_devices = True
        try:
            original(*args, **kwargs)
        finally:
            self._for_devices = False

    def _to_components(self, original: Any, spec: Any, iterator: Any) -> Any:
        self._hand_to_graph(iterator._iterator_resource)
        return original(spec, iterator)

    def _hand_to_graph(self, handle: Any) -> None:
        cursor = cursor_of(handle)
        if cursor is None:
            return
        cursor.digest = None
        if cursor.generators:
            cursor.hidden = "a `tf.function` draws from a pipeline that buffers what Python code gives"
        if cursor.tally is not None:
            return
        if cursor.pinned or not is_on_host(cursor.stage):
            cursor.hidden = "a `tf.function` draws from this iterator, where its steps cannot be counted"
            return
        turns = iter(cursor.turns)
        with tf.init_scope(), tf.device(cursor.stage.device):
            variant = OPS["skip_dataset"](cursor.stage.build(lambda _: next(turns)), cursor.counted, **cursor.structure)
            open_pass(self._make_iterator, cursor, tallied(cursor, variant), handle)

    def _get_next(self, original: Any, handle: Any, *args: Any, **kwargs: Any) -> Any:
        cursor = cursor_of(handle)
        if cursor is None or not context.executing_eagerly():
            self._hand_to_graph(handle)
            return original(handle, *args, **kwargs)
        cursor.counted += 1
        if not cursor.stage.traits & Trait.PYTHON:
            return original(handle, *args, **kwargs)
        with self._running_python(cursor):
            element = original(handle, *args, **kwargs)
        if cursor.digest is not None:
            for tensor in element if isinstance(element, list) else _contents(element, cursor):
                if tensor.dtype not in (tf.variant, tf.resource):
                    value = tensor._numpy()
                    data = repr(np.asarray(value).tolist()).encode() if tensor.dtype == tf.string else value.tobytes()
                    cursor.digest = xxhash.xxh3_64_intdigest(data, cursor.digest)
        return element

    @contextlib.contextmanager
    def _running_python(self, cursor: Cursor) -> Iterator[None]:
        outer, self._reading = self._reading, cursor
        scripts = cursor.generators and self._host.swap_rngs(cursor.generators)
        try:
            yield
        finally:
            self._reading = outer
            cursor.generators = scripts and self._host.swap_rngs(scripts)

    def _own_generators(self, cursor: Cursor) -> dict[str, Any]:
        """A buffer is refilled by running the code again, which must not depend on what the script drew meanwhile."""
        scripts = self._host.swap_rngs(self._streams.key("python", _serials(cursor.stage), cursor.turns))
        return self._host.swap_rngs(scripts)

    def _note_source(self, original: Any, state: Any, key: Any) -> Any:
        if self._reading:
            self._reading.sources[state, int(key)] = None
        return original(state, key)


def _contents(optional: Any, cursor: Cursor) -> list[Any]:
    if not gen_optional_ops.optional_has_value(optional):
        return []
    return list(gen_optional_ops.optional_get_value(optional, **cursor.structure))


def _note_structure(original: Any, **kwargs: Any) -> Any:
    handle = original(**kwargs)
    handle.detrain_structure = {name: kwargs[name] for name in ("output_types", "output_shapes")}
    return handle


def _serials(stage: Stage) -> list[int | None]:
    return [stage.serial, *(each for value in stage.values() if isinstance(value, Stage) for each in _serials(value))]


def _serialize(original: Any, handle: Any, *args: Any, **kwargs: Any) -> Any:
    """The script's own checkpoint of an iterator must not be refused for state that we put there."""
    cursor = cursor_of(handle)
    if cursor is None or cursor.tally is None:
        return original(handle, *args, **kwargs)
    return original(handle, _IGNORE_EXTERNAL_STATE)


def _deserialize(original: Any, handle: Any, *args: Any, **kwargs: Any) -> Any:
    if cursor := cursor_of(handle):
        cursor.pinned = True
    return original(handle, *args, **kwargs)

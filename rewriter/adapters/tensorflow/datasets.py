"""Type handlers for datasets and iterators. An iterator is restored by making its pass again, up to its place."""

from __future__ import annotations

import copy
import functools
import inspect
import pickle
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, iterator_ops, multi_device_iterator_ops
from tensorflow.python.eager.polymorphic_function import polymorphic_function

from rewriter.adapters.tensorflow.cursors import Cursors
from rewriter.adapters.tensorflow.graphs import Operators, Traced, TracedHandler, operators
from rewriter.adapters.tensorflow.passes import Cursor, cursor_of
from rewriter.adapters.tensorflow.pipelines import Pipelines, stage_of, tagged
from rewriter.adapters.tensorflow.stages import Placeholder, Private, Stage, Trait
from rewriter.adapters.tensorflow.streams import SeedStreams
from rewriter.plugin import (
    Host,
    Inexact,
    Instance,
    Parts,
    Progress,
    Recipe,
    Recreated,
    TypeHandler,
    Unsavable,
    attributes,
    blank,
    debug,
)

_Spread = multi_device_iterator_ops.OwnedMultiDeviceIterator


def install(host: Host, streams: SeedStreams) -> None:
    pipelines = Pipelines(host, streams)
    cursors = Cursors(host, streams, pipelines)
    pipelines.install()
    cursors.install()
    host.register_plain(Placeholder, Private)
    host.register(Stage, StageHandler(pipelines))
    host.register(Traced, TracedHandler())
    stock = type(operators())
    operators().__class__ = Operators
    host.on_undo(lambda: setattr(operators(), "__class__", stock))
    host.register(Operators, Recreated(lambda _: (operators, ())))
    host.register(dataset_ops.DatasetV2, DatasetHandler())
    host.register(dataset_ops.DatasetV2._GeneratorState, GeneratorSource())
    host.register(iterator_ops.OwnedIterator, IteratorHandler(host, cursors))
    host.register(_Spread, SpreadIterator(host, cursors))

    def for_one_pass(value: Any) -> Any:
        if isinstance(value, tf.distribute.DistributedDataset):
            value = copy.copy(value)
            for name in vars(value).keys() & {"_cloned_datasets", "_datasets"}:
                setattr(value, name, [for_one_pass(each) for each in getattr(value, name)])
        elif isinstance(value, dataset_ops.DatasetV2):
            variant = pipelines.fresh(value._variant_tensor)
            return (
                value
                if variant is value._variant_tensor
                else tf.data.experimental.from_variant(variant, value.element_spec)
            )
        return value

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        # Inside the graph an argument no longer leads to its stages, so the pass is chosen at the door.
        return original(*map(for_one_pass, args), **{name: for_one_pass(value) for name, value in kwargs.items()})

    host.wrap(polymorphic_function.Function, "__call__", call)


class StageHandler(Instance):
    ignored = frozenset({"variant"})

    def __init__(self, pipelines: Pipelines) -> None:
        self._pipelines = pipelines

    def write(self, obj: Stage, parts: Parts) -> None:
        super().write(obj, parts)
        vars(obj).setdefault("variant", None)
        if obj.serial is not None:
            self._pipelines.random.add(obj)


class DatasetHandler(TypeHandler):
    phase = 2

    def read(self, obj: Any) -> Parts:
        # Loaders hang `class_names` and the like on a dataset.
        own = {name: value for name, value in vars(obj).items() if not name.startswith("_")}
        return {**own, "@stage": stage_of(obj._variant_tensor)}

    def write(self, obj: Any, parts: Parts) -> None:
        if "_variant_tensor_attr" not in vars(obj):
            obj.__init__(tagged(parts["@stage"]), obj._element_spec)
        vars(obj).update((name, value) for name, value in parts.items() if name != "@stage")

    def recipe(self, obj: Any) -> Recipe:
        if stage_of(obj._variant_tensor) is None:
            raise Unsavable("the dataset came out of a graph, and cannot be made again")
        return blank_dataset, (type(obj).__name__, pickle.dumps(obj.element_spec))


@functools.cache
def _named(name: str) -> type:
    """Later snapshots know an object by the name of its class."""
    return type(name, (dataset_ops._VariantDataset,), {})


def blank_dataset(name: str, spec: bytes) -> Any:
    made = blank(_named(name))
    made._element_spec = pickle.loads(spec)
    return made


class GeneratorSource(TypeHandler):
    """The callable of `from_generator`. The generators that it has started belong to the iterators that read them."""

    def read(self, obj: Any) -> Parts:
        return {"generator": obj._generator}

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), (obj._generator,)


class IteratorHandler(TypeHandler):
    phase = 2
    _HANDLE = "_iterator_resource"

    def __init__(self, host: Host, cursors: Cursors) -> None:
        self._host, self._cursors = host, cursors

    def _cursor(self, obj: Any) -> Cursor | None:
        return cursor_of(attributes(obj).get(self._HANDLE))

    def _readers(self, obj: Any) -> list[Any]:
        return [obj]

    def _settings(self, obj: Any) -> tuple[Any, ...]:
        return ()

    def _taken(self, obj: Any) -> tuple[int, ...]:
        cursors = (cursor_of(reader._iterator_resource) for reader in self._readers(obj))
        return tuple(cursor.taken() if cursor else 0 for cursor in cursors)

    def _own_sources(self, cursor: Cursor) -> list[tuple[dict[int, Any], int]]:
        owns = self._host.owns
        live = cursor.live_sources()
        return [
            (table, key)
            for table, key in live
            if inspect.isgenerator(table[key]) and owns(table[key].gi_code.co_filename)
        ]

    def read(self, obj: Any) -> Parts:
        cursor = self._cursor(obj)
        if cursor is None:
            return {}
        parts = {"stage": cursor.stage, "turns": cursor.turns, "taken": self._taken(obj)}
        if cursor.stage.traits & Trait.PYTHON:
            parts |= {"digest": cursor.digest, "generators": pickle.dumps(cursor.generators)}
            parts |= {f"@source {n}": table[key] for n, (table, key) in enumerate(self._own_sources(cursor))}
        return parts

    def unreadable(self, obj: Any) -> str | None:
        cursors = [self._cursor(obj), *(cursor_of(reader._iterator_resource) for reader in self._readers(obj))]
        reasons = (cursor.hidden if cursor else "the iterator came out of a graph" for cursor in cursors)
        return next(filter(None, reasons), None)

    def recipe(self, obj: Any) -> Recipe:
        if self._cursor(obj) is None:
            return super().recipe(obj)
        return blank_iterator, (type(obj), pickle.dumps((obj.element_spec, self._settings(obj))))

    def before_restore(self, obj: Any, changed: Parts) -> bool:
        # Python code in the pipeline must find the script's objects as it first did, not as they were saved.
        cursor = self._cursor(obj)
        if cursor is None or not cursor.stage.traits & Trait.PYTHON or "taken" not in changed:
            return False
        self._advance(obj, changed["taken"])
        return True

    def needs_advance(self, obj: Any, parts: Parts) -> bool:
        return "taken" in parts and (self._cursor(obj) is None or self._taken(obj) != parts["taken"])

    def advance(self, obj: Any, parts: Parts) -> None:
        if self._cursor(obj) is None:
            spec, settings = attributes(obj).pop("detrain_blank")
            dataset = tf.data.experimental.from_variant(tagged(parts["stage"]), spec)
            with self._cursors.repeating(parts["turns"]):
                obj.__init__(dataset, *settings)
        self._advance(obj, parts["taken"])

    def _advance(self, obj: Any, wanted: tuple[int, ...]) -> None:
        missing = [goal - taken for goal, taken in zip(wanted, self._taken(obj), strict=True)]
        if min(missing) < 0:
            raise Inexact("a `tf.data` iterator is already past its saved place")
        readers = list(zip(self._readers(obj), missing, strict=True))
        with Progress("reading a tf.data pipeline up to its saved place") as progress:
            for done in range(max(missing)):
                for reader in (reader for reader, count in readers if done < count):
                    try:
                        reader.get_next()
                    except tf.errors.OpError:  # The end, or a bad element that the script met as well.
                        debug.swallowed()
                        continue
                progress(done, max(missing))

    def write(self, obj: Any, parts: Parts) -> None:
        cursor = self._cursor(obj)
        if cursor is None or "digest" not in parts:
            return
        cursor.generators = pickle.loads(parts["generators"])
        if cursor.digest is None or parts["digest"] in (None, cursor.digest):
            cursor.digest = parts["digest"]
        elif cursor.stage.traits & Trait.BUFFERED:
            raise Inexact("the Python code of a `tf.data` pipeline gave other elements when it was run again")
        else:
            cursor.digest, cursor.strayed = parts["digest"], True
        # Running a generator again suits one that reads a file. One that went astray is replaced by the saved one.
        for number, (table, key) in enumerate(self._own_sources(cursor) if cursor.strayed else ()):
            table[key] = parts.get(f"@source {number}", table[key])


class SpreadIterator(IteratorHandler):
    """What a strategy reads from: one pipeline, dealt out to an iterator on each device."""

    _HANDLE = "_multi_device_iterator_resource"

    def _readers(self, obj: Any) -> list[Any]:
        return list(obj._device_iterators)

    def _settings(self, obj: Any) -> tuple[Any, ...]:
        return (tuple(obj._devices), 1, 1, obj._source_device)


def blank_iterator(cls: type, described: bytes) -> Any:
    made = blank(cls)
    made.detrain_blank = pickle.loads(described)
    return made

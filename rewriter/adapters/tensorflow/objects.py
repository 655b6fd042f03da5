"""Type handlers for modules, functions, checkpoints, tables, strategies and sessions."""

from __future__ import annotations

import pickle
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint import checkpoint, restore
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.trackable import data_structures, layer_utils

from rewriter.adapters.tensorflow.tensors import weight_of
from rewriter.plugin import (
    IGNORED,
    Disposable,
    Host,
    Instance,
    Parts,
    Recipe,
    Recreated,
    TypeHandler,
    Unreadable,
    Unsavable,
    Weight,
    debug,
    require,
)


def install(host: Host) -> None:
    require(tf.train.Checkpoint, "_checkpoint_dependencies", "_track_trackable")
    register = host.register
    handles = (
        tf.GradientTape,
        tf.Graph,
        tf.Operation,
        tf.compat.v1.train.Saver,
        tf.distribute.StrategyExtended,
        tf.distribute.ReplicaContext,
        tf.io.gfile.GFile,
        tf.io.TFRecordWriter,
        tf.summary.SummaryWriter,
        checkpoint._CheckpointRestoreCoordinator,
        checkpoint._LoadStatus,
        restore.CheckpointPosition,
    )
    for cls in handles:
        register(cls, IGNORED)
    host.register_external("tensorflow.python.util.module_wrapper", "tensorflow.python.util.lazy_loader")
    register(tf.Module, ModuleHandler())
    register(tf.TypeSpec, Spec())
    register(polymorphic_function.Function, FunctionHandler())
    register(concrete_function.ConcreteFunction, TypeHandler())
    register(tf.train.Checkpoint, CheckpointHandler())
    register(data_structures._DictWrapper, WrapperHandler())
    register(data_structures._TupleWrapper, WrapperHandler())
    register(layer_utils.AttributeSentinel, Recreated(lambda obj: (type(obj), (obj.always_propagate,))))
    register(tf.lookup.StaticHashTable, StaticTable())
    register(tf.lookup.experimental.MutableHashTable, MutableTable())
    register(tf.lookup.experimental.DenseHashTable, MutableTable())
    register(tf.queue.QueueBase, Unreadable("the contents of a TensorFlow queue cannot be read"))
    for cls in (tf.compat.v1.Session, tf.compat.v1.InteractiveSession):
        register(cls, SessionHandler())
    with host.feature("saving strategies", sole_saver_of=(tf.distribute.Strategy,)):
        from tensorflow.python.distribute import distribute_lib

        require(distribute_lib, "_get_default_strategy")
        register(distribute_lib.StrategyBase, Strategy())


class ModuleHandler(Instance):
    def weights(self, obj: Any) -> dict[str, Weight] | None:
        found = obj._flatten(predicate=lambda value: isinstance(value, tf.Variable), with_path=True)
        return {".".join(map(str, path)): weight for path, variable in found if (weight := weight_of(variable))}


class Spec(Instance):
    """It notes its hash and the like on first use, which is no change."""

    ignored = frozenset({"_tf_cached_cmp_key", "_tf_cached_cmp_key_hash"})


class FunctionHandler(TypeHandler):
    """Its graphs are a cache. Only what its Python function holds is state."""

    def read(self, obj: Any) -> Parts:
        return {"python_function": obj.python_function}

    def recipe(self, obj: Any) -> Recipe:
        if type(obj) is not polymorphic_function.Function:
            return super().recipe(obj)
        settings = {
            "input_signature": obj.input_signature,
            "autograph": obj._autograph,
            "jit_compile": obj._jit_compile,
            "reduce_retracing": obj._reduce_retracing,
        }
        return blank_function, (obj._name, pickle.dumps(settings))

    def order(self, parts: Parts) -> int:
        return 2  # It reads the signature of the function, which must be whole by then.

    def write(self, obj: Any, parts: Parts) -> None:
        if "detrain_blank" in vars(obj):
            name, settings = vars(obj).pop("detrain_blank")
            obj.__init__(parts["python_function"], name, **settings)
            obj.__wrapped__, obj.__name__ = parts["python_function"], name

    def rewound(self, obj: Any) -> None:
        """Its graphs hold the variables that their tracing made, and no public call discards them."""
        require(obj, "_function_cache", "_function_captures", "_descriptor_cache", "_created_variables")
        obj._function_cache, obj._function_captures = type(obj._function_cache)(), type(obj._function_captures)()
        obj._created_variables = obj._variable_creation_config = obj._no_variable_creation_config = None
        obj._descriptor_cache.clear()


def blank_function(name: str, settings: bytes) -> Any:
    made = object.__new__(polymorphic_function.Function)
    made.detrain_blank = name, pickle.loads(settings)
    return made


class CheckpointHandler(TypeHandler):
    """What it tracks and how often it has saved. The rest is caches."""

    def read(self, obj: Any) -> Parts:
        return {child.name: child.ref for child in obj._checkpoint_dependencies}

    def write(self, obj: Any, parts: Parts) -> None:
        for name, value in parts.items():
            if name == "save_counter":
                obj._save_counter = data_structures.NoDependency(value)
                obj._track_trackable(value, name, overwrite=True)
            else:
                setattr(obj, name, value)

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), ()


class WrapperHandler(TypeHandler):
    """The proxy that a module puts around a dictionary or a tuple."""

    def read(self, obj: Any) -> Parts:
        wrapped = obj.__wrapped__
        return {"@": wrapped, **dict(enumerate(wrapped.values() if isinstance(wrapped, dict) else ()))}

    def order(self, parts: Parts) -> int:
        return 2

    def write(self, obj: Any, parts: Parts) -> None:
        obj.__init__(parts["@"])  # It refuses to be checkpointed after a change that it did not see.

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), (obj.__wrapped__,)


def _entries(table: Any) -> bytes:
    return pickle.dumps([part.numpy() for part in table.export()])


class StaticTable(TypeHandler):
    def recipe(self, obj: Any) -> Recipe:
        return static_table, (_entries(obj), obj.key_dtype, obj.value_dtype, pickle.dumps(obj.default_value.numpy()))


def static_table(entries: bytes, key: Any, value: Any, default: bytes) -> Any:
    initializer = tf.lookup.KeyValueTensorInitializer(*pickle.loads(entries), key, value)
    return tf.lookup.StaticHashTable(initializer, pickle.loads(default))


class MutableTable(TypeHandler):
    def read(self, obj: Any) -> Parts:
        return {"entries": _entries(obj)}

    def write(self, obj: Any, parts: Parts) -> None:
        keys, values = pickle.loads(parts["entries"])
        keys, values = tf.constant(keys, obj.key_dtype), tf.constant(values, obj.value_dtype)
        tf.raw_ops.LookupTableImportV2(table_handle=obj.resource_handle, keys=keys, values=values)

    def recipe(self, obj: Any) -> Recipe:
        if type(obj) is not tf.lookup.experimental.MutableHashTable:
            return super().recipe(obj)
        return mutable_table, (obj.key_dtype, obj.value_dtype, pickle.dumps(obj._default_value.numpy()))


def mutable_table(key: Any, value: Any, default: bytes) -> Any:
    return tf.lookup.experimental.MutableHashTable(key, value, pickle.loads(default))


class Strategy(TypeHandler):
    def recipe(self, obj: Any) -> Recipe:
        if obj is default_strategy():
            return default_strategy, ()
        if type(obj) is not tf.distribute.MirroredStrategy:
            return super().recipe(obj)
        return mirrored_strategy, tuple(obj.extended.worker_devices)

    def unreadable(self, obj: Any) -> str | None:
        if obj.extended._in_multi_worker_mode() or type(obj).__name__.startswith(("TPU", "ParameterServer")):
            return "only the strategies of one process are supported"
        return None


def default_strategy() -> Any:
    from tensorflow.python.distribute import distribute_lib

    return distribute_lib._get_default_strategy()


def mirrored_strategy(*devices: str) -> Any:
    return tf.distribute.MirroredStrategy(devices)


class SessionHandler(TypeHandler):
    """The variables of a TensorFlow 1 session are saved, so that no work is lost, but its kernels keep the rest."""

    def _variables(self, obj: Any) -> dict[str, Any]:
        keys = tf.compat.v1.GraphKeys
        found = obj.graph.get_collection(keys.GLOBAL_VARIABLES) + obj.graph.get_collection(keys.LOCAL_VARIABLES)
        return {} if obj._closed else {variable.name: variable for variable in found}

    def read(self, obj: Any) -> Parts:
        parts = {}
        for name, variable in self._variables(obj).items():
            try:
                parts[name] = pickle.dumps(obj.run(variable))
            except tf.errors.FailedPreconditionError:  # It is not initialised.
                debug.swallowed()
                continue
        return parts

    def write(self, obj: Any, parts: Parts) -> None:
        variables = self._variables(obj)
        for name in parts.keys() & variables.keys():
            initializer = variables[name].initializer
            obj.run(initializer, {initializer.inputs[1]: pickle.loads(parts[name])})

    def unreadable(self, obj: Any) -> str | None:
        return None if obj._closed else "a session's variables are saved, but not its random ops, queues and iterators"

    def recipe(self, obj: Any) -> Recipe:
        raise Disposable if obj._closed else Unsavable("a session that was made inside the loop cannot be made again")

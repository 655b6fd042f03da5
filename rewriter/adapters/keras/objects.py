"""Type handlers for layers, optimizers and callbacks.

They are saved attribute by attribute, like any instance. So a layer that was built inside the loop, or a whole model,
comes back without running `build` and with no need of a config. What Keras keys by `id` is worked out again.
"""

from __future__ import annotations

import csv
import inspect
from typing import Any

import keras
from keras.src.ops import function
from keras.src.optimizers import base_optimizer
from keras.src.trainers import epoch_iterator
from keras.src.utils import file_utils, tracking

from rewriter.plugin import (
    REMEDY,
    Disposable,
    Host,
    Instance,
    Moved,
    Parts,
    Recipe,
    TypeHandler,
    Weight,
    plain_file,
    require,
)

_STEP_FUNCTIONS = ("train_function", "test_function", "predict_function")
_LATE = 2
"""The phase at which the containers that an object holds have been written."""


def install(host: Host) -> None:
    require(function, "make_node_key")
    require(base_optimizer.BaseOptimizer, "_var_key")
    if not {"_trainable_variables", "_trainable_variables_indices"} <= set(
        base_optimizer.BaseOptimizer.__init__.__code__.co_names
    ):
        raise Moved("this release's optimizers list their variables in another way", REMEDY)
    register = host.register
    register(keras.Layer, LayerHandler())
    register(keras.Model, ModelHandler(host))
    register(tracking.Tracker, TrackerHandler())
    register(base_optimizer.BaseOptimizer, OptimizerHandler())
    register(epoch_iterator.EpochIterator, EpochsHandler())
    register(keras.callbacks.CallbackList, Ignoring("_executor", "_futures", "_in_begin_end_block_count"))
    register(keras.callbacks.ProgbarLogger, Ignoring("progbar"))
    register(keras.callbacks.TensorBoard, Ignoring("_writers", "_prev_summary_state"))
    register(keras.callbacks.CSVLogger, CsvLogger())
    host.register_external("keras.src.utils.module_utils", "keras.src.utils.backend_utils")
    host.wrap(file_utils, "File", _open_as_output)


def _open_as_output(original: Any, path: Any, mode: str = "r") -> Any:
    """`CSVLogger` opens its file through the module that downloads, whose files the journal leaves alone."""
    return plain_file(path, mode) if mode in ("w", "a") and "://" not in str(path) else original(path, mode)


class Ignoring(Instance):
    """Leaves some attributes as they are. An object made inside the loop gets them empty."""

    def __init__(self, *names: str) -> None:
        self.ignored = frozenset(names)

    def write(self, obj: Any, parts: Parts) -> None:
        super().write(obj, parts)
        for name in self.ignored:
            vars(obj).setdefault(name, _EMPTY.get(name, type(None))())


_EMPTY: dict[str, Any] = {
    "_futures": list,
    "_in_begin_end_block_count": int,
    "_loss_ids": set,
    "_prev_summary_state": list,
    "_writers": dict,
}


class LayerHandler(Ignoring):
    def __init__(self, *names: str) -> None:
        super().__init__("_loss_ids", "_call_signature", *names)

    def write(self, obj: Any, parts: Parts) -> None:
        super().write(obj, parts)
        if vars(obj)["_call_signature"] is None:
            vars(obj)["_call_signature"] = inspect.signature(type(obj).call.__get__(obj))


class ModelHandler(LayerHandler):
    def __init__(self, host: Host) -> None:
        super().__init__("_eval_epoch_iterator", "_nodes", *_STEP_FUNCTIONS)
        self._host = host

    def read(self, obj: Any) -> Parts:
        attach_values(obj)
        return super().read(obj)

    def write(self, obj: Any, parts: Parts) -> None:
        if vars(obj).get("_compile_config") is not parts.get("_compile_config"):
            vars(obj).update(dict.fromkeys(_STEP_FUNCTIONS))  # It was compiled again, and these hold the old optimizer.
        super().write(obj, parts)
        if "_nodes_by_depth" in parts and vars(obj)["_nodes"] is None:
            nodes = (node for level in parts["_nodes_by_depth"].values() for node in level)
            places = ((node.operation, vars(node.operation)["_inbound_nodes"].index(node)) for node in nodes)
            vars(obj)["_nodes"] = {function.make_node_key(*place) for place in places}

    def rewound(self, obj: Any) -> None:
        vars(obj).update(dict.fromkeys((*_STEP_FUNCTIONS, "_eval_epoch_iterator")))

    def order(self, parts: Parts) -> int:
        return 1

    def weights(self, obj: Any) -> dict[str, Weight] | None:
        attach_values(obj)
        found = {}
        for variable in obj.weights:
            handler = self._host.handler_of(variable.value)
            if handler and (weight := handler.layout(variable.value)):
                found[variable.path] = weight
        return found


def attach_values(model: Any) -> None:
    """On JAX, `fit` takes the values out of the variables for the length of an epoch. Ask for them, as callbacks do."""
    if not vars(model).get("_jax_state_synced", True):
        (getattr(model, "state_sync", None) or model.jax_state_sync)()


class TrackerHandler(Instance):
    phase = _LATE
    ignored = frozenset({"stored_ids"})

    def read(self, obj: Any) -> Parts:
        # What it tracks is listed here as well, so that a change to its lists is a change to it.
        tracked = (value for _, values in obj.config.values() for value in values)
        return {**super().read(obj), **{f"@{number}": value for number, value in enumerate(tracked)}}

    def write(self, obj: Any, parts: Parts) -> None:
        super().write(obj, {name: value for name, value in parts.items() if not name.startswith("@")})
        obj.stored_ids = {name: set(map(id, values)) for name, (_, values) in obj.config.items()}


class OptimizerHandler(Instance):
    phase = 1
    ignored = frozenset({"_trainable_variables_indices"})

    def write(self, obj: Any, parts: Parts) -> None:
        super().write(obj, parts)
        variables = enumerate(parts.get("_trainable_variables", ()))
        vars(obj)["_trainable_variables_indices"] = {obj._var_key(variable): index for index, variable in variables}

    def settings(self, obj: Any) -> str | None:
        own = vars(obj)
        rate = own.get("_learning_rate")
        if isinstance(rate, keras.Variable):
            rate = f"{float(keras.ops.convert_to_numpy(rate.value)):g}"
        numbers = (f"{name}={value}" for name, value in own.items() if name[0] != "_" and type(value) is float)
        shown = rate if isinstance(rate, str) else type(rate).__name__
        return f"{type(obj).__name__}({', '.join((f'learning_rate={shown}', *numbers))})"


class CsvLogger(Ignoring):
    """Its file is the journal's concern. Its writer is made at the first row, which is when it writes the header."""

    phase = _LATE

    def __init__(self) -> None:
        super().__init__("csv_file", "writer")

    def read(self, obj: Any) -> Parts:
        return {**super().read(obj), "@writing": obj.writer is not None}

    def write(self, obj: Any, parts: Parts) -> None:
        super().write(obj, {name: value for name, value in parts.items() if name != "@writing"})
        obj.writer = None
        if parts["@writing"] and obj.csv_file:
            obj.writer = csv.DictWriter(obj.csv_file, ["epoch", *obj.keys], delimiter=obj.sep)


class EpochsHandler(TypeHandler):
    """How `fit` goes through its data from one epoch to the next."""

    def read(self, obj: Any) -> Parts:
        names = ["data_adapter", "_distributed_dataset", "_num_batches", "_steps_seen"]
        if obj.steps_per_epoch:  # Otherwise each epoch starts an iterator of its own.
            names.append("_current_iterator")
        return {name: vars(obj)[name] for name in names if name in vars(obj)}

    def write(self, obj: Any, parts: Parts) -> None:
        vars(obj).update(parts)

    def recipe(self, obj: Any) -> Recipe:
        raise Disposable

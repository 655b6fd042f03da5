"""Carry a traced function from a process to the next."""

from __future__ import annotations

import types
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.ops import script_ops
from tensorflow.python.saved_model import function_deserialization

from rewriter.adapters.tensorflow.nodes import definitions, operations
from rewriter.plugin import Parts, Recipe, TypeHandler

_PYTHON_OPS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}


class Traced:
    """A function that a dataset runs, with the Python functions that its graph calls back."""

    def __init__(self, function: Any) -> None:
        self.function = function
        # TensorFlow's table of callbacks is private, and nothing else leads from a graph to the script's generator.
        known = script_ops._py_funcs._funcs
        tokens = (node.attr["token"].s.decode() for op, node in operations(function) if op in _PYTHON_OPS)
        self.callbacks = {token: known[token] for token in tokens if token in known}
        self.seeded: Any = None
        """The same function with a seed for each element, once a pipeline has needed it."""
        self._packed: bytes | None = None

    def pack(self) -> bytes:
        if self._packed is None:
            self._packed = function_pb2.FunctionDefLibrary(function=definitions(self.function)).SerializeToString()
        return self._packed


def unpack(packed: bytes, tokens: tuple[str, ...], *callbacks: Any) -> Traced:
    """Load the very graph: tracing it again would see the script's variables as they are now."""
    library = function_pb2.FunctionDefLibrary.FromString(packed)
    name = library.function[0].signature.name
    renamed = {token: script_ops._py_funcs.insert(each) for token, each in zip(tokens, callbacks, strict=True)}
    for definition in library.function:
        for node in definition.node_def:
            if node.op in _PYTHON_OPS:
                node.attr["token"].s = renamed[node.attr["token"].s.decode()].encode()
    with tf.init_scope():
        loaded = function_deserialization.load_function_def_library(library)
    traced = Traced(loaded[name])
    traced.function.add_to_graph()
    return traced


class Operators(types.ModuleType):
    """The `ag__` that code converted by AutoGraph holds. It bears another module's name, so no import finds it."""


def operators() -> Any:
    return autograph._TRANSPILER.get_extra_locals()["ag__"]


class TracedHandler(TypeHandler):
    def read(self, obj: Traced) -> Parts:
        return dict(enumerate(obj.callbacks.values()))

    def recipe(self, obj: Traced) -> Recipe:
        return unpack, (obj.pack(), tuple(obj.callbacks), *obj.callbacks.values())

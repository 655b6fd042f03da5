"""TensorFlow's operations, through its op callbacks."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from rewriter.adapters.probes.calls.tensorflow import eagerly
from rewriter.adapters.probes.ops import Operation, Report
from rewriter.patching.patcher import require

# TensorFlow builds its own debugger on these callbacks, but exports no name for them.
_callbacks = importlib.import_module("tensorflow.python.framework.op_callbacks")
require(_callbacks, "add_op_callback", "remove_op_callback")


@contextlib.contextmanager
def watch(report: Report) -> Iterator[None]:
    def ran(
        op_type: str | bytes, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:  # Otherwise a node was only added to a graph.
            name = op_type.decode() if isinstance(op_type, bytes) else op_type
            values = [output for output in outputs or () if output.dtype not in (tf.resource, tf.variant)]
            result = values[0] if len(values) == 1 else values
            report(Operation(name, inputs, result, None, bool(values) and name != "Empty", "Random" in name))

    with eagerly():
        _callbacks.add_op_callback(ran)
        try:
            yield
        finally:
            _callbacks.remove_op_callback(ran)

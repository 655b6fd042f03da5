"""Look at each graph when the training first runs it, for what a resume would get wrong."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import concrete_function

from rewriter.adapters.tensorflow.nodes import operations
from rewriter.process.observer import Observer

if TYPE_CHECKING:
    from rewriter.adapters.tensorflow.determinism import Determinism
    from rewriter.engine.loops import Loop
    from rewriter.process import Process

_KEEPS_A_COUNTER = re.compile(
    r"Random(Uniform|Standard|Shuffle$|Gamma$|Poisson|Crop)|(Parameterized)?TruncatedNormal|Multinomial"
    r"|SampleDistorted|Fractional(Avg|Max)Pool$|(?!All)\w+CandidateSampler"
)


def check_random_ops(process: Process, function: Any) -> None:
    for op, node in operations(function):
        is_fixed = "deterministic" in node.attr and node.attr["deterministic"].b
        if _KEEPS_A_COUNTER.match(op) and not is_fixed:
            text = f"the op {op} in the graph `{function.graph.name}` keeps a random state that cannot be saved"
            process.warn("tensorflow-random", f"{text}, so it draws other numbers after a resume")


def _constants(function: Any) -> frozenset[float]:
    tensors = (node.attr["value"].tensor for op, node in operations(function) if op == "Const")
    floats = (each for each in tensors if not each.tensor_shape.dim and each.dtype in (tf.float32, tf.float64))
    return frozenset(value for each in floats if (value := float(tf.make_ndarray(each))) == value)


class Calls(Observer):
    """A graph holds the Python values of the moment when it was traced, and a resumed script traces it later."""

    def __init__(self, process: Process, determinism: Determinism | None) -> None:
        self._process, self._determinism = process, determinism
        self._constants: dict[tuple[str, str], frozenset[float]] = {}
        self._resumed: tuple[Loop, int] | None = None

    def install(self) -> None:
        self._process.patcher.wrap(concrete_function.ConcreteFunction, "_call_flat", self._call)
        self._process.add_global_state("tensorflow.graphs", self._constants.copy, self._constants.update)
        self._process.observers.append(self)

    def restored(self, loop: Loop) -> None:
        self._resumed = (loop, loop.count)

    def _call(self, original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if "detrain_checked" not in vars(function) and context.executing_eagerly():
            self._check(function)
        return original(function, *args, **kwargs)

    def _check(self, function: Any) -> None:
        session = self._process.session
        if self._determinism and "detrain_seen" not in vars(function):
            function.detrain_seen = True
            self._determinism.exempt_clocks(function)
        if not session or not session.active:
            return
        function.detrain_checked = True
        check_random_ops(self._process, function)
        key, now = (function.graph.name, repr(function.structured_input_signature)), _constants(function)
        before = self._constants.get(key)
        self._constants[key] = now.union(before or ())  # Keras gives its training and its validation one name.
        loop = session.active[-1]
        if before is not None and self._resumed == (loop, loop.count) and now - before:
            self._process.warn(
                "tensorflow-retrace",
                f"the graph `{key[0]}` now holds the number {min(now - before):g}, which it did not before the resume: "
                "a Python value changed after it was first traced; keep that value in a `tf.Variable`",
            )

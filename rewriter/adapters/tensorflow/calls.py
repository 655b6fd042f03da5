"""Look at each graph when the training first runs it, for what a resume would get wrong."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import concrete_function

from rewriter.adapters.tensorflow.nodes import operations
from rewriter.plugin import Host, Iteration

if TYPE_CHECKING:
    from rewriter.adapters.tensorflow.determinism import Determinism

_KEEPS_A_COUNTER = re.compile(
    r"Random(Uniform|Standard|Shuffle$|Gamma$|Poisson|Crop)|(Parameterized)?TruncatedNormal|Multinomial"
    r"|SampleDistorted|Fractional(Avg|Max)Pool$|(?!All)\w+CandidateSampler"
)


def check_random_ops(host: Host, function: Any) -> None:
    for op, node in operations(function):
        is_fixed = "deterministic" in node.attr and node.attr["deterministic"].b
        if _KEEPS_A_COUNTER.match(op) and not is_fixed:
            text = f"the op {op} in the graph `{function.graph.name}` keeps a random state that cannot be saved"
            host.warn("tensorflow-random", f"{text}, so it draws other numbers after a resume")


def _constants(function: Any) -> frozenset[float]:
    tensors = (node.attr["value"].tensor for op, node in operations(function) if op == "Const")
    floats = (each for each in tensors if not each.tensor_shape.dim and each.dtype in (tf.float32, tf.float64))
    return frozenset(value for each in floats if (value := float(tf.make_ndarray(each))) == value)


class Calls:
    """A graph holds the Python values of the moment when it was traced, and a resumed script traces it later."""

    def __init__(self, host: Host, determinism: Determinism | None) -> None:
        self._host, self._determinism = host, determinism
        self._constants: dict[tuple[str, str], frozenset[float]] = {}
        self._resumed: Iteration | None = None

    def install(self) -> None:
        self._host.wrap(concrete_function.ConcreteFunction, "_call_flat", self._call)
        self._host.add_global_state("tensorflow.graphs", self._constants.copy, self._constants.update)
        self._host.observe(restored=self._restored)

    def _restored(self) -> None:
        self._resumed = self._host.iteration

    def _call(self, original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if "detrain_checked" not in vars(function) and context.executing_eagerly():
            self._check(function)
        return original(function, *args, **kwargs)

    def _check(self, function: Any) -> None:
        if self._determinism and "detrain_seen" not in vars(function):
            function.detrain_seen = True
            self._determinism.exempt_clocks(function)
        if not self._host.in_loop:
            return
        function.detrain_checked = True
        check_random_ops(self._host, function)
        key, now = (function.graph.name, repr(function.structured_input_signature)), _constants(function)
        before = self._constants.get(key)
        self._constants[key] = now.union(before or ())  # Keras gives its training and its validation one name.
        if before is not None and self._resumed == self._host.iteration and now - before:
            self._host.warn(
                "tensorflow-retrace",
                f"the graph `{key[0]}` now holds the number {min(now - before):g}, which it did not before the resume: "
                "a Python value changed after it was first traced; keep that value in a `tf.Variable`",
            )

"""Op determinism, with a warning in place of the error for an op that has no deterministic form."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import config, ops

from rewriter.adapters.tensorflow.nodes import operations
from rewriter.plugin import Feature, Host, above, require

# TensorFlow has no error class for this, so only the text tells.
_REFUSAL = re.compile(r"[^\n.]*determinis[^\n]*", re.IGNORECASE)
_CLOCKS = {"Timestamp"}


def is_on() -> bool:
    return bool(config.is_op_determinism_enabled())


@contextlib.contextmanager
def required(wanted: bool) -> Iterator[None]:
    before = is_on()
    _switch(wanted)
    try:
        yield
    finally:
        _switch(before)


def _switch(wanted: bool) -> None:
    (config.enable_op_determinism if wanted else config.disable_op_determinism)()


class Determinism:
    """Turns op determinism on, and off again around each op that refuses to run under it."""

    def __init__(self, host: Host, feature: Feature) -> None:
        self._host, self._feature = host, feature
        self._exempt: set[str] = set()
        """The ops and functions that have refused, and run without determinism from then on."""

    def install(self) -> None:
        from tensorflow.python.eager import execute  # Not above, where `tf.data` would depend on them too.
        from tensorflow.python.ops import nn_ops

        require(config, "is_op_determinism_enabled")
        require(nn_ops, "config")
        self._host.on_undo(functools.partial(_switch, is_on()))  # Without the wrappers below, some ops would raise.
        config.enable_op_determinism()
        # Every generated op reports its errors through the first, and has a slow path through the second, as do all
        # functions. Stepping in there costs the fast path nothing.
        self._host.wrap(ops, "raise_from_not_ok_status", self._raise)
        self._host.wrap(execute, "execute", self._execute)
        self._host.patch(nn_ops, "config", _PoolsAllowed(self._warn))

    def exempt_clocks(self, function: Any) -> None:
        """A graph that fails halfway has had half its effects, so spare it that where the refusal can be foreseen."""
        if self._feature.on and any(op in _CLOCKS for op, _ in operations(function)):
            self._exempt.add(function.name.decode())
            self._warn(f"`{function.graph.name}` reads the clock")

    def _raise(self, original: Any, error: Any, name: str | None) -> None:
        if not (is_on() and _REFUSAL.search(error.message)):
            original(error, name)

    def _execute(self, original: Any, op_name: Any, *args: Any, **kwargs: Any) -> Any:
        if op_name not in self._exempt:
            try:
                return original(op_name, *args, **kwargs)
            except (
                tf.errors.UnimplementedError,
                tf.errors.FailedPreconditionError,
                tf.errors.InvalidArgumentError,
            ) as e:
                refusal = _REFUSAL.search(e.message)
                if not refusal or not is_on():
                    raise
            self._exempt.add(op_name)
            again = "" if isinstance(op_name, bytes) else "; the `tf.function` that met it was started again"
            self._warn(re.sub(r"\{\{.*?\}\}|\[Op:.*", "", refusal[0]).strip(" .") + again)
        with required(False):
            return original(op_name, *args, **kwargs)

    def _warn(self, cause: str) -> None:
        self._host.warn(
            "tensorflow-nondeterministic", f"an operation has no deterministic form, and runs as it is: {cause}"
        )


class _PoolsAllowed:
    """Stands for `config` in the network ops, where the fractional pools refuse before they reach a kernel."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn

    def __getattr__(self, name: str) -> Any:
        return getattr(config, name)

    def is_op_determinism_enabled(self) -> bool:
        caller = above()
        if not caller.f_code.co_name.startswith("fractional_"):
            return is_on()
        if not caller.f_locals.get("seed"):
            self._warn("fractional pooling with no seed")
        return False

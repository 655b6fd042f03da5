"""`tf.random.Generator`: the global one, and those that would take their state from the system."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import stateful_random_ops

from rewriter.adapters.tensorflow.streams import SeedStreams
from rewriter.plugin import Host, require


def install(host: Host, streams: SeedStreams) -> None:
    """Under op determinism both raise. The global one is made on demand, since making it starts the runtime."""
    require(stateful_random_ops, "global_generator")

    def from_entropy(cls: Any, alg: Any = None) -> Any:
        return cls.from_seed(host.entropy(), alg)

    def get_global(original: Any) -> Any:
        if stateful_random_ops.global_generator is None:
            with ops.init_scope():
                tf.random.set_global_generator(tf.random.Generator.from_seed(streams.key("generator") << 64))
        return original()

    host.patch(tf.random.Generator, "from_non_deterministic_state", classmethod(from_entropy))
    for owner in (stateful_random_ops, tf.random, tf.random.experimental, tf.compat.v1.random):
        host.wrap(owner, "get_global_generator", get_global)
    host.add_global_state("tensorflow.generator", _read, _write)


def _read() -> tuple[list[int], int] | None:
    generator = stateful_random_ops.global_generator
    return generator and (generator.state.numpy().tolist(), int(generator.algorithm))


def _write(saved: tuple[list[int], int] | None) -> None:
    generator = stateful_random_ops.global_generator
    if saved and generator and int(generator.algorithm) == saved[1]:
        generator.reset(saved[0])  # In place: a graph may hold its variable.
    else:
        stateful_random_ops.global_generator = saved and tf.random.Generator.from_state(*saved)

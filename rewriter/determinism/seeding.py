"""Seed Python's own RNGs, install the libraries' adapters, and give child processes streams of their own."""

from __future__ import annotations

import os
import pickle
import random
from collections.abc import Callable
from typing import Any

from rewriter import debug
from rewriter.process import Process, adapters, current
from rewriter.process.entropy import Entropy, derive
from rewriter.process.spawning import send_to_spawned

STREAM = "_DETRAIN_STREAM"


def install(process: Process, seed: int) -> None:
    stream = os.environ.pop(STREAM, None)
    if stream is not None:
        seed = int(stream)
    elif process.rank:
        seed = derive(seed, "rank", process.rank) % 2**32
    debug.log(f"the global RNGs are seeded with {seed}")
    process.seed, process.entropy = seed, Entropy(seed)
    process.add_global_state("entropy", process.entropy.read, process.entropy.write)
    _seed_random(process)
    _follow_children(process)
    adapters.install(process)


def _seed_random(process: Process) -> None:
    def seed(original: Callable[..., None], rng: random.Random, a: Any = None, version: int = 2) -> None:
        original(rng, process.entropy.draw() if a is None else a, version)

    shared = random.seed.__self__  # type: ignore[attr-defined]
    process.patcher.wrap(random.Random, "seed", seed)
    process.patcher.set(random, "seed", shared.seed)
    random.seed(process.seed)
    process.add_global_state(
        "random",
        lambda: pickle.dumps(shared.getstate()),
        lambda state: shared.setstate(pickle.loads(state)),
        shared.seed,
    )


def _follow_children(process: Process) -> None:
    drawn = [0]

    def before_fork() -> None:
        drawn[0] = process.entropy.draw()

    def after_fork() -> None:
        session, process.session, process.child = process.session, None, True
        if session:
            process.forked_from = session
            session.detach()
        _enter_stream(process, drawn[0])

    process.patcher.at_fork(before=before_fork, after_in_child=after_fork)
    send_to_spawned(process, lambda: process.entropy.draw() % 2**32, _receive_stream)


def _enter_stream(process: Process, stream: int) -> None:
    """Seed a child. Python reseeds `random` in a forked child, and leaves the other RNGs as they are. So do we."""
    debug.log(f"this child process draws from stream {stream}")
    process.entropy.rebase("child", stream)
    process.global_state["random"].reseed(derive(stream))  # type: ignore[misc]


def _receive_stream(stream: int) -> None:
    process = current()
    if process is None:
        os.environ[STREAM] = str(stream)
    else:  # A fork server has imported the script already.
        _enter_stream(process, stream)

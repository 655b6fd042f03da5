"""What Keras keeps for the whole thread: the RNG for calls with no seed, and the counts behind `dense_3`."""

from __future__ import annotations

import collections
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.random import seed_generator

from rewriter.plugin import Host, require

_NAMES = "object_name_uids"
_GENERATOR = getattr(seed_generator, "GLOBAL_SEED_GENERATOR", "global_seed_generator")


def install(host: Host) -> None:
    if _GENERATOR not in seed_generator.global_seed_generator.__code__.co_consts:  # Keras 3.12 spells it out there.
        require(seed_generator, "GLOBAL_SEED_GENERATOR")
    host.add_global_state("keras", _read, _write)


def _read() -> dict[str, Any]:
    generator = global_state.get_global_attribute(_GENERATOR)
    return {
        "generator": generator and keras.ops.convert_to_numpy(generator.state.value).tolist(),
        "names": dict(global_state.get_global_attribute(_NAMES) or {}),
    }


def _write(saved: dict[str, Any]) -> None:
    generator = None
    if saved["generator"]:
        # It is made on first use, with a draw from `random` that the resumed run must not repeat.
        generator = global_state.get_global_attribute(_GENERATOR)
        generator = generator or keras.random.SeedGenerator(0)
        generator.state.assign(saved["generator"])
    global_state.set_global_attribute(_GENERATOR, generator)
    # Names are numbers too: a metric's name is its key in the logs.
    global_state.set_global_attribute(_NAMES, collections.defaultdict(int, saved["names"]))

"""Seed NumPy's RNGs, also those that are made with no seed, and read and write their states."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from rewriter.plugin import Host, Parts, Recipe, TypeHandler, require


def install(host: Host) -> None:
    shared = np.random.get_state.__self__  # type: ignore[attr-defined]
    shared.seed(host.seed)
    host.add_global_state(
        "numpy",
        lambda: pickle.dumps(shared.get_state(legacy=False)),
        lambda state: shared.set_state(pickle.loads(state)),
        lambda seed: shared.seed(seed % 2**32),
    )
    host.register(np.random.RandomState, Legacy())
    host.register(np.random.Generator, GeneratorHandler())
    host.register(np.random.BitGenerator, Bits())
    with host.feature("seeding the generators that are made with no seed"):
        from numpy.random import bit_generator

        # Every unseeded RNG, old style or new, gets its entropy from this one private name.
        require(bit_generator, "randbits")
        host.patch(bit_generator, "randbits", lambda bits: host.entropy() % 2**bits)


class Legacy(TypeHandler):
    is_rng = True

    def read(self, obj: Any) -> Parts:
        return {"@": pickle.dumps(obj.get_state(legacy=False))}

    def write(self, obj: Any, parts: Parts) -> None:
        obj.set_state(pickle.loads(parts["@"]))

    def recipe(self, obj: Any) -> Recipe:
        if obj is np.random.get_state.__self__:  # type: ignore[attr-defined]
            return getattr, (np.random.mtrand, "_rand")
        return pickle.loads, (pickle.dumps(obj),)


class GeneratorHandler(TypeHandler):
    frozen = True

    def read(self, obj: Any) -> Parts:
        return {"bit_generator": obj.bit_generator}

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), (obj.bit_generator,)


class Bits(TypeHandler):
    """The count of children that were spawned is state too."""

    is_rng = True

    def read(self, obj: Any) -> Parts:
        return {"@": pickle.dumps(obj.state), "@spawned": getattr(_seeds(obj), "n_children_spawned", 0)}

    def write(self, obj: Any, parts: Parts) -> None:
        obj.state = pickle.loads(parts["@"])
        if (missing := parts["@spawned"] - self.read(obj)["@spawned"]) > 0:
            _seeds(obj).spawn(missing)

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), (_seeds(obj) or 0,)


def _seeds(bits: Any) -> Any:
    return getattr(bits, "seed_seq", None)

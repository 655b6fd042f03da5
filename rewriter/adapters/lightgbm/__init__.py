"""LightGBM: the loops of `train` and `cv`, which the scikit-learn interface runs too, and the objects in them."""

from __future__ import annotations

from typing import Any

import lightgbm

from rewriter.plugin import Host, Parts, TypeHandler, Writer

_COLUMNS = ("label", "weight", "init_score", "group")

WRITERS = {"lightgbm": [Writer("Booster.save_model", 1, "filename")]}


def install(host: Host) -> None:
    host.register(lightgbm.Dataset, DatasetHandler())
    with host.feature("saving a `Booster`", sole_saver_of=(lightgbm.Booster,)):
        from rewriter.adapters.lightgbm import boosters, rounds

        boosters.install(host, rounds.install(host))
    for name in ("train", "cv"):
        host.wrap_loop(f"lightgbm.engine:{name}", over="num_boost_round")


class DatasetHandler(TypeHandler):
    """A `Dataset` builds its bins again when it is next used. The columns that a loop may set are saved."""

    phase = 4  # After the columns, which the library copies.

    def read(self, obj: Any) -> Parts:
        return {name: getattr(obj, name) for name in ("data", *_COLUMNS)}

    def write(self, obj: Any, parts: Parts) -> None:
        for name in _COLUMNS:
            getattr(obj, f"set_{name}")(parts[name])

"""XGBoost: a `DMatrix` has no pickle. Its features never change, and the columns that a loop may set are saved.

A `Booster`'s pickle leaves out the RNGs that pick rows and columns. They lie in C++ under no exported name, and are
seeded for a model's first round, so a model that is trained from its start within one step needs none of them.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import xgboost  # type: ignore[import-not-found,unused-ignore]

from rewriter.plugin import Host, Parts, TypeHandler, Writer

_COLUMNS = ("label", "weight", "base_margin", "label_lower_bound", "label_upper_bound")
_SAMPLING = re.compile(
    r'"(subsample|colsample_by\w+)": ?"(?!1")|"(rate_drop|one_drop)": ?"(?!0")|"feature_selector": ?"(shuffle|random)"'
)
_RESEEDING = re.compile(r'"seed_per_iteration": ?"1"')

WRITERS = {"xgboost": [Writer("Booster.save_model", 1, "fname")]}


def install(host: Host) -> None:
    host.register(xgboost.DMatrix, Matrix())
    last_steps = weakref.WeakKeyDictionary[Any, int]()

    def train(original: Callable[..., Any], booster: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(booster, *args, **kwargs)
        if host.in_loop and (before := last_steps.get(booster)) != host.step:
            last_steps[booster] = host.step
            config = booster.save_config() if booster.num_boosted_rounds() > 1 else ""
            if (found := _SAMPLING.search(config)) and (before is not None or not _RESEEDING.search(config)):
                name = found[0].split('"')[1]
                text = f"XGBoost goes on training a model with `{name}`, from an RNG that we cannot save"
                host.warn("library-random", f"{text}; a resume may not be exact")
        return result

    for name in ("update", "boost"):
        host.wrap(xgboost.Booster, name, train)


class Matrix(TypeHandler):
    def read(self, obj: Any) -> Parts:
        return {name: obj.get_float_info(name).tobytes() for name in _COLUMNS}

    def write(self, obj: Any, parts: Parts) -> None:
        for name, now in self.read(obj).items():
            if parts[name] != now:
                column, rows = np.frombuffer(parts[name], np.float32), obj.num_row()
                obj.set_info(**{name: column.reshape(rows, -1) if len(column) > rows else column})

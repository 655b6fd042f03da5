"""XGBoost: the loops of `train` and `cv`, which the scikit-learn interface runs too, and the objects in them."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xgboost

from rewriter.adapters._boosting import RESTORED, Rounds
from rewriter.plugin import Host, Instance, Parts, TypeHandler, Writer, attributes, blank

_COLUMNS = ("label", "weight", "base_margin", "label_lower_bound", "label_upper_bound")
_SAMPLING = re.compile(
    r'"(subsample|colsample_by\w+)": ?"(?!1")|"(rate_drop|one_drop)": ?"(?!0")|"feature_selector": ?"(shuffle|random)"'
)
_SETTING = re.compile(r'"(\w+)": ?"(-?\d*\.\d+(?:e[-+]?\d+)?|-?\d+e[-+]?\d+)"')
_FIRST_SAMPLE_STAYS = [
    re.compile(pattern)
    for pattern in ('"tree_method": ?"approx"', '"subsample": ?"(?!1")', '"reg:(squared|absolute|quantile)error"')
]
"""Under these objectives the hessian is constant, so the data is not sketched again for each round."""

WRITERS = {"xgboost": [Writer("Booster.save_model", 1, "fname")]}


def install(host: Host) -> None:
    rounds, fractions = Rounds(host, "XGBoost"), Fractions()
    busy: list[Any] = []

    def train(original: Callable[..., Any], booster: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        # `update` calls `boost` for an objective of the user's.
        if booster in busy or not rounds.may_follow_resume(booster) or not (config := _sampling_config(booster)):
            return original(booster, data, *args, **kwargs)
        if all(pattern.search(config) for pattern in _FIRST_SAMPLE_STAYS):
            text = "XGBoost's `approx` keeps the bins that it made from its first `subsample`"
            host.warn("library-random", f"{text}, so a resume may not be exact; `hist` does not")
        own_seed = json.loads(config)["learner"]["generic_param"]["seed"]
        booster.load_config(config)  # This makes the updaters anew, and with them the RNG that picks columns.
        fractions.mend(booster, config)
        booster.set_param("seed", rounds.seed(own_seed, booster.num_boosted_rounds()))
        busy.append(booster)
        try:
            return original(booster, data, *args, **kwargs)
        finally:
            busy.remove(booster)
            booster.set_param("seed", own_seed)

    host.register(xgboost.DMatrix, Matrix())
    host.register(xgboost.Booster, Model(host, rounds, fractions))
    host.wrap(xgboost.Booster, "set_param", fractions.set_param)
    for name in ("update", "boost"):
        host.wrap(xgboost.Booster, name, train)
    for name in ("train", "cv"):
        host.wrap_loop(f"xgboost.training:{name}", over="num_boost_round")


def _sampling_config(booster: Any) -> str | None:
    config = booster.save_config()
    return config if _SAMPLING.search(config) else None


class Fractions:
    """XGBoost may read a number back from its own settings as the next one. So keep the text that it first read."""

    def __init__(self) -> None:
        self.given = weakref.WeakKeyDictionary[Any, dict[str, str]]()

    def set_param(self, original: Callable[..., None], booster: Any, params: Any, value: Any = None) -> None:
        pairs = [(params, value)] if isinstance(params, str) else params
        pairs = list(pairs.items() if isinstance(pairs, Mapping) else pairs)
        original(booster, pairs)
        self.given.setdefault(booster, {}).update((name, str(each)) for name, each in pairs if each is not None)

    def mend(self, booster: Any, config: str) -> bool:
        """Undo what loading `config` has done to its numbers. Return whether the booster now has exactly those."""
        if moved := {name for name, _ in set(_SETTING.findall(config)) - set(_SETTING.findall(booster.save_config()))}:
            booster.set_param({name: text for name, text in self.given.get(booster, {}).items() if name in moved})
        return not moved or _SETTING.findall(booster.save_config()) == _SETTING.findall(config)


class Model(Instance):
    """A `Booster`. Its pickle has the trees and the settings."""

    ignored = frozenset({"handle"})

    def __init__(self, host: Host, rounds: Rounds, fractions: Fractions) -> None:
        self._host, self._rounds, self._fractions = host, rounds, fractions

    def read(self, obj: Any) -> Parts:
        settings = json.dumps([obj.save_config(), self._fractions.given.get(obj, {})])
        return super().read(obj) | {"@": bytes(obj.__getstate__()["handle"]), "@settings": settings}

    def write(self, obj: Any, parts: Parts) -> None:
        parts = dict(parts)
        model, (config, given) = parts.pop("@"), json.loads(parts.pop("@settings"))
        super().write(obj, parts)
        if "handle" in attributes(obj):
            attributes(blank(xgboost.Booster))["handle"] = obj.handle  # Which frees it, as it goes.
        obj.__setstate__({"handle": bytearray(model)})
        self._rounds.first_steps[obj], self._fractions.given[obj] = RESTORED, given
        if not self._fractions.mend(obj, config):
            text = "XGBoost has read a model's settings back as slightly other numbers, so this resume may not be exact"
            self._host.warn("unsaved", text)

    def summary(self, obj: Any) -> bytes:
        return bytes(obj.save_raw())


class Matrix(TypeHandler):
    """A `DMatrix` has no pickle. Its features never change, and the columns that a loop may set are saved."""

    def read(self, obj: Any) -> Parts:
        return {name: obj.get_float_info(name).tobytes() for name in _COLUMNS}

    def write(self, obj: Any, parts: Parts) -> None:
        for name, now in self.read(obj).items():
            if parts[name] != now:
                column, rows = np.frombuffer(parts[name], np.float32), obj.num_row()
                obj.set_info(**{name: column.reshape(rows, -1) if len(column) > rows else column})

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
    fractions = Fractions()
    training = Training(host, fractions)
    host.register(xgboost.DMatrix, Matrix())
    host.register(xgboost.Booster, Model(host, training, fractions))
    host.wrap(xgboost.DMatrix, "set_weight", training.set_weight)
    host.wrap(xgboost.Booster, "set_param", fractions.set_param)
    for name in ("update", "boost"):
        host.wrap(xgboost.Booster, name, training.update)
    for name in ("train", "cv"):
        host.wrap_loop(f"xgboost.training:{name}", over="num_boost_round")


class Training(Rounds):
    """All boosters draw from one RNG, which any of them seeds when it finds that its own seed is new."""

    def __init__(self, host: Host, fractions: Fractions) -> None:
        super().__init__(host, "XGBoost")
        self._fractions = fractions
        self._binned = weakref.WeakSet[Any]()
        self._busy: list[Any] = []  # `update` calls `boost` for an objective of the user's.

    def update(self, original: Callable[..., Any], booster: Any, *args: Any, **kwargs: Any) -> Any:
        if booster in self._busy:
            return original(booster, *args, **kwargs)
        self._binned.update(each for each in (*args[:1], kwargs.get("dtrain")) if isinstance(each, xgboost.DMatrix))
        is_first = self._host.in_loop and booster not in self.first_steps
        may_follow = self.may_follow_resume(booster)
        if not ((may_follow or is_first) and _SAMPLING.search(config := booster.save_config())):
            return original(booster, *args, **kwargs)
        own_seed = int(json.loads(config)["learner"]["generic_param"]["seed"])
        if may_follow or booster.num_boosted_rounds():
            self._seed_anew(booster, config, own_seed)
        else:  # It starts as it would without us, although a snapshot may have woken other boosters since it was made.
            booster.set_param("seed", own_seed ^ 1)
            booster.save_config()
            booster.set_param("seed", own_seed)
        self._busy.append(booster)
        try:
            return original(booster, *args, **kwargs)
        finally:
            self._busy.remove(booster)
            booster.set_param("seed", own_seed)

    def _seed_anew(self, booster: Any, config: str, own_seed: int) -> None:
        if all(pattern.search(config) for pattern in _FIRST_SAMPLE_STAYS):
            text = "XGBoost's `approx` keeps the bins that it made from its first `subsample`"
            self._host.warn("library-random", f"{text}, so a resume may not be exact; `hist` does not")
        booster.load_config(config)  # This makes the updaters anew, and with them the RNG that picks columns.
        self._fractions.mend(booster, config)
        booster.set_param("seed", self.seed(own_seed, booster.num_boosted_rounds()))

    def set_weight(self, original: Callable[..., None], data: Any, *args: Any, **kwargs: Any) -> None:
        if self._host.in_loop and data in self._binned:
            text = "XGBoost keeps the bins and sums that it made from a DMatrix's first weights"
            self._host.warn("library-random", f"{text}, so a resume after `set_weight` may not be exact")
        original(data, *args, **kwargs)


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

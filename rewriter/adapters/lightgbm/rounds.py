"""Make each of LightGBM's rounds depend on nothing but the trees so far, their scores, and the round's number."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import lightgbm

from rewriter.adapters._boosting import Rounds
from rewriter.adapters.lightgbm import native
from rewriter.adapters.lightgbm.native import Settings
from rewriter.plugin import Host

_FRACTIONS = ("bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction")
_HIDDEN = (
    ("boosting", "dart", "which trees it drops, and their weights"),
    ("boosting", "rf", "the average of its trees"),
    ("data_sample_strategy", "goss", "how many rounds it has done"),
    ("objective", "rank_xendcg", "the objective's RNG"),
    ("use_quantized_grad", "1", "the RNG that rounds gradients"),
)


class Training(Rounds):
    """What we know of each booster that is being trained."""

    def __init__(self, host: Host) -> None:
        super().__init__(host, "LightGBM")
        self.numbers = weakref.WeakKeyDictionary[Any, int]()
        """That of the next round. A round that finds no split adds no tree, and still counts."""
        self._settings = weakref.WeakKeyDictionary[Any, Settings]()

    def settings(self, booster: Any) -> Settings:
        if booster not in self._settings:
            self._settings[booster] = native.settings_of(booster)
        return self._settings[booster]

    def reset_parameter(self, original: Callable[..., Any], booster: Any, *args: Any, **kwargs: Any) -> Any:
        self._settings.pop(booster, None)
        return original(booster, *args, **kwargs)

    def update(self, original: Callable[..., Any], booster: Any, *args: Any, **kwargs: Any) -> Any:
        number = self.numbers[booster] if booster in self.numbers else booster.current_iteration()
        self.numbers[booster] = number + 1
        if not self.may_follow_resume(booster):
            return original(booster, *args, **kwargs)
        settings = self.settings(booster)
        if hidden := hidden_state(booster, settings):
            self._host.warn("library-random", f"LightGBM does not tell {hidden}, so a resume may not be exact")
            return original(booster, *args, **kwargs)
        if booster.train_set_version != booster.train_set.version:  # As a resume would, it sees the new labels.
            text = "LightGBM's metrics keep what they made from a Dataset's first labels and weights"
            self._host.warn("library-random", f"{text}, so after a resume they may differ")
            native.set_objective(booster._handle, settings, settings["objective"])
        if not (seeds := self._seeds(settings, number)):
            return original(booster, *args, **kwargs)
        if "bagging_seed" in seeds:  # It is read only when something else about bagging has changed.
            native.change(booster._handle, bagging_freq=int(settings["bagging_freq"]) + 1)
        native.change(booster._handle, bagging_freq=settings["bagging_freq"], **seeds)
        try:
            return original(booster, *args, **kwargs)
        finally:
            native.change(booster._handle, **{name: settings[name] for name in seeds})

    def _seeds(self, settings: Settings, number: int) -> dict[str, int]:
        """Return the seeds of the RNGs that are in use. A bag of rows lasts for `bagging_freq` rounds."""
        every = int(settings["bagging_freq"])
        turns = {}
        if every > 0 and any(float(settings[name]) < 1 for name in _FRACTIONS):
            turns["bagging_seed"] = number // every
        if min(float(settings["feature_fraction"]), float(settings["feature_fraction_bynode"])) < 1:
            turns["feature_fraction_seed"] = number
        if settings["extra_trees"] == "1":
            turns["extra_seed"] = number
        return {name: self.seed(settings[name], name, turn) for name, turn in turns.items()}

    def rollback(self, original: Callable[..., Any], booster: Any) -> Any:
        if self.may_follow_resume(booster) and booster.current_iteration() and self._host.in_loop:
            text = "LightGBM cannot take back a round from before a resume, so a resume may not be exact"
            self._host.warn("library-random", text)
        return original(booster)


def hidden_state(booster: Any, settings: Settings) -> str | None:
    """Name state that no call reaches. The settings of such a booster are never touched, since that would reset it."""
    for name, value, what in _HIDDEN:
        if settings.get(name) == value:
            return f"{what} ({name}={value})"
    if settings.get("cegb_penalty_feature_lazy") or settings.get("cegb_penalty_feature_coupled"):
        return "which features it has paid for (cegb_penalty_feature_*)"
    if getattr(booster.train_set, "position", None) is not None:
        return "the bias that it has learnt for each position"
    return None


def install(host: Host) -> Training:
    def create(original: Callable[..., None], booster: Any, params: Any = None, *args: Any, **kwargs: Any) -> None:
        """Left to itself, LightGBM times two ways of adding up, and takes the quicker."""
        if next(iter(args), kwargs.get("train_set")) is not None:
            params = {"deterministic": True, **(params or {})}
            if not (params.get("force_row_wise") or "force_col_wise" in params):
                params["force_col_wise"] = True
        original(booster, params, *args, **kwargs)

    training = Training(host)
    host.wrap(lightgbm.Booster, "update", training.update)
    host.wrap(lightgbm.Booster, "reset_parameter", training.reset_parameter)
    host.wrap(lightgbm.Booster, "rollback_one_iter", training.rollback)
    if host.deterministic:
        host.wrap(lightgbm.Booster, "__init__", create)
    return training

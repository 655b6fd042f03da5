"""Save a `Booster` so that it can go on training, which one that LightGBM has loaded or unpickled cannot.

Beside the trees, training needs their summed scores for each row. A restore makes a new native booster over the same
data, with those scores as its starting point, and gives it the trees.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import lightgbm
import numpy as np

from rewriter.adapters._boosting import RESTORED
from rewriter.adapters.lightgbm import native
from rewriter.adapters.lightgbm.native import Settings
from rewriter.adapters.lightgbm.rounds import Training, hidden_state
from rewriter.plugin import IGNORED, REMEDY, Host, Inexact, Instance, Moved, Parts, attributes, derive

_COUNT, _PREDICTOR, _BUFFERS, _FRESH = (
    f"_Booster__{name}" for name in ("num_dataset", "init_predictor", "inner_predict_buffer", "is_predicted_cur_iter")
)
_SEEDS = ("bagging_seed", "drop_seed", "extra_seed", "feature_fraction_seed", "objective_seed")
_WITH_LINK = re.compile("binary|cross_entropy.*|gamma|multiclass.*|poisson|tweedie")
"""The objectives whose predictions are not the scores themselves."""


def install(host: Host, training: Training) -> None:
    used = {*lightgbm.Booster.add_valid.__code__.co_names}
    if missing := {"_handle", _COUNT, _PREDICTOR, _BUFFERS, _FRESH} - used:
        raise Moved(f"this release's `Booster` has no `{min(missing)}`", REMEDY)
    host.register(lightgbm.Booster, Model(training))
    host.register("lightgbm.basic._InnerPredictor", IGNORED)  # A copy of `init_model`, whose trees the booster has.


class Model(Instance):
    phase = 5  # After its data sets.
    ignored = frozenset({"_handle", "train_set_version", _PREDICTOR, _BUFFERS, _FRESH})

    def __init__(self, training: Training) -> None:
        self._training = training

    def read(self, obj: Any) -> Parts:
        parts = super().read(obj) | {"@": obj.model_to_string(num_iteration=-1)}
        if "train_set" in parts and obj in self._training.numbers:
            parts |= {"@round": self._training.numbers[obj], "@scores": _scores(obj, self._training.settings(obj))}
        return parts

    def write(self, obj: Any, parts: Parts) -> None:
        own, parts = attributes(obj), dict(parts)
        text, number, scores = parts.pop("@"), parts.pop("@round", None), parts.pop("@scores", ())
        super().write(obj, parts)
        if number is None and "train_set" in own and "_handle" in own:
            return  # It has not been trained since set-up made it.
        before, own["_handle"] = own.get("_handle"), native.load(text)
        if before:
            native.call("Free", before)
        for index in reversed([n for n, each in enumerate(own.get("valid_sets", ())) if each is None]):
            # The loop added this one, and the user has been told that it cannot be saved.
            del obj.valid_sets[index], obj.name_valid_sets[index]
            scores, own[_COUNT] = scores[: index + 1] + scores[index + 2 :], len(obj.valid_sets) + 1
        data = [own.get("train_set"), *own.get("valid_sets", ())]
        own |= {_BUFFERS: [None] * len(data), _FRESH: [False] * len(data)}
        if data[0] is not None:
            _make_trainable(obj, data, scores)
            own.setdefault(_PREDICTOR, obj.train_set._predictor)
            own["train_set_version"] = obj.train_set.version
        if self.summary(obj) != _trees(text):
            raise Inexact("LightGBM has read a model back as another")
        if number is not None:
            self._training.numbers[obj], self._training.first_steps[obj] = number, RESTORED

    def summary(self, obj: Any) -> bytes:
        return _trees(obj.model_to_string(num_iteration=-1))


def _trees(model: str) -> bytes:
    """A tree of one leaf loses its weight when it is loaded, and nothing reads that."""
    trees = model.partition("\nend of trees")[0].partition("\nTree=0")[2]
    return re.sub(r"\nleaf_weight=\S*\n", "\n", trees).encode()


def _scores(booster: Any, settings: Settings) -> tuple[bytes, ...]:
    """Return the scores for each data set. They come only through the objective, so that is taken off meanwhile."""
    handle, indexes = booster._handle, range(1 + len(booster.valid_sets))
    has_link = _WITH_LINK.fullmatch(settings["objective"]) or settings["reg_sqrt"] == "1"
    if not has_link or hidden_state(booster, settings):
        found = tuple(native.predictions(handle, index) for index in indexes)
        return tuple(_unlinked(each, settings) for each in found) if has_link else found
    native.set_objective(handle, settings, settings["objective"])  # If there is no way back, fail before the harm.
    native.set_objective(handle, settings, "none")
    try:
        return tuple(native.predictions(handle, index) for index in indexes)
    finally:
        native.set_objective(handle, settings, settings["objective"])


def _unlinked(predictions: bytes, settings: Settings) -> bytes:
    """Work back to the scores, but for rounding, where a change of the objective would disturb the training."""
    values, objective = np.frombuffer(predictions), settings["objective"]
    if not _WITH_LINK.fullmatch(objective):
        return (np.sign(values) * np.sqrt(np.abs(values))).tobytes()
    values = np.maximum(values, np.finfo(float).tiny)
    if objective in ("binary", "multiclassova", "cross_entropy"):
        odds = values / np.maximum(1 - values, np.finfo(float).eps)
        return (np.log(odds) / (1 if objective == "cross_entropy" else float(settings["sigmoid"]))).tobytes()
    return np.log(np.expm1(values) if objective == "cross_entropy_lambda" else values).tobytes()


def _make_trainable(booster: Any, data: list[Any], scores: tuple[bytes, ...]) -> None:
    """Replace the handle of a model that was loaded by one that has the data."""
    loaded, settings = booster._handle, native.settings_of(booster)
    starts = [np.frombuffer(each) for each in scores] if booster.current_iteration() else []
    if starts and settings["boosting"] == "rf":  # It takes no scores for its training set, and sums for the others.
        starts = [each * booster.current_iteration() for each in starts]
    with contextlib.ExitStack() as stack:
        for index, (each, start) in enumerate(zip(data, starts, strict=False)):
            if index or settings["boosting"] != "rf":
                stack.enter_context(_starting_from(each.construct(), start))
        quiet = {name: value for name, value in booster.params.items() if name != "verbose"} | {"verbosity": -1}
        if hidden_state(booster, settings):  # With its first seeds it would draw its first samples again.
            quiet |= {name: derive(settings[name], booster.current_iteration()) % 2**30 for name in _SEEDS}
        booster._handle = native.create(data[0].construct(), quiet)
        native.call("Merge", booster._handle, loaded)
        for each in data[1:]:
            native.call("AddValidData", booster._handle, each.construct()._handle)
    native.call("Free", loaded)
    native.change(booster._handle, verbosity=settings["verbosity"])


@contextlib.contextmanager
def _starting_from(data: Any, scores: Any) -> Iterator[None]:
    before, version = data.get_field("init_score"), data.version
    data.set_field("init_score", scores)
    try:
        yield
    finally:
        data.set_field("init_score", before)
        data.version = version

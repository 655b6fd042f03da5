"""Calls of LightGBM's C API. Its Python class would note each setting as the user's, and cannot swap its own handle."""

from __future__ import annotations

import ctypes
import re
from typing import Any

import numpy as np
from lightgbm import basic

from rewriter.plugin import require

require(basic, "_LIB", "_safe_call", "_c_str", "_param_dict_to_str")

Settings = dict[str, str]
_SETTING = re.compile(r"^\[(\w+): (.*)\]$", re.MULTILINE)


def call(name: str, *args: Any) -> None:
    basic._safe_call(getattr(basic._LIB, f"LGBM_Booster{name}")(*args))


def settings_of(booster: Any) -> Settings:
    """Return the settings in force, by their main names. Fractions are rounded."""
    return dict(_SETTING.findall(booster.model_to_string(num_iteration=1).rpartition("\nparameters:\n")[2]))


def change(handle: Any, **settings: object) -> None:
    call("ResetParameter", handle, basic._c_str(basic._param_dict_to_str(settings)))


def set_objective(handle: Any, settings: Settings, objective: str) -> None:
    """Make the objective anew, without the lines that it would print."""
    change(handle, objective=objective, num_class=settings["num_class"], verbosity=-1)
    change(handle, verbosity=settings["verbosity"])


def create(train_set: Any, params: dict[str, Any]) -> Any:
    handle = ctypes.c_void_p()
    call("Create", train_set._handle, basic._c_str(basic._param_dict_to_str(params)), ctypes.byref(handle))
    return handle


def load(text: str) -> Any:
    handle = ctypes.c_void_p()
    call("LoadModelFromString", basic._c_str(text), ctypes.byref(ctypes.c_int()), ctypes.byref(handle))
    return handle


def predictions(handle: Any, index: int) -> bytes:
    """Return what the model predicts for its training set (index 0) or a validation set, which it keeps up to date."""
    size = ctypes.c_int64()
    call("GetNumPredict", handle, index, ctypes.byref(size))
    values = np.empty(size.value)
    call("GetPredict", handle, index, ctypes.byref(size), values.ctypes.data_as(ctypes.POINTER(ctypes.c_double)))
    return values.tobytes()

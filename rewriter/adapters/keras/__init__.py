"""Keras 3: its global state, its objects, and `fit`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import keras

from rewriter.patching.patcher import Moved

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    if int(keras.__version__.partition(".")[0]) < 3:
        raise Moved("Keras 3 is needed")
    process.install_features(__name__, ambient="saving the global seed generator")
    holders = (keras.Layer, keras.optimizers.Optimizer)
    with process.feature("saving layers, optimizers and callbacks", sole_saver_of=holders):
        from rewriter.adapters.keras import objects

        objects.install(process)
    process.install_features(__name__, fitting="saving `fit`")

"""Keras 3: its global state, its objects, and `fit`."""

from __future__ import annotations

import keras

from rewriter.plugin import Host, Moved


def install(host: Host) -> None:
    if int(keras.__version__.partition(".")[0]) < 3:
        raise Moved("Keras 3 is needed")
    host.install_features(__name__, global_state="saving the global seed generator")
    holders = (keras.Layer, keras.optimizers.Optimizer)
    with host.feature("saving layers, optimizers and callbacks", sole_saver_of=holders):
        from rewriter.adapters.keras import objects

        objects.install(host)
    host.install_features(__name__, fitting="saving `fit`")

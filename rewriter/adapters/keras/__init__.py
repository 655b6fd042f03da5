"""Keras 3: its global state, its objects, and `fit`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import keras

from rewriter.runtime.patcher import Moved

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def install(process: Process) -> None:
    if int(keras.__version__.partition(".")[0]) < 3:
        raise Moved("Keras 3 is needed")
    from rewriter.adapters.keras import ambient, fitting, objects

    ambient.install(process)
    objects.install(process)
    fitting.install(process)

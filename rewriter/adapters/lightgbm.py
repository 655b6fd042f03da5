"""LightGBM: a `Dataset` builds its bins again when it is next used. The columns that a loop may set are saved."""

from __future__ import annotations

from typing import Any

import lightgbm  # type: ignore[import-not-found,unused-ignore]

from rewriter.plugin import Host, Parts, TypeHandler, Writer

_COLUMNS = ("label", "weight", "init_score", "group")

WRITERS = {"lightgbm": [Writer("Booster.save_model", 1, "filename")]}


def install(host: Host) -> None:
    host.register(lightgbm.Dataset, DatasetHandler())


class DatasetHandler(TypeHandler):
    phase = 4  # After the columns, which the library copies.

    def read(self, obj: Any) -> Parts:
        return {name: getattr(obj, name) for name in ("data", *_COLUMNS)}

    def write(self, obj: Any, parts: Parts) -> None:
        for name in _COLUMNS:
            getattr(obj, f"set_{name}")(parts[name])

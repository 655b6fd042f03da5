"""XGBoost: a `DMatrix` has no pickle. Its features never change, and the columns that a loop may set are saved."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xgboost  # type: ignore[import-not-found,unused-ignore]

from rewriter.runtime.state.kind import Kind, Parts

if TYPE_CHECKING:
    from rewriter.runtime.process import Process

_COLUMNS = ("label", "weight", "base_margin", "label_lower_bound", "label_upper_bound")


def install(process: Process) -> None:
    process.kinds.register(xgboost.DMatrix, Matrix())


class Matrix(Kind):
    def read(self, obj: Any) -> Parts:
        return {name: obj.get_float_info(name).tobytes() for name in _COLUMNS}

    def write(self, obj: Any, parts: Parts) -> None:
        for name, now in self.read(obj).items():
            if parts[name] != now:
                column, rows = np.frombuffer(parts[name], np.float32), obj.num_row()
                obj.set_info(**{name: column.reshape(rows, -1) if len(column) > rows else column})

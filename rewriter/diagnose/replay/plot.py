"""The chart of `replay --plot`: one panel for each expression, over the steps."""

from __future__ import annotations

import importlib.util
import math
import os
from pathlib import Path
from typing import Any

from rewriter.errors import DetrainError

_FORMATS = (".png", ".svg", ".pdf")


class Plot:
    def __init__(self, path: Path, expressions: list[str]) -> None:
        """Refuses now what would fail after the replay."""
        if path.suffix.lower() not in _FORMATS:
            raise DetrainError(f"--plot cannot write {path}", f"end its name in one of {', '.join(_FORMATS)}")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise DetrainError(f"--plot cannot write {path}", "name a file in a folder that you may write to")
        if importlib.util.find_spec("matplotlib") is None:
            raise DetrainError("--plot needs matplotlib", "pip install 'detrain-rewrite[plot]'")
        self._path, self._expressions = path, expressions
        self._points: list[list[tuple[int, float]]] = [[] for _ in expressions]

    def add(self, step: int, values: list[Any]) -> None:
        for points, value in zip(self._points, values, strict=True):
            while isinstance(value, list) and len(value) == 1:
                value = value[0]
            if isinstance(value, (int, float)) or value in ("nan", "inf", "-inf"):
                points.append((step, float(value)))

    def write(self) -> list[str]:
        """Return the expressions that are left out, because they gave no numbers."""
        from matplotlib.figure import Figure

        named = dict(zip(self._expressions, self._points, strict=True))
        panels = {text: points for text, points in named.items() if points}
        if panels:
            figure = Figure(figsize=(8, 0.6 + 2.2 * len(panels)), layout="constrained")
            column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
            for axes, (text, points) in zip(column, panels.items(), strict=True):
                axes.plot(*zip(*points, strict=True), linewidth=1, marker="." if len(points) < 200 else "")
                axes.set_title(text, loc="left", fontsize=10, parse_math=False)
                axes.xaxis.get_major_locator().set_params(integer=True)
                if bad := [step for step, value in points if not math.isfinite(value)]:
                    place = axes.get_xaxis_transform()
                    axes.plot(bad, [0.5] * len(bad), "rx", transform=place, label=f"not finite from step {bad[0]}")
                    axes.legend()
            column[-1].set_xlabel("step")
            figure.savefig(self._path)
        return [text for text in named if text not in panels]

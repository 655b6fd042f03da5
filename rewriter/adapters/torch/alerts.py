"""Turn PyTorch's warning of an operation with no deterministic form into ours, whatever filters the script sets.

Many scripts ignore all warnings, which would hide it, and some make them errors, which would end the training.
"""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from rewriter.process.observer import Observer

if TYPE_CHECKING:
    from rewriter.engine.loops import Loop
    from rewriter.process import Process

_ALERT = re.compile(
    r"(.*?) (?:does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
    r"|.* not deterministic because it uses (\w+)"
)


def install(process: Process) -> None:
    if not process.settings.deterministic:
        return
    alerts = Alerts(process)

    def change_filters(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        alerts.go_first()

    for name in ("filterwarnings", "simplefilter", "resetwarnings"):
        process.patcher.wrap(warnings, name, change_filters)
    process.observers.append(alerts)
    alerts.go_first()


class Alerts(Observer):
    """Stands for the pattern of the first warnings filter, and so is shown the text of every warning."""

    pattern = _ALERT.pattern

    def __init__(self, process: Process) -> None:
        self._process = process
        self._named: set[str] = set()
        self._filter = ("ignore", self, UserWarning, None, 0)

    def go_first(self) -> None:
        filters: Any = warnings.filters
        filters[:] = [self._filter, *(other for other in filters if other is not self._filter)]

    def entered(self, loop: Loop) -> None:
        self.go_first()  # PyTorch may have been imported inside `catch_warnings`.

    def match(self, text: str) -> bool:
        found = _ALERT.match(text)
        if found and (operation := found[1] or found[2]) not in self._named:
            self._named.add(operation)
            self._process.warn(
                "nondeterministic",
                f"`{operation}`{self._place()} does not have a deterministic implementation and runs as it is, "
                "so two runs may differ and a resume may not be exact",
            )
        return bool(found)

    def _place(self) -> str:
        project = self._process.project
        frame: FrameType | None = sys._getframe()
        while frame and not project.owns_frame(frame):
            frame = frame.f_back
        return f" at {project.relative(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern,)  # scikit-learn sends the filters to its workers.

"""Turn PyTorch's warning of an operation with no deterministic form into ours, whatever filters the script sets.

Many scripts ignore all warnings, which would hide it, and some make them errors, which would end the training.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import Any

from rewriter.plugin import Host

# The warning has no class of its own, so only its text tells.
_ALERT = re.compile(
    r"(.*?) (?:does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
    r"|.* not deterministic because it uses (\w+)"
)


def install(host: Host) -> None:
    if not host.deterministic:
        return
    alerts = Alerts(host)

    def change_filters(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        alerts.go_first()

    for name in ("filterwarnings", "simplefilter", "resetwarnings"):
        host.wrap(warnings, name, change_filters)
    host.observe(entered=alerts.go_first)  # PyTorch may have been imported inside `catch_warnings`.
    host.on_undo(alerts.leave)
    alerts.go_first()


class Alerts:
    """Stands for the pattern of the first warnings filter, and so is shown the text of every warning."""

    pattern = _ALERT.pattern

    def __init__(self, host: Host) -> None:
        self._host = host
        self._named: set[str] = set()
        self._filter = ("ignore", self, UserWarning, None, 0)

    def go_first(self) -> None:
        self.leave()
        warnings.filters.insert(0, self._filter)  # type: ignore[attr-defined]

    def leave(self) -> None:
        filters: Any = warnings.filters
        filters[:] = [other for other in filters if other is not self._filter]

    def match(self, text: str) -> bool:
        found = _ALERT.match(text)
        if found and (operation := found[1] or found[2]) not in self._named:
            self._named.add(operation)
            self._host.warn(
                "nondeterministic",
                f"`{operation}`{self._place()} does not have a deterministic implementation and runs as it is, "
                "so two runs may differ and a resume may not be exact",
            )
        return bool(found)

    def _place(self) -> str:
        line = self._host.script_line()
        return f" at {line}" if line else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern,)  # scikit-learn sends the filters to its workers.

"""The environment variables that the project's code sets inside a loop are state.

Those that libraries set are not: they hold ports, ranks and the addresses of services, which a new process makes anew.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from rewriter.runtime.identity import is_volatile

if TYPE_CHECKING:
    from rewriter.runtime.process import Process

_RELAYS = ("os", "collections.abc")


def follow(process: Process) -> None:
    """Call this at the first loop: what set-up has set, it will set again."""
    names: set[str] = set()

    def change(original: Callable[..., None], environment: Any, name: Any, *value: Any) -> None:
        original(environment, name, *value)
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_globals.get("__name__") in _RELAYS:
            frame = frame.f_back
        if frame and isinstance(name, str) and process.project.owns_frame(frame) and not is_volatile(name):
            names.add(name)

    def write(values: dict[str, str | None]) -> None:
        names.update(values)
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    for method in ("__setitem__", "__delitem__"):
        process.patcher.wrap(type(os.environ), method, change)
    process.add_ambient("environment", lambda: {name: os.environ.get(name) for name in sorted(names)}, write)

"""Pass a value to each process that `multiprocessing` spawns. Unlike a forked one, it inherits no memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rewriter.process import Process


class CallWhenUnpickled:
    """Unpickling this calls a module-level function, and gives what that returns."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def send_to_spawned(process: Process, make: Callable[[], Any], receive: Callable[[Any], None]) -> None:
    """Call `make()` as each child is started, and `receive(value)` in the child, unless the value is None.

    `receive` runs before the child imports the script, except under a fork server, which has imported it already.
    """

    def prepare(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        data = original(name)  # The child unpickles this first of all, and ignores keys that it does not know.
        if (value := make()) is not None:
            data[f"{receive.__module__}.{receive.__name__}"] = CallWhenUnpickled(receive, value)
        return data

    process.on_import(
        "multiprocessing.spawn", lambda spawn: process.patcher.wrap(spawn, "get_preparation_data", prepare)
    )

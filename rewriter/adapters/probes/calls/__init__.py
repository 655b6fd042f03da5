"""Which calls of a library are its loaders, models and optimizers. Each module has `install(watcher)`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

LIBRARIES = ("torch", "tensorflow", "keras")


class Watcher(Protocol):
    undo: ExitStack

    def watch_method(
        self, owner: type, name: str, kind: str, *, like: str = "", then: Callable[[Any, Any], None] | None = None
    ) -> None:
        """Record the calls of a method, once however often this is asked.

        `like` names the method whose parameters it takes. `then` gets the receiver and the result of each call.
        """

    def updated(self, optimizer: object, what: str) -> None:
        """The weights have just been updated."""

    def began_drawing(self, iterator: object, loader: str) -> None:
        """Record what the iterator gives, as coming from the loader so described."""

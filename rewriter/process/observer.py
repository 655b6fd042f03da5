"""How the parts that stand beside checkpointing hear of a run's course."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rewriter.engine.loops import Loop
    from rewriter.store import Checkpoint, Run


class Observer:
    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        """The run is chosen, and the script's set-up comes next."""

    def abandoned(self) -> bool | None:
        """The run picked for resuming is not this one after all. Return True if set-up must be run again."""
        return None

    def entered(self, loop: Loop) -> None:
        """A loop begins."""

    def restored(self, loop: Loop) -> None:
        """A loop's link was written back."""

    def stepped(self, loop: Loop) -> None:
        """A step is done. Overriding this takes every step off the fast path."""

    def saved(self, number: int, step: int, pause_seconds: float) -> None:
        """A checkpoint was handed to the writer."""

    def committed(self, number: int, seconds: float) -> None:
        """A checkpoint is durable. This is called on the writer's thread."""

    def closed(self, finished: bool) -> None:
        """The process is about to end."""

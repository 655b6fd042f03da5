"""How the parts below the engine, and adapters, hear of a run and look at it.

An `Observer` is told of events. `RunView` and `LoopView` are all that may be used of the engine's objects.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn, Protocol

from rewriter.store import Checkpoint, Run


class LoopView(Protocol):
    """One entry into a training loop. An inner loop gets a new one in each iteration of the outer."""

    @property
    def session(self) -> RunView: ...

    @property
    def outer(self) -> LoopView | None:
        """The loop whose snapshot a resume restores before this one's."""

    @property
    def file(self) -> str:
        """The loop's file, relative to the project."""

    @property
    def line(self) -> int: ...

    @property
    def frame(self) -> FrameType: ...

    @property
    def lines(self) -> range | None:
        """The lines of a `while` loop. Outside them it has been left, even if it is still listed as active."""

    @property
    def count(self) -> int:
        """The iterations done."""

    @property
    def roots(self) -> Mapping[str, Any]:
        """The objects, by name, from which the loop's state is reached."""

    @property
    def covered(self) -> bool:
        """A resume can come to the start of the present iteration, so a loop inside it can be saved."""

    @property
    def will_restore(self) -> bool:
        """The checkpoint has this loop, and it has not been restored yet."""

    @property
    def will_restore_inner(self) -> bool:
        """The checkpoint has loops inside the present iteration that the script has yet to reach."""

    @property
    def was_left(self) -> bool:
        """The loop is being saved as left by `break` or `return`."""

    @property
    def mark(self) -> dict[str, Any]:
        """What is stored about this entry with each snapshot (JSON). `Observer.entered` may add a key."""

    def retract(self, count: int) -> None:
        """Withdraw the snapshot taken after `count` iterations, which has turned out to be incomplete."""


class RunView(Protocol):
    """This process's part in an open run. It is `Process.session`."""

    @property
    def run(self) -> Run:
        """The run's folder and record."""

    @property
    def step(self) -> int:
        """The innermost iterations done, over all loops."""

    @property
    def active(self) -> Sequence[LoopView]:
        """The open loops, outermost first."""

    @property
    def loops_entered(self) -> int:
        """How many outermost loops have begun. While it is 0, the script is in its set-up."""

    @property
    def forced(self) -> bool:
        """The user has asked to resume although things may have changed."""

    @property
    def restoring(self) -> bool:
        """A snapshot is being written back, so code that runs now is run by us."""

    @property
    def is_resuming(self) -> bool:
        """Some of the checkpoint has yet to be restored."""

    @property
    def has_peers(self) -> bool:
        """The run is shared with other ranks."""

    @property
    def stop_requested(self) -> bool:
        """A signal to stop is waiting for a save, so time is short."""

    @property
    def was_stopped(self) -> bool:
        """SIGTERM or Ctrl-C came while training."""

    @property
    def exited_cleanly(self) -> bool:
        """The script has ended with no error and no signal, whether or not it came to the checkpoint's loop."""

    def is_first_pass(self) -> bool:
        """Tell whether each open loop is the first one that was entered at its level."""

    def scopes(self) -> dict[str, Any]:
        """Return the roots of the user's state: the frames on the stack, and the project's modules."""

    def awaited_mark(self, outer: LoopView | None) -> Mapping[str, Any]:
        """Return the stored mark of the last loop that a resume has yet to reach in `outer`, or at the top level."""

    def snapshot_ids(self) -> list[str]:
        """Return the ids of the chain's snapshots, in the order in which a resume meets them."""

    def absent_inputs(self) -> Iterable[str]:
        """Return the paths that set-up looked for and did not find."""

    def exchange(self, value: Any) -> list[Any]:
        """Wait for every rank to come to this step of a resume, and return what each brought (JSON)."""

    def record_beginning(self) -> None:
        """Note what the run has read so far, so that another experiment does not take its files for its own."""

    def can_relaunch(self) -> bool:
        """Tell whether the process can be started again from the top."""

    def pass_over(self) -> NoReturn:
        """Start the process again, and have it leave this run alone. Ask `can_relaunch` first."""

    def fall_back(self, reason: str) -> NoReturn:
        """Reject the snapshot that was last restored, and start again from an earlier one."""

    def wait(self) -> None:
        """Return once the checkpoint that is being written, if any, is durable."""

    def detach(self) -> None:
        """Leave the run to the parent. Call it in a forked child."""


class Observer:
    """Override the events of interest, and append an instance to `Process.observers`."""

    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        """The run is chosen, and the script's set-up comes next."""

    def abandoned(self) -> bool | None:
        """The run picked for resuming is not this one after all. Return True if set-up must be run again."""
        return None

    def entered(self, loop: LoopView) -> None:
        """A loop begins."""

    def restored(self, loop: LoopView) -> None:
        """A loop's snapshot was written back."""

    def stepped(self, loop: LoopView) -> None:
        """A step is done. Overriding this takes every step off the fast path."""

    def saving(self, number: int) -> Callable[[], None] | None:
        """A checkpoint is about to go to the writer. Return a job for the writer's thread to do before it commits."""
        return None

    def saved(self, number: int, step: int, pause_seconds: float) -> None:
        """A checkpoint was handed to the writer."""

    def committed(self, number: int, seconds: float) -> None:
        """A checkpoint is durable. This is called on the writer's thread."""

    def closed(self, finished: bool) -> None:
        """The run is being closed, as a rule because the process is about to end."""

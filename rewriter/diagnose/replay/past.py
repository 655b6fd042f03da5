"""What a stored run tells of its past: how far it came, and from which steps it can go on."""

from __future__ import annotations

from typing import NamedTuple

from rewriter import debug
from rewriter.engine import chain
from rewriter.engine.selfcheck import reached
from rewriter.engine.selfcheck.log import DigestLog
from rewriter.record import events
from rewriter.store import Checkpoint, Damaged, Run


class Start(NamedTuple):
    """A point from which a replay can begin: a snapshot of a checkpoint, or the script's first line."""

    step: int = 0
    checkpoint: Checkpoint | None = None


class Extent(NamedTuple):
    done: int
    """The run is known to have done this step."""
    most: int | None
    """It began no later step than this. None if nothing says so."""


def starts(run: Run) -> list[Start]:
    """Return the starts, latest first. Each snapshot of a checkpoint is one, such as that from its epoch's start."""
    found: list[Start] = []
    for checkpoint in run.checkpoints():
        with debug.suppress(Damaged):
            snapshots = checkpoint.describe()[: chain.usable_length(checkpoint, run.record.get("rejected", []))]
            steps = {each.meta["step"] for each in snapshots if each.meta["place"] != chain.NO_JUMP}
            found += (Start(step, checkpoint) for step in steps)
    return [*sorted(found, key=lambda start: -start.step), Start()]


def first_resume(run: Run) -> int:
    """Return the step at which the run was first resumed, or 0. A branch begins there."""
    return next((event.get("step") or 0 for event in events.read(run.folder, "resume")), 0)


def extent(run: Run) -> Extent:
    ends = [event for event in events.read(run.folder, "end") if event.get("step")]
    if ends and run.record.get("state") == "finished":
        return Extent(ends[-1]["step"], ends[-1]["step"])
    done = max([run.progress()[0], *DigestLog(run.folder, 0).read()])
    noted = reached.read(run.folder)
    if noted and noted.most >= done:  # After a power cut the note may lag behind.
        return Extent(max(done, noted.done), noted.most)
    return Extent(done, None)

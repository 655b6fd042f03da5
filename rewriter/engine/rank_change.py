"""Which runs may go on with another number of ranks. `resharder` then restores them.

Such a resume is always a branch, so the run that it starts from stays as it is. The branch's record has `resharded`:
the `run` and the `checkpoint` that it began with, and that one's `ranks`. It gets `resharded_at`, a step, once the
checkpoint has proved to fit.
"""

from __future__ import annotations

from typing import Any

from rewriter import debug
from rewriter.engine import restarts
from rewriter.engine.passing_over import PassedOver
from rewriter.state import shares
from rewriter.store import Checkpoint, Damaged, Run, Unreadable


def is_possible(run: Run) -> bool:
    """Tell whether the run's newest sound checkpoint has the notes that such a resume needs."""
    for checkpoint in run.checkpoints():
        try:
            return has_notes(checkpoint)
        except Unreadable:
            raise
        except Damaged:
            debug.swallowed()
    return False


def has_notes(checkpoint: Checkpoint) -> bool:
    chains = (checkpoint.describe(rank) for rank in range(checkpoint.ranks))
    return all(snapshot.meta.get("shares") == shares.VERSION for chain in chains for snapshot in chain)


def origin(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"run": checkpoint.run.folder.name, "checkpoint": checkpoint.number, "ranks": checkpoint.ranks}


def unsaved_branches(source: Run, runs: list[Run], ranks: int) -> list[Run]:
    """Return the runs that began from this one on so many ranks, and were stopped before they saved."""
    return [run for run in _branches(source, runs) if run.record.get("ranks") == ranks and not run.checkpoints()]


def unasked(others: list[Run], alike: list[Run], runs: list[Run], ranks: int) -> list[Run]:
    """Return the run, if any, to go on with although `DETRAIN_RESUME` does not say so.

    `others` differ from this start only in their number of ranks, and `alike` in nothing. One of the former is taken
    if it is a restarted job's, or if the change has been made once already. Of all, the one that ran last counts.
    """
    times = {}
    for run in filter(is_possible, others):
        begun = [each.created for each in unsaved_branches(run, runs, ranks) if "resharded_at" in each.record]
        if begun or restarts.is_restart(run.record):
            times[run] = max([_last_active(run), *begun])
    latest = max(times, key=times.__getitem__, default=None)
    return [latest] if latest and all(_last_active(run) < times[latest] for run in alike) else []


def further_branch(source: Run, runs: list[Run]) -> PassedOver | None:
    """Return a note if the run that is being resumed has meanwhile been taken further on other ranks."""
    for run in _branches(source, runs):
        if (step := run.progress()[0]) > source.progress()[0]:
            count = run.record.get("ranks")
            return PassedOver(
                run, f"on {count} ranks this run has reached step {step}; DETRAIN_RESUME=force goes on there"
            )
    return None


def _branches(source: Run, runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.record.get("resharded", {}).get("run") == source.folder.name]


def _last_active(run: Run) -> float:
    return max(run.created, run.progress()[1])


def donor(rank: int, before: int) -> int:
    """Return the old rank whose state a rank takes. Rank 0 has duties of its own, so new ones take after the rest."""
    return rank if rank < before else 0 if before == 1 else 1 + (rank - 1) % (before - 1)

"""How much of a checkpoint all ranks can go on from. Their parts are written without waiting for one another."""

from __future__ import annotations

import time
from collections.abc import Container
from typing import Any

from rewriter.store import Checkpoint, Run, locks

_STRAGGLER_SECONDS = 30.0


def usable_links(checkpoint: Checkpoint, rejected: Container[str]) -> int:
    """Count the links, from the first, that every rank has for the same place, and that none has rejected."""
    chains = [checkpoint.describe(rank) for rank in range(checkpoint.ranks)]
    for index, snapshots in enumerate(zip(*chains, strict=False)):
        if any(snapshot.id in rejected or _place(snapshot.meta) != _place(snapshots[0].meta) for snapshot in snapshots):
            return index
    return min(map(len, chains))


def others_have_left(run: Run) -> bool:
    """The ranks of a killed launch may take a moment to follow rank 0, whose lock this process now holds."""
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while any(locks.is_held(run.folder, rank) for rank in locks.ranks_seen(run.folder) if rank):
        if time.monotonic() > deadline:
            run.release()
            return False
        time.sleep(0.1)
    return True


def _place(meta: dict[str, Any]) -> object:
    return [mark["ordinal"] for mark in meta["marks"]], "end" if meta["ended"] or meta.get("exit") else meta["count"]

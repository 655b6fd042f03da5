"""The links that lead to the present point of the script: one for each loop that is open, or that has ended since."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rewriter.state.buffers import Lent
from rewriter.store import LoopSnapshot

NO_JUMP = {"jump": None}
"""The place of an exit that a resume cannot reach. Its link holds the last weights, and a resume passes over it."""


@dataclass(eq=False)
class Entry:
    """One entry into a loop. With no link it stands for the loop's first iteration, which set-up reaches by itself."""

    mark: dict[str, Any]
    """How to know the loop again: `ordinal` among the loops of its parent's iteration, `site`, `extent`, `settings`.

    A loop that was taken up late has, as its ordinal, the step at which that was done, negated.
    """
    snapshot: LoopSnapshot | None = None
    lent: Lent = field(default_factory=list)
    children: list[Entry] = field(default_factory=list)
    """The loops that were entered in the iteration that follows the link."""
    exit: Entry | None = None
    """The state after a `break` or a `return`. The link before stays, for a change that lets the loop run longer."""

    @property
    def late_step(self) -> int | None:
        return -self.mark["ordinal"] if self.mark["ordinal"] < 0 else None

    def family(self) -> Iterator[Entry]:
        yield self
        for child in self.children:
            yield from child.family()
        if self.exit:
            yield self.exit

    def snapshots(self) -> list[LoopSnapshot]:
        """Return the links in the order in which a resume meets them."""
        return [entry.snapshot for entry in self.family() if entry.snapshot]


def unfold(snapshots: list[LoopSnapshot], undo_exits: bool = False) -> Entry:
    """Rebuild the entries from a checkpoint's links, each of which has the marks of the loops around it.

    With `undo_exits`, the last loops go on from before the `break` or `return` that left them.
    """
    top, kept = Entry({}), len(snapshots)
    while undo_exits and kept and snapshots[kept - 1].meta.get("exit"):
        kept -= 1
    for index, snapshot in enumerate(snapshots):
        entry = top
        for mark in snapshot.meta["marks"]:
            if not entry.children or entry.children[-1].mark["ordinal"] != mark["ordinal"]:
                entry.children.append(Entry(mark))
            entry = entry.children[-1]
        if index < kept and snapshot.meta["place"] != NO_JUMP:
            entry.snapshot, entry.children = snapshot, []
    return top

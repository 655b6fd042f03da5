"""The chain: the snapshots that lead to the present point of the script.

It has one for each loop that is open, or that has ended since the snapshot before. In memory it is a tree of entries,
and in a checkpoint a list.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from rewriter.state.copying import Lent
from rewriter.store import Checkpoint, LoopSnapshot

NO_JUMP = {"jump": None}
"""The place of an exit that a resume cannot reach. Its snapshot holds the last weights, for `export`."""


@dataclass(eq=False)
class Entry:
    """One entry into a loop. With no snapshot it stands for the first iteration, which set-up reaches by itself."""

    mark: dict[str, Any]
    """How a resume knows the loop again. It is stored with each snapshot, and observers may add keys.

    - `ordinal`: how many loops came before it in its parent's iteration. For a late loop, its first step, negated.
    - `site`: its file and function.
    - `extent`: what it runs over, in words, where that can be told.
    - `settings`: those of the optimizers, on entry.
    - `read`: digests of the files that were read on the way to it.
    - `random`: for an outermost loop, a digest of the state of `random` on entry.
    - `zeroed`: set by the releases that fill `empty` arrays with zeros.
    """
    snapshot: LoopSnapshot | None = None
    lent: Lent = field(default_factory=list)
    """The buffers that hold the snapshot's tensors, until `Saver` takes them back."""
    children: list[Entry] = field(default_factory=list)
    """The loops that were entered in the iteration that follows the snapshot."""
    exit: Entry | None = None
    """The state after a `break` or a `return`. `snapshot` stays too, for a change that lets the loop run longer."""

    @property
    def late_step(self) -> int | None:
        return -self.mark["ordinal"] if self.mark["ordinal"] < 0 else None

    def family(self) -> Iterator[Entry]:
        """Yield this entry and all that lie inside it, in the order in which the script came to them."""
        yield self
        for child in self.children:
            yield from child.family()
        if self.exit:
            yield self.exit

    def snapshots(self) -> list[LoopSnapshot]:
        """Return the snapshots in the order in which a resume meets them."""
        return [entry.snapshot for entry in self.family() if entry.snapshot]


def unfold(snapshots: list[LoopSnapshot], undo_exits: bool = False) -> Entry:
    """Rebuild the entries from a checkpoint's snapshots, each of which has the marks of the loops around it.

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


def usable_length(checkpoint: Checkpoint, rejected: Container[str]) -> int:
    """Count the snapshots, from the first, that every rank has for the same position, and that none has rejected.

    Ranks write their parts without waiting for one another, so their chains may differ towards the end.
    """
    chains = [checkpoint.describe(rank) for rank in range(checkpoint.ranks)]
    for index, snapshots in enumerate(zip(*chains, strict=False)):
        if any(
            snapshot.id in rejected or _position(snapshot.meta) != _position(snapshots[0].meta)
            for snapshot in snapshots
        ):
            return index
    return min(map(len, chains))


def _position(meta: dict[str, Any]) -> object:
    return [mark["ordinal"] for mark in meta["marks"]], "end" if meta["ended"] or meta.get("exit") else meta["count"]

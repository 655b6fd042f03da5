"""The links that lead to the present point of the script: one for each loop that is open, or that has ended since."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rewriter.runtime.state.buffers import Lent
from rewriter.store import Link


@dataclass(eq=False)
class Entry:
    """One entry into a loop. With no link it stands for the loop's first iteration, which set-up reaches by itself."""

    mark: dict[str, Any]
    """How to know the loop again: `ordinal` among the loops of its parent's iteration, `site`, `extent`, `settings`."""
    link: Link | None = None
    lent: Lent = field(default_factory=list)
    children: list[Entry] = field(default_factory=list)
    """The loops that were entered in the iteration that follows the link."""

    def family(self) -> Iterator[Entry]:
        yield self
        for child in self.children:
            yield from child.family()

    def links(self) -> list[Link]:
        """Return the links in the order in which a resume meets them."""
        return [entry.link for entry in self.family() if entry.link]


def unfold(links: list[Link]) -> Entry:
    """Rebuild the entries from a checkpoint's links, each of which has the marks of the loops around it."""
    top = Entry({})
    for link in links:
        entry = top
        for mark in link.meta["marks"]:
            if not entry.children or entry.children[-1].mark["ordinal"] != mark["ordinal"]:
                entry.children.append(Entry(mark))
            entry = entry.children[-1]
        entry.link = link
    return top

"""What `prune` must know of a run's journal of output files before it removes it."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from rewriter.errors import DetrainError
from rewriter.runtime.outputs.ledger import Ledger
from rewriter.runtime.outputs.rewind import AWAY
from rewriter.runtime.outputs.vault import ASIDE, ELSEWHERE
from rewriter.store import Run
from rewriter.store.pruning import JOURNAL


@dataclass
class Journals:
    away: bool = False
    """A resume was killed with the script's files moved out of their places, so these may be the only copies."""
    files: int = 0
    elsewhere: list[Path] = field(default_factory=list)
    """Our folders beside large files on other filesystems."""
    doubtful: list[Path] = field(default_factory=list)
    """Such folders that were made from another place. If the project was copied, the original still needs them."""


def inspect(run: Run, root: Path) -> Journals:
    found = Journals()
    for folder in sorted((run.folder / JOURNAL).glob("rank*")):
        found.away |= (folder / AWAY).exists()
        found.files += sum(1 for _ in (folder / ASIDE).glob("*"))
        with contextlib.suppress(DetrainError, OSError):
            ledger = Ledger(folder, root)
            is_home = os.path.realpath(ledger.notes.get("root", "/")) == os.path.realpath(root)
            for other in (Path(ledger.expand(name)) for name in ledger.notes.get("elsewhere", ())):
                if other.name == f"{ELSEWHERE}{run.folder.name}-{folder.name}" and other.is_dir():
                    (found.elsewhere if is_home else found.doubtful).append(other)
    found.files += sum(1 for folder in found.elsewhere for _ in folder.iterdir())
    return found

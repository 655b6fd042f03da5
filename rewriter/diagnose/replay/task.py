"""What `replay` asks of one start of the script, and how that reports back: one line of JSON at a time."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NoReturn

from rewriter import messages
from rewriter.diagnose import child
from rewriter.store import disk

VARIABLE = "_DETRAIN_REPLAY"
"""Names the job's folder, which holds the task and the reports."""
OUTPUT, ERRORS, REPORTS = "output", "errors", "reports"
_FILE = "task.json"

Position = tuple[int, bool]
"""Of a step: how many loops are open, and whether it is the first iteration of the innermost."""


@dataclass
class Task:
    run: str = ""
    first: int = 1
    last: int | None = None
    """With None the script runs to its end."""
    prints: list[str] = field(default_factory=list)
    until: str | None = None
    pdb: bool = False
    position: Position | None = None
    """That of the first step, if an earlier job has found it out for the debugger."""
    shows_output: bool = False
    allows_requests: bool = False
    is_private: bool = False
    parent: int = 0

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))


class Line:
    """The script's end of a job: its task, and the way back to the command."""

    def __init__(self, rank: int) -> None:
        self.folder = Path(os.environ[VARIABLE])
        # A launcher that has a daemon start the script, as srun and ssh do, takes it out of our hands.
        try:
            self.task = Task(**json.loads((self.folder / _FILE).read_bytes()))
            if self.task.is_private and not os.path.ismount(self.folder):
                raise FileNotFoundError(self.folder)
        except FileNotFoundError:
            raise messages.stop(
                "the launcher has started this process out of the replay's reach, where it would change your files; "
                "start all ranks on this machine, as torchrun does"
            ) from None
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | disk.BINARY
        self._descriptor, self._rank = os.open(self.folder / REPORTS, flags, 0o600), rank

    def report(self, kind: str, **fields: object) -> None:
        """`Job.hear` has the kinds."""
        if not child.is_awaited(self.task.parent, self.folder):
            os._exit(1)
        disk.write_all(self._descriptor, json.dumps({"kind": kind, "rank": self._rank, **fields}).encode() + b"\n")

    def halt(self, kind: str, **fields: object) -> NoReturn:
        """Make a last report, and wait to be killed."""
        self.report(kind, **fields)
        child.wait_for_kill(self.task.parent, self.folder)

"""`checks/reached.json` in a run's folder: how far the run has come, so that `replay` knows it even after a kill."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from rewriter import debug
from rewriter.script.project import read_bytes
from rewriter.store import disk

VERSION = 1
_NAME = Path("checks", "reached.json")
_WIDTH = 80
_FREE_SECONDS, _MOST_SHARE = 0.01, 0.0005
"""Every step is noted until that has cost so much time. From then on, noting gets this share of the run's."""


class Reached(NamedTuple):
    done: int
    """This step was done."""
    most: int
    """No later step than this was begun."""


def read(run_folder: Path) -> Reached | None:
    with debug.suppress(OSError, ValueError, TypeError, KeyError):
        body = json.loads(read_bytes(str(run_folder / _NAME)))
        return Reached(int(body["done"]), int(body["most"])) if body["version"] == VERSION else None
    return None


class ReachedNote:
    """Overwrites one line in place, and does not flush it. Where steps are very short it skips some."""

    def __init__(self, run_folder: Path) -> None:
        self._path, self._before = run_folder / _NAME, read(run_folder) or Reached(0, 0)
        self._descriptor: int | None = None
        self.next_step = 0
        """The step that is to be noted next."""
        self._step, self._time, self._spent, self._stride = 0, monotonic(), 0.0, 1

    def note(self, step: int, most: int | None = None) -> None:
        """Give `most` if the process is about to end. Should it go on after all, its next step is noted."""
        began = monotonic()
        self.next_step = step + (self._stride if most is None else 1)
        # A resume does steps again that an earlier start has done already.
        done, most = max(step, self._before.done), max(most or self.next_step, self._before.most)
        try:
            self._write(json.dumps({"version": VERSION, "done": done, "most": most}))
        except OSError:
            debug.swallowed()
            self.next_step = sys.maxsize
            with debug.suppress(OSError):  # It would say too little from now on.
                os.unlink(self._path)
        cost = monotonic() - began
        self._spent += cost
        if self._spent > _FREE_SECONDS and step > self._step:
            per_step = max(began - self._time, 1e-9) / (step - self._step)
            self._stride = max(1, min(2 * self._stride, int(cost / _MOST_SHARE / per_step)))
        self._step, self._time = step, began + cost

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _write(self, line: str) -> None:
        if self._descriptor is None:
            self._path.parent.mkdir(disk.FOLDER_MODE, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | disk.BINARY, disk.FILE_MODE)
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        disk.write_all(self._descriptor, f"{line:<{_WIDTH}}\n".encode())

"""Write the course of a run to its `events.jsonl`: each start, environment, checkpoint and end."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rewriter import credentials, debug
from rewriter.errors import DetrainError
from rewriter.process import Process
from rewriter.process.observer import LoopView, Observer
from rewriter.record import events, git, machine, sources
from rewriter.store import Checkpoint, Run, users_home
from rewriter.workspace import computer


class Recorder(Observer):
    """Hears of the run's course on every rank, and writes it down on rank 0."""

    folder: Path
    users_home: Path

    def __init__(self, process: Process) -> None:
        self.process = process
        self.has_lent_folder = False
        """The script has asked for a folder of this run, so its set-up cannot serve for another."""
        self.resumed_checkpoint = self.last_checkpoint = 0
        """The numbers, in this run, of the checkpoints that were resumed from and last handed to the writer."""
        self._checkpoint: Checkpoint | None = None
        self._start: dict[str, Any] | None = None
        self._versions: dict[str, str] | None = None
        self._copied: set[str] = set()
        self._halves: dict[int, dict[str, Any]] = {}
        self._lock = threading.Lock()
        self._is_refused = False
        self._launch = (sys.orig_argv[1:], os.getcwd(), dict(os.environ))

    @contextlib.contextmanager
    def guarded(self, what: str) -> Iterator[None]:
        """Nothing that the record does may end the training."""
        try:
            yield
        except Exception as error:
            debug.swallowed()
            # That the run's folder could not be made has been said already.
            if self.folder.is_dir():
                cause = getattr(error, "strerror", None) or (str(error) if type(error) is DetrainError else repr(error))
                self.process.warn("record", f"{what} is incomplete: {cause}; training goes on")

    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        self.folder, self.users_home, self._checkpoint = run.folder, users_home(run), checkpoint
        self.resumed_checkpoint = checkpoint.number if checkpoint and checkpoint.run.folder == run.folder else 0
        self.last_checkpoint = self.resumed_checkpoint
        self._versions, self._copied, self._is_refused = None, set(), False
        with self.guarded("the run's record"):
            arguments, folder, environment = self._launch
            self._start = {
                "version": events.VERSION,
                "command": credentials.to_show([sys.executable, *arguments], environment),
                "folder": folder,
                "host": computer.host(),
                "seed": run.record.get("seed"),
                "ranks": self.process.ranks,
                "comment": self.process.settings.comment,
                "git": git.head(self.process.root),
            }
            # Only the first loop tells whether a run that was picked for resuming really is this one.
            if checkpoint is None:
                self._write_start()

    def abandoned(self) -> bool:
        self._start = None
        return self.has_lent_folder

    def entered(self, loop: LoopView) -> None:
        if self._versions is None:
            self._note_surroundings()

    def saved(self, number: int, step: int, pause_seconds: float) -> None:
        self.last_checkpoint = number
        self._note_surroundings()
        self._note_half(number, step=step, pause_seconds=round(pause_seconds, 6))

    def committed(self, number: int, seconds: float) -> None:
        self._note_half(number, write_seconds=round(seconds, 6))

    def closed(self, finished: bool) -> None:
        session = self.process.session
        self._note_surroundings()
        with self.guarded("the run's record"):
            self._write("end", finished=finished, step=session.step if session else None)

    def _write(self, event: str, **fields: object) -> None:
        if self.process.rank == 0 and not self._is_refused:
            events.append(self.folder, event, **fields)

    def _write_start(self) -> None:
        start, self._start, checkpoint = self._start, None, self._checkpoint
        if start is None:
            return
        try:
            events.read(self.folder, "start")
        except DetrainError:
            self._is_refused = True
            raise
        if checkpoint:
            start |= {"checkpoint": str(checkpoint.path), "step": checkpoint.meta.get("step")}
        self._write("resume" if checkpoint else "start", **start)

    def _note_half(self, number: int, **fields: Any) -> None:
        """The writer's thread may tell of the commit before this one has told of the save."""
        with self._lock:
            other = self._halves.pop(number, None)
            if other is None:
                self._halves[number] = fields
                return
        with self.guarded("the run's record"):
            self._write("checkpoint", number=number, **dict(sorted((fields | other).items())))

    def _note_surroundings(self) -> None:
        """Record the libraries and the sources at the first loop, and again whenever more have been imported."""
        is_first, changes = self._versions is None, []
        with self.guarded("the run's record"):
            before, self._versions = self._versions, machine.versions()
            self._write_start()
            if self._versions != before:
                now = machine.describe()
                if is_first and self._checkpoint:
                    earlier = events.read(self._checkpoint.run.folder, "environment")
                    firsts = [event for event in earlier if event.get("at") == "set-up" and self._led_to_it(event)]
                    changes = machine.differences(firsts[-1], now) if firsts else []
                self._write("environment", at="set-up" if is_first else "later", after=self.last_checkpoint, **now)
        if changes and self.process.rank == 0:
            self.process.warn("environment", f"{'; '.join(changes)}: the bits may differ from an unbroken run's")
        with self.guarded("the run's record"):
            new = [filename for filename in list(self.process.project.sources) if filename not in self._copied]
            self._copied.update(new)
            if new and self.process.rank == 0 and self.folder.is_dir():
                self._write("sources", files=dict(sources.keep(self.process, file, self.folder) for file in new))

    def _led_to_it(self, environment: dict[str, Any]) -> bool:
        """A start that was killed before it saved has had no part in the checkpoint."""
        return self._checkpoint is not None and environment.get("after", 0) < self._checkpoint.number

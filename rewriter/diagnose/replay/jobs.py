"""Start the script once for each stretch, and pass on what the jobs report in the order of the steps."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rewriter.diagnose import child
from rewriter.diagnose.replay.shelter import Shelter
from rewriter.diagnose.replay.stretches import Stretch
from rewriter.diagnose.replay.task import ERRORS, OUTPUT, REPORTS, VARIABLE, Position, Task
from rewriter.diagnose.scratch import undisturbed
from rewriter.errors import DetrainError

_STREAMS = (OUTPUT, ERRORS)
_PATIENCE_SECONDS = 5.0
"""How long the ranks get to report the steps before one at which another has failed."""


class Listener(Protocol):
    def row(self, step: int, texts: list[str], values: list[Any]) -> None: ...

    def output(self, data: bytes, *, is_error: bool) -> None: ...

    def say(self, text: str) -> None: ...

    def progress(self, done: int) -> None: ...


@dataclass
class Outcome:
    """What the jobs have found, as far as their steps have been passed on."""

    step: int = 0
    """The last of those steps."""
    position: Position | None = None
    held_on: int | None = None
    """The rank on which `--until` held at that step."""
    matched: set[int] = field(default_factory=set)
    diverged: bool = False
    debugged: bool = False
    ended: str | None = None
    """How the script ended, if it did so before the last step."""
    failed_in: int | None = None
    """The step in which it failed."""
    last_lines: str = ""


class Job:
    """One start of the script, with all of its ranks."""

    def __init__(self, shelter: Shelter, stretch: Stretch, task: Task) -> None:
        self.task, self._start = task, stretch.start.step
        place = shelter.place(stretch.start)
        self._folder, self._running = place.folder, contextlib.ExitStack()
        task.write(place.folder)
        for name in (REPORTS, *_STREAMS):
            (place.folder / name).touch()
        self._offsets: dict[Path, int] = {}
        self._pids: set[int] = set()
        self._steps: dict[int, int] = {}
        """The last step that each rank has reported."""
        self._ranks, self._finished = 1, set[int]()
        self._failed_at: float | None = None
        self._shown: list[int] | None = None
        """How much of each of the script's streams has been passed on, or passed over."""
        self._end: list[int] | None = None
        self._raised: int | None = None
        self.waiting: deque[dict[str, Any]] = deque()
        self.held: tuple[int, int] | None = None
        self.error: str | None = None
        self.status: int | None = None
        self.is_over = False
        streams = [None, None] if task.pdb else [place.folder / name for name in _STREAMS]
        environment = place.environment | {VARIABLE: str(place.folder)}
        self._process = self._running.enter_context(child.started(place.command, environment, *streams))

    @property
    def done(self) -> int:
        """The steps that it has run."""
        return max(self._steps.get(0, 0) - self._start, 0)

    def poll(self) -> None:
        if self.is_over:
            return
        self.status = self._process.poll()
        self._read()
        has_failed = self._failed_at is not None and (
            self._finished >= set(self._steps) or time.monotonic() > self._failed_at + _PATIENCE_SECONDS
        )
        has_held = self.held is not None and self._agreed() >= self.held[0]
        if self.status is not None or has_failed or has_held or len(self._finished) >= self._ranks:
            self.stop()

    def stop(self) -> None:
        if not self.is_over:
            self.is_over = True
            with undisturbed():
                self._running.close()
                self._read()
                for pid in self._pids if self.status is None else ():
                    child.kill_rank(pid)

    def _read(self) -> None:
        for report in child.read_new_lines(self._folder / REPORTS, self._offsets):
            self.hear(report)

    def hear(self, report: dict[str, Any]) -> None:
        kind, rank = report["kind"], report["rank"]
        if kind == "started":
            self._pids.add(report["pid"])
        elif kind == "closed":
            self._pids.discard(report["pid"])
        elif kind == "training":
            self._ranks, self._steps[rank] = report["ranks"], 0
        elif kind == "passed":  # A step before the first that is wanted.
            self._steps[rank] = report["step"]
        elif kind == "step":
            self._steps[rank] = report["step"]
            self._raised = report["step"] if report["raised"] else None
            if report["holds"]:
                self.held = min(self.held or (report["step"], rank), (report["step"], rank))
            if rank == 0:
                self.waiting.append(report)
        elif kind == "done":
            self._finished.update(range(self._ranks) if report.get("for_all") else [rank])
            self._end = report["at"] if rank == 0 else self._end
        elif kind == "error":
            self.error, self._failed_at = self.error or report["text"], self._failed_at or time.monotonic()
            self._finished.add(rank)
        else:  # What is to be told in its turn: `say`, `matched`, `diverged` and `debugger`.
            self.waiting.append(report)

    def _agreed(self) -> float:
        """Return the last step that all ranks have reported. Before that, `--until` may yet hold on one of them."""
        going = [step for rank, step in self._steps.items() if rank not in self._finished]
        return min(going, default=float("inf")) if len(self._steps) >= self._ranks else 0

    def pass_on(self, listener: Listener, outcome: Outcome) -> None:
        limit = min(float("inf") if self.is_over else self._agreed(), self.held[0] if self.held else float("inf"))
        while self.waiting and self.waiting[0].get("step", 0) <= limit:
            report = self.waiting.popleft()
            if report["kind"] == "step":
                outcome.step, outcome.position = report["step"], tuple(report["position"])
                self._shown = self._shown or report["from"]
                self._show(listener, report["at"])
                if report["texts"] is not None:
                    listener.row(report["step"], report["texts"], report["values"])
            elif report["kind"] == "matched":
                outcome.matched.add(report["step"])
            elif report["kind"] == "debugger":
                outcome.debugged = True
            elif not (report["kind"] == "diverged" and outcome.diverged):
                outcome.diverged |= report["kind"] == "diverged"
                listener.say(report["text"])

    def conclude(self, listener: Listener, outcome: Outcome) -> None:
        """The job is over, and its rows have been passed on."""
        if self.held:
            outcome.held_on = self.held[1]
        elif self.error:
            raise DetrainError(self.error)
        elif self.status is None:
            self._show(listener, self._end)
        elif self._raised or self.task.last is None or self._steps.get(0, 0) < self.task.last:
            is_shown = self.task.pdb or (self.task.shows_output and self._shown)
            self._show(listener, [(self._folder / name).stat().st_size for name in _STREAMS])
            outcome.step, outcome.ended = self._steps.get(0, 0), child.how_it_ended(self.status)
            if self.status:
                outcome.failed_in = self._raised or outcome.step + bool(self._steps)
                outcome.last_lines = "" if is_shown else _tail(self._folder / ERRORS)
        else:  # It has ended by itself, but only after its last step.
            self._show(listener, [(self._folder / name).stat().st_size for name in _STREAMS])

    def _show(self, listener: Listener, sizes: list[int] | None) -> None:
        if not (self.task.shows_output and self._shown and sizes):
            return
        for index, name in enumerate(_STREAMS):
            if sizes[index] > self._shown[index]:
                with (self._folder / name).open("rb") as file:
                    file.seek(self._shown[index])
                    listener.output(file.read(sizes[index] - self._shown[index]), is_error=name == ERRORS)
                self._shown[index] = sizes[index]


def run_jobs(shelter: Shelter, stretches: Sequence[Stretch], task: Task, listener: Listener) -> Outcome:
    """Run all stretches at once. Stop at the step where `--until` holds, or where the script ends."""
    outcome, jobs = Outcome(), list[Job]()
    task = dataclasses.replace(task, is_private=shelter.is_private, parent=os.getpid())
    with contextlib.ExitStack() as running:
        for stretch in stretches:
            own = dataclasses.replace(task, first=stretch.first, last=stretch.last)
            jobs.append(Job(shelter, stretch, own))
            running.callback(jobs[-1].stop)
        for job in jobs:
            while True:
                for each in jobs:
                    each.poll()
                job.pass_on(listener, outcome)
                listener.progress(sum(each.done for each in jobs))
                if job.is_over:
                    break
                time.sleep(0.02)
            job.conclude(listener, outcome)
            if outcome.ended or outcome.held_on is not None:
                break
    return outcome


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 8192))
        return file.read().decode(errors="replace")

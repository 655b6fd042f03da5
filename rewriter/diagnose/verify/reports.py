"""How `verify` learns the state of the script after each step.

`StepReporter`, inside each rank, appends a line of JSON to a log file. `RankReports`, in `verify` itself, reads it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rewriter.diagnose import child
from rewriter.diagnose.verify.oplog import OpLog
from rewriter.diagnose.verify.state import State, read_state
from rewriter.process import Process
from rewriter.process.observer import LoopView, Observer
from rewriter.store import disk

Leaf = list[str]
"""One value of a `State`, as it comes back from JSON."""


def attach(process: Process, options: dict[str, Any]) -> None:
    """The entry point for `LaunchConfig.observer`."""
    process.observers.append(StepReporter(process, options))


class StepReporter(Observer):
    """Reports what each step changed, and after the last step that is wanted, waits to be killed.

    Its options are `log` (a path, to which the rank is added), `last` (a step), `oplog` (whether to keep an `OpLog`)
    and `parent` (the process id of `verify`).
    """

    def __init__(self, process: Process, options: dict[str, Any]) -> None:
        self._process, self._options = process, options
        self._descriptor: int | None = None
        self._state: State = {}
        self._oplog = OpLog(process) if options["oplog"] else None

    def entered(self, loop: LoopView) -> None:
        if self._descriptor is None:
            process = self._process
            path = f"{self._options['log']}.{process.rank}"
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | disk.BINARY, 0o600)
            process.patcher.on_undo(functools.partial(os.close, self._descriptor))
            hash_seed = os.environ.get("PYTHONHASHSEED")
            self._write(pid=os.getpid(), ranks=process.ranks, seed=loop.session.run.record["seed"], hash_seed=hash_seed)
            if not (loop.will_restore or loop.session.is_resuming):
                self._observe(0, loop)

    def stepped(self, loop: LoopView) -> None:
        step = loop.session.step
        self._observe(step, loop)
        if step >= self._options["last"]:
            loop.session.wait()
            self._write(waiting=True)
            child.wait_for_kill(self._options["parent"], Path(self._options["log"]).parent)

    def closed(self, finished: bool) -> None:
        if finished and self._descriptor is not None and self._process.session:
            self._observe(self._process.session.step + 1, None)

    def _observe(self, step: int, loop: LoopView | None) -> None:
        """With no loop, the script has ended."""
        session, before = self._process.session, self._state
        assert session
        with self._oplog.paused() if self._oplog else contextlib.nullcontext():
            roots = {name: root for each in session.active for name, root in each.roots.items()}
            self._state = state = read_state(self._process, session.scopes(), roots)
        self._write(
            step=step,
            is_end=loop is None,
            changed={path: leaf for path, leaf in state.items() if before.get(path) != leaf},
            gone=[path for path in before if path not in state],
            oplog=self._oplog.take() if self._oplog else [],
            lines=self._oplog.lines() if self._oplog else [],
            files=list(self._process.project.sources),
        )

    def _write(self, **report: object) -> None:
        assert self._descriptor is not None
        disk.write_all(self._descriptor, json.dumps(report).encode() + b"\n")


@dataclass
class RankReports:
    """What one rank has reported in one run."""

    start: dict[str, Any] = field(default_factory=dict)
    """The first report: the process id, the number of ranks, and the seeds."""
    observations: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By step. Step 0 is the end of set-up."""
    is_waiting: bool = False

    def add(self, report: dict[str, Any]) -> None:
        if "pid" in report:  # A process that falls back on an earlier checkpoint starts again.
            self.start, self.observations = report, {}
        elif "step" in report:
            self.observations[report["step"]] = report
        else:
            self.is_waiting = True

    @property
    def steps(self) -> list[int]:
        return [step for step, report in self.observations.items() if step and not report["is_end"]]

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(file for report in self.observations.values() for file in report["files"]))

    @property
    def lines(self) -> list[tuple[str, int, bool]]:
        """The lines that ran, each with whether it did so in another thread. Only a run with an `OpLog` has them."""
        return [tuple(line) for report in list(self.observations.values())[-1:] for line in report["lines"]]

    def states(self) -> Iterator[tuple[int, dict[str, Leaf]]]:
        """Yield the whole state at each step. It is one dictionary, changed in place."""
        state: dict[str, Leaf] = {}
        for step, report in self.observations.items():
            state.update(report["changed"])
            for path in report["gone"]:
                del state[path]
            yield step, state

    def moving(self) -> set[str]:
        """Return the paths whose values were not there from the first, or did not stay."""
        later = list(self.observations.values())[1:]
        return {path for report in later for path in report["changed"]}

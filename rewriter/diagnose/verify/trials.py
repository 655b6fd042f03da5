"""Running the script for some steps, and killing it."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rewriter import debug
from rewriter.diagnose import child
from rewriter.diagnose.scratch import Scratch
from rewriter.diagnose.verify import reports
from rewriter.diagnose.verify.reports import RankReports
from rewriter.launch.config import LaunchConfig
from rewriter.launch.target import Target

Progress = Callable[[str, int, int], None]
"""Is told the name of the run, the step that it has reached, and its last."""

_NEVER = f"{10**9}steps"


@dataclass
class Trial:
    """One run of the script, and what its ranks reported."""

    name: str
    ranks: dict[int, RankReports] = field(default_factory=dict)
    status: int | None = None
    """None if we killed it."""
    output: str = ""

    @property
    def steps(self) -> list[int]:
        return self.ranks[min(self.ranks)].steps if self.ranks else []

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"detrain: warning: (.*?)\r?$", self.output, re.MULTILINE)))

    def is_waiting(self) -> bool:
        waiting = [one for one in self.ranks.values() if one.is_waiting]
        return bool(waiting) and len(waiting) >= waiting[0].start["ranks"]


class Trials:
    """Starts the runs of one verification, all with the same seeds and under the same guard of the user's files."""

    def __init__(self, target: Target, config: LaunchConfig, scratch: Scratch, progress: Progress) -> None:
        self._target, self._config, self._scratch, self._progress = target, config, scratch, progress
        self._numbers = itertools.count(1)
        self._folder = scratch.folder
        self._seeds: dict[str, str] = {}

    def fresh(self, name: str, last: int, *, save_at: int | None = None, oplog: bool = False) -> Trial:
        """Run from the start, with the user's files as they were and no checkpoint."""
        self._scratch.put_back()
        self._folder = self._scratch.folder / f"checkpoints-{next(self._numbers)}"
        return self._run(name, last, f"{save_at}steps" if save_at else _NEVER, oplog)

    def resumed(self, name: str, last: int, *, oplog: bool = False) -> Trial:
        """Give the same command again, with everything as the kill left it."""
        return self._run(name, last, _NEVER, oplog)

    def _run(self, name: str, last: int, every: str, oplog: bool) -> Trial:
        log = self._scratch.folder / f"reports-{next(self._numbers)}"
        options = {"log": str(log), "last": last, "oplog": oplog, "parent": os.getpid()}
        settings = {**child.PLAINLY, **self._seeds, "CKPT_DIR": str(self._folder), "DETRAIN_EVERY": every}
        env = (
            self._scratch.environment(dataclasses.replace(self._config, observer=(reports.__name__, options)))
            | settings
        )
        trial, output, offsets = Trial(name), log.with_name(f"output-{log.name}"), dict[Path, int]()
        try:
            with child.started(self._target.command, env, output) as process:
                while True:
                    trial.status = process.poll()
                    _read_reports(trial, log, offsets)
                    self._progress(name, max(trial.steps, default=0), last)
                    if trial.status is not None or trial.is_waiting():
                        break
                    time.sleep(0.02)
        finally:
            for rank in trial.ranks.values() if trial.status is None else ():
                child.kill_rank(rank.start["pid"])
        debug.log(
            f"{name}: {len(trial.steps)} steps, " + ("killed" if trial.status is None else f"status {trial.status}")
        )
        trial.output = output.read_text(errors="replace")
        if trial.ranks and not self._seeds:  # A seed that is drawn must be drawn only once.
            start = trial.ranks[min(trial.ranks)].start
            self._seeds = {"DETRAIN_SEED": str(start["seed"]), "PYTHONHASHSEED": start["hash_seed"] or ""}
        return trial


def _read_reports(trial: Trial, log: Path, offsets: dict[Path, int]) -> None:
    for path in log.parent.glob(f"{log.name}.*"):
        for report in child.read_new_lines(path, offsets):
            trial.ranks.setdefault(int(path.suffix[1:]), RankReports()).add(report)

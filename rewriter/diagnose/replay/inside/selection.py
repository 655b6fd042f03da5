"""Take the run that the task names, from the nearest sound checkpoint before its first step."""

from __future__ import annotations

import contextlib
import os
from itertools import takewhile
from typing import TYPE_CHECKING, NoReturn

from rewriter import debug, messages, store
from rewriter.diagnose.replay import past
from rewriter.diagnose.replay.inside import outside
from rewriter.diagnose.replay.task import Line
from rewriter.engine import chain
from rewriter.engine.passing_over import PassedOver
from rewriter.engine.selection import RunSelector
from rewriter.errors import DetrainError
from rewriter.outputs.journal import REPLAYED, Journal
from rewriter.outputs.others import journal_folders
from rewriter.process import Process
from rewriter.script import stack
from rewriter.script.relaunch import Launch
from rewriter.store import Run, names

if TYPE_CHECKING:
    from rewriter.distributed.coordinator import Coordinator


class ReplaySelector(RunSelector):
    """Its `folder` is a copy of `CKPT_DIR`, or lies in a private view, so it may write there as any resume does."""

    def __init__(self, process: Process, launch: Launch, coordinator: Coordinator | None) -> None:
        self.line = Line(process.rank)
        self.line.report("started", pid=os.getpid())
        super().__init__(process, launch, coordinator)
        process.patcher.set(messages, "say", self._say)
        outside.keep_apart(process, self.line)

    @property
    def is_wanted(self) -> bool:
        """False for a process that only leads up to the run, such as the parent of `mp.spawn`."""
        return self.run.folder.name == self.line.task.run

    def _say(self, text: str) -> None:
        if text.startswith("error: "):
            self.line.halt("error", text=text.removeprefix("error: "))
        if not any(stack.is_in(frame, ["rewriter.outputs"]) for frame in stack.frames()):  # No real file is meant.
            self.line.report("say", text=text)

    def choose(self) -> PassedOver | None:
        try:
            self._choose()
        except DetrainError as error:
            self.line.halt("error", text=str(error))
        return None

    def _choose(self) -> None:
        wanted = store.open_run(self.folder / names.RUNS / self.line.task.run)
        if self._is_ours(wanted):
            self._take_run(wanted)
            self._note_change()
            self._load()
        elif earlier := next(filter(self._leads_up, store.list_runs(self.folder)), None):
            self._take_run(earlier)
        else:
            self.seed = wanted.record["seed"]
            self._create()

    def _leads_up(self, run: Run) -> bool:
        return self._is_ours(run) and not self.identity.other_command(run.record)

    def _take_run(self, run: Run) -> None:
        if not self.identity.has_same_ranks(run.record):
            raise DetrainError(
                f"the run had {run.record.get('ranks')} ranks, and this command starts {self.process.ranks}",
                "give the run's own command after `--`",
            )
        run.acquire()
        self._take(run, [], trusted=False)
        for folder in journal_folders(run.folder):
            with debug.suppress(DetrainError), contextlib.closing(Journal(folder, self.process.root)) as journal:
                journal.note(REPLAYED, True)

    def _note_change(self) -> None:
        """An edit that may have changed the steps is let pass, since the digests will tell whether it has."""
        record = self.run.record
        if change := self.identity.other_command(record) or self.identity.change(record):
            self.forced = True
            if change.cause != "code":
                messages.say(f"note: since the run, {change}")

    def _load(self) -> None:
        first, tried = self.line.task.first, set()
        for start in (start for start in past.starts(self.run) if start.step < first):
            if (checkpoint := start.checkpoint) is None:
                break
            if checkpoint.number in tried:
                continue
            tried.add(checkpoint.number)
            if not self.process.settings.trust:
                checkpoint.check_trust()
            try:
                loaded = checkpoint.load(self.process.rank)
            except store.Damaged as error:
                self.process.warn("damaged", f"{error}; starting from an earlier state")
                continue
            self.checkpoint = checkpoint
            self.snapshots = loaded[: chain.usable_length(checkpoint, self.run.record.get("rejected", []))]
            return

    def share(self) -> None:
        """Each rank keeps only the snapshots that come before the first step, as rank 0 counts."""
        super().share()
        if self.checkpoint:
            before = takewhile(lambda each: each.meta["step"] < self.line.task.first, self.checkpoint.describe())
            del self.snapshots[len(list(before)) :]

    def announce(self, note: PassedOver | None) -> None:
        """The command has said what is replayed."""

    def abandon(self, reason: str) -> NoReturn:
        raise messages.stop(f"this is no longer the run that was saved: {reason}; undo that to replay it")

    def record_beginning(self) -> None:
        pass

    def record_identity(self) -> None:
        pass

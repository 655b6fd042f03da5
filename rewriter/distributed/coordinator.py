"""What the ranks of a job do together: choose the run, resume or fall back, save, stop, and finish."""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewriter import debug, messages, store
from rewriter.distributed import line as lines
from rewriter.distributed.parts import usable_links
from rewriter.distributed.rank_info import RankInfo
from rewriter.distributed.rounds import Rounds, place_of
from rewriter.engine import restarts
from rewriter.errors import DetrainError
from rewriter.store import names, retention
from rewriter.workspace.project import checkpoint_folder

if TYPE_CHECKING:
    from rewriter.engine.loops import Loop
    from rewriter.engine.selection import RunSelector
    from rewriter.engine.session import Session
    from rewriter.process import Process

_FINISH_SECONDS = 120.0
_STOP_SECONDS = 25.0
"""Launchers kill about 30 s after their SIGTERM. The wait is stretched for a rank that was itself slow to write."""


class Coordinator:
    def __init__(self, process: Process, rank_info: RankInfo) -> None:
        """Wait for the other ranks. Raises DetrainError if they do not come."""
        self._process = process
        script = process.project.relative(process.project.script)
        self._line = lines.meet(rank_info, checkpoint_folder(process.root), script, trust=process.settings.trust)
        self._votes = 0
        self.first_number = 0
        """That of this launch's first checkpoint, by which the store knows parts that belong together."""
        self._rounds: Rounds | None = None
        self._uneven = self._has_told = False

    def attach(self, session: Session) -> None:
        session.schedule = self._rounds = Rounds(session, self._line, self.first_number)
        self._gather(True, "starting")  # Nobody may open a round before everybody can answer.

    def _gather(self, value: Any, doing: str, patient: bool = False) -> list[Any]:
        self._votes += 1
        values = self._line.gather(f"vote {self._votes}", [value], None if patient else lines.patience())
        if values is None:
            raise messages.stop(
                f"rank {self._process.rank} waited in vain for the others while {doing}; every rank must run the same "
                f"training loops, and {lines.PATIENCE} gives slow ones more seconds"
            )
        if None in values:
            raise messages.stop(f"another rank ended while {doing}; see what it said, and start the job again")
        return [each[0] for each in values]

    def exchange(self, value: Any) -> list[Any]:
        """Wait for every rank to come to the same step of the resume, and return what each brought (JSON)."""
        return self._gather(value, "resuming")

    def concur(self, objection: str | None) -> str | None:
        """Wait for every rank's verdict on a step of the resume, and return the first objection."""
        found = [(rank, text) for rank, text in enumerate(self._gather(objection, "resuming")) if text is not None]
        if not found:
            return None
        return found[0][1] if len(found) == self._process.ranks else f"on rank {found[0][0]}, {found[0][1]}"

    def share(self, selector: RunSelector) -> None:
        """Rank 0 has chosen the run and the checkpoint; the others take the same."""
        choice = self._gather(None if self._process.rank else _choice(selector), "choosing the run", patient=True)[0]
        self.first_number = choice["number"]
        if self._rounds:
            self._rounds.number = self.first_number
        if self._process.rank:
            _adopt(selector, choice)

    def save(self, session: Session, loop: Loop, place: Any, ended: bool) -> None:
        """Write this rank's part. Only a rank that is about to stop waits to hear how the others fared."""
        rounds, process, signals = self._rounds, self._process, session.signals
        assert rounds
        reached, rounds.reached = rounds.reached, []
        wanted = {number for outcome in reached for number in outcome.signals}
        if ended:  # Other ranks may have passed this point before the round, but they too have saved here.
            wanted.update(signals.pending)
        elif absent := [rank for outcome in reached for rank in outcome.absent]:
            rounds.restart(session.step)
            if signals.pending:
                signals.deliver(loop.frame)
            else:
                process.warn("ranks", f"rank {absent[0]} has ended, so nothing more can be saved")
            return
        if signal.SIGTERM in wanted:
            signals.note(signal.SIGTERM)
        number = max([rounds.number, *(outcome.number for outcome in reached)])
        rounds.number, began = number + 1, time.monotonic()
        state = session.save_part(loop, place, ended, number, durable=bool(wanted))
        report = [state, place_of(session.active, ended)]
        rounds.restart(session.step, loop.cost)
        if not wanted:
            self._line.offer(f"saved {number}", report, self._review)
        else:
            seconds = max(_STOP_SECONDS, 3 * (time.monotonic() - began))
            reports = self._line.gather(f"saved {number}", report, seconds)
            if reports and self._review(reports):
                return
            if reports and all(each and each[0] == "saved" for each in reports) and process.rank == 0:
                messages.say(f"saved at step {session.step} on a signal to stop; the same command resumes")
            signals.deliver(loop.frame)
        if self._uneven:
            process.warn("ranks", "the ranks do not run the same iterations, so saves are made only in outer loops")
        if signals.pending:
            rounds.request()

    def _review(self, reports: lines.Values) -> bool:
        """Try again, and say so, if the parts of a save do not make a checkpoint and another try may."""
        assert self._rounds
        if None in reports:
            return False
        places = [place for _, place in reports]
        again = any(state == "postponed" for state, _ in reports)
        if any(place != places[0] for place in places):
            depth = max(1, max(map(len, places)) // 2 - 1)
            again |= depth < self._rounds.depth
            self._rounds.depth, self._uneven = min(depth, self._rounds.depth), True
        if again:
            self._rounds.request()
        return again

    def all_finished(self, finished: bool) -> bool:
        """Tell rank 0, which alone waits, whether every rank's script ended normally."""
        if self._process.rank == 0 and finished:
            self._has_told = True
            # Not for ever: the others may be in a collective that fails only once this process has gone.
            verdicts = self._line.gather("finished", True, min(lines.patience(), _FINISH_SECONDS))
            if verdicts is None:
                self._process.say("other ranks are still running, so the run is left unfinished")
            return all(verdicts or [False])
        if not self._has_told:
            self._has_told = True
            self._line.offer("finished", finished)
        return False


def _choice(selector: RunSelector) -> dict[str, Any]:
    run, checkpoint = selector.run, selector.checkpoint
    if checkpoint and checkpoint.run.folder == run.folder:
        with debug.suppress(OSError):  # Here, since no rank can be writing yet.
            retention.set_aside(run.folder / names.FOLDER, checkpoint.number)
    return {
        "run": [run.folder.name, run.record, run.created],
        "checkpoint": checkpoint and os.path.relpath(checkpoint.path, selector.folder),
        "rejected": checkpoint and checkpoint.run.record.get("rejected", []),
        "number": store.next_number(run),
        "seed": selector.seed,
        "forced": selector.forced,
    }


def _adopt(selector: RunSelector, choice: dict[str, Any]) -> None:
    process = selector.process
    name, record, created = choice["run"]
    selector.run = store.Run(selector.folder / "runs" / name, record, created)
    selector.seed, selector.forced, selector.checkpoint = choice["seed"], choice["forced"], None
    if not selector.run.acquire(process.rank):
        raise DetrainError(f"another process is rank {process.rank} of {selector.run.folder}; stop it, and start again")
    if choice["checkpoint"]:

        def load() -> tuple[store.Checkpoint, list[store.LoopSnapshot]]:
            found = store.open_checkpoint(Path(selector.folder, choice["checkpoint"]))
            return found, found.load(process.rank, check_all_ranks=False)  # Rank 0 has checked them all.

        checkpoint, snapshots = restarts.patiently(load, process.settings.wait)
        selector.checkpoint = checkpoint
        selector.snapshots = snapshots[: usable_links(checkpoint, choice["rejected"])]
        process.remembered.update(checkpoint.run.record.get("remembered", {}))

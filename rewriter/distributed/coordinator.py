"""The decisions that the ranks of a job take together: which run, whether to resume, when to save, and to finish."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rewriter import messages
from rewriter.distributed import line
from rewriter.distributed.rank_info import RankInfo
from rewriter.distributed.rounds import Participant, Rounds
from rewriter.process import Process

_FINISH_SECONDS = 120.0


class Coordinator:
    """Every rank must make the same calls in the same order. Values are JSON."""

    def __init__(self, process: Process, rank_info: RankInfo, home: Path) -> None:
        """Wait for the other ranks. Raises DetrainError if they do not come."""
        self._process = process
        script = process.project.relative(process.project.script)
        self._line = line.meet(rank_info, home, script, trust=process.settings.trust)
        process.patcher.at_fork(after_in_child=self._line.forget)
        process.on_close(self._line.close)
        self.first_number = 0
        """That of this launch's first checkpoint, by which the store knows parts that belong together."""
        self._votes = 0
        self._rounds: Rounds | None = None
        self._has_voted_on_finish = False

    def exchange(self, value: Any, doing: str = "resuming", patient: bool = False) -> list[Any]:
        """Wait for every rank to come here, and return what each brought. Stop the process if one does not."""
        self._votes += 1
        values = self._line.gather(f"vote {self._votes}", [value], None if patient else line.patience())
        if values is None:
            raise messages.stop(
                f"rank {self._process.rank} waited in vain for the others while {doing}; every rank must run the same "
                f"training loops, and {line.PATIENCE} gives slow ones more seconds"
            )
        if None in values:
            raise messages.stop(f"another rank ended while {doing}; see what it said, and start the job again")
        return [each[0] for each in values]

    def any_objection(self, own: str | None) -> str | None:
        """Wait for every rank's verdict on a step of the resume, and return the first objection."""
        found = [(rank, text) for rank, text in enumerate(self.exchange(own)) if text is not None]
        if not found:
            return None
        rank, text = found[0]
        if len(found) < self._process.ranks:
            return f"on rank {rank}, {text}"
        return own if own == text else text  # `own` may be a `Change`, whose cause JSON does not carry.

    def count_from(self, number: int) -> None:
        """Set the number of the next checkpoint, once the run is chosen."""
        self.first_number = number
        if self._rounds:
            self._rounds.number = number

    def start_rounds(self, participant: Participant) -> Rounds:
        self._rounds = Rounds(self._line, participant, self.first_number)
        return self._rounds

    def all_finished(self, finished: bool) -> bool:
        """Tell rank 0, which alone waits, whether every rank's script ended normally."""
        if self._process.rank == 0 and finished:
            self._has_voted_on_finish = True
            # Not for ever: the others may be in a collective that fails only once this process has gone.
            verdicts = self._line.gather("finished", True, min(line.patience(), _FINISH_SECONDS))
            if verdicts is None:
                self._process.say("other ranks are still running, so the run is left unfinished")
            return all(verdicts or [False])
        if not self._has_voted_on_finish:
            self._has_voted_on_finish = True
            self._line.offer("finished", finished)
        return False

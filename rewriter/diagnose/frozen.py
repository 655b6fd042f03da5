"""Get the weights that a checkpoint leaves to set-up, by running the script's set-up as `verify` would.

The checkpoint has a digest of each, and only memory with that digest is taken. So whatever the script does this time,
the result is the run's own weights or an error.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rewriter.diagnose import child
from rewriter.diagnose.scratch import Scratch, scratch_for
from rewriter.errors import DetrainError
from rewriter.launch.config import LaunchConfig
from rewriter.launch.target import Target
from rewriter.process import Process
from rewriter.process.observer import LoopView, Observer
from rewriter.state.baseline import Baseline
from rewriter.state.handler import bytes_of
from rewriter.store import Checkpoint, location

_WANTED, _DONE = "wanted", "done"


@dataclasses.dataclass
class SetUp:
    """How to run the script that made a checkpoint. `folder` is its working folder."""

    checkpoint: Checkpoint
    target: Target
    config: LaunchConfig
    folder: Path

    def remake(self, wanted: dict[str, str], is_sharded: bool, tell: Callable[[str], None]) -> dict[str, memoryview]:
        """Return the memory for each digest. `wanted` has the name of a weight for each."""
        record = self.checkpoint.run.record
        ranks = 1 if record.get("launched_by") else record.get("ranks_at_start") or self.checkpoint.ranks
        # One process makes what all ranks have alike. A resume also reaches a model that is made between two loops.
        attempts = [(1, False)] * (ranks > 1 and not is_sharded) + [(ranks, True)]
        with scratch_for(self.target, tell) as scratch:
            (found := scratch.folder / "weights").mkdir()
            (found / _WANTED).write_text("\n".join(wanted))
            for count, resumes in attempts:
                processes = f" on {count} ranks" * (count > 1)
                tell(f"running the set-up of {record['script']}{processes} for its frozen weights")
                failure = self._run(scratch, found, count, resumes)
                scratch.put_back()
                if not (lacking := [name for digest, name in wanted.items() if not (found / digest).exists()]):
                    return {digest: memoryview((found / digest).read_bytes()) for digest in wanted}
        raise DetrainError(
            f"the set-up of {record['script']} {failure or f'no longer gives {lacking[0]} the values that it had'}; "
            "export where the run was trained, with its files and variables, or leave out --full"
        )

    def _run(self, scratch: Scratch, found: Path, ranks: int, resumes: bool) -> str | None:
        """Run the script until it has given all that it has. Return how it failed, if it did."""
        record, done = self.checkpoint.run.record, found / f"{_DONE}-{resumes}"
        done.mkdir()
        options = {"found": str(found), "done": str(done), "parent": os.getpid()}
        env = scratch.environment(dataclasses.replace(self.config, observer=(__name__, options)))
        env |= child.PLAINLY | {
            "CKPT_DIR": str(done.with_name(f"checkpoints-{resumes}")),
            "DETRAIN_SPOOL": str(done.with_name("spool")),
            "DETRAIN_RESUME": location.shown(self.checkpoint.path) if resumes else "never",
            "DETRAIN_SEED": str(record.get("asked_seed" if resumes else "seed")),
        }
        env |= {"DETRAIN_RUN": record["name"]} if record.get("name") else {}
        output = done.with_name(f"output-{resumes}")
        with contextlib.ExitStack() as running:
            processes = [
                running.enter_context(child.started(self.target.command, env | own, output, folder=self.folder))
                for own in _launcher_variables(ranks)
            ]
            while not _are_all_done(os.listdir(done)):
                if ended := next((each for each in processes if each.poll() is not None), None):
                    return f"{child.how_it_ended(ended.returncode)} ({child.last_line(output)})"
                time.sleep(0.05)
        return None


def _are_all_done(marks: list[str]) -> bool:
    """Each mark is named by the number of ranks, which the script may have started itself, and by its rank."""
    return bool(marks) and len(marks) >= int(marks[0].partition(".")[0])


def _launcher_variables(ranks: int) -> list[dict[str, str]]:
    """Return what torchrun would tell each rank on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    meeting |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return [meeting | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]


def attach(process: Process, options: dict[str, Any]) -> None:
    """The entry point for `LaunchConfig.observer`."""
    process.observers.append(_Collector(process, options))


class _Collector(Observer):
    """In the script's process, writes out the wanted memory as each loop begins, and lets no step run."""

    def __init__(self, process: Process, options: dict[str, Any]) -> None:
        self._process, self._parent = process, options["parent"]
        self._found, self._done = Path(options["found"]), Path(options["done"])

    def _lacking(self) -> set[str]:
        return set((self._found / _WANTED).read_text().split()).difference(os.listdir(self._found))

    def entered(self, loop: LoopView) -> None:
        lacking = self._lacking()
        for _, obj, handler in Baseline(self._process.state, dict(loop.roots)).live_memories():
            if (digest := handler.digest(obj)) in lacking:
                lacking.remove(digest)
                (partial := self._found / f"{digest}.{os.getpid()}").write_bytes(bytes_of(handler, obj))
                partial.replace(self._found / digest)
        loop.session.exchange(None)  # So that all ranks see the same files, and stop at the same loop.
        if not (self._lacking() and loop.session.is_resuming):
            self._wait_for_kill()

    def restored(self, loop: LoopView) -> None:
        if not loop.session.is_resuming:
            self._wait_for_kill()

    def _wait_for_kill(self) -> None:
        (self._done / f"{self._process.ranks}.{self._process.rank}").touch()
        child.wait_for_kill(self._parent, self._done)

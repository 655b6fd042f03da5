"""Kill a script at random moments, with a checkpoint at every step, and check that it ends with the same bits."""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.trial import Trial

_SETTINGS = {"DETRAIN_EVERY": "1steps", "OMP_NUM_THREADS": "1"}
# The step under way is lost, and the one before it if its save had not committed.
_MOST_REDONE = 2


class Soak:
    def __init__(self, folder: Path, epochs: int, seed: int) -> None:
        self._folder, self._arguments, self._random = folder, ["train.py", str(epochs)], random.Random(seed)
        self.counts: Counter[str] = Counter()
        with Trial(folder, "soak.py").start(self._arguments, _SETTINGS) as process:
            assert process.stdout is not None
            started = time.monotonic()
            lines = [(line.rstrip(), time.monotonic() - started) for line in process.stdout]
            _require(process.wait() == 0, "the reference run failed", process.communicate()[1])
        self._reference = [line for line, _ in lines]
        self._start_up, self._step = lines[0][1], (lines[-1][1] - lines[0][1]) / len(lines)

    def one_run(self, most_kills: int) -> None:
        """Take one run to its end, through at most so many kills in all."""
        trial, reached = Trial(self._folder, "soak.py"), 0
        while True:
            lines, messages, killed = self._attempt(trial, kill=self.counts["kills"] < most_kills)
            _require("detrain: warning" not in messages, "there was a warning", messages)
            if lines:
                _require(lines[0] in self._reference, f"{lines[0]!r} differs from the reference", messages)
                first = self._reference.index(lines[0])
                _require(lines == self._reference[first : first + len(lines)], "the bits differ", messages)
                _require(reached - _MOST_REDONE <= first <= reached, f"it went from {reached} to {first}", messages)
                self.counts["steps redone"] += reached - first
                reached = max(reached, first + len(lines))
            if killed:
                self.counts["kills"] += 1
                self.counts["kills before a first step"] += not lines
                self.counts["kills with a save unfinished"] += any(
                    trial.folder.glob(".detrain/runs/*/checkpoints/*.pending")
                )
            # Killed after its last line, a run may or may not have been marked as finished.
            if reached == len(self._reference):
                self.counts["runs ended with the same bits"] += 1
                return
            _require(killed, "it ended early", messages)

    def _attempt(self, trial: Trial, *, kill: bool) -> tuple[list[str], str, bool]:
        with trial.start(self._arguments, _SETTINGS) as process:
            assert process.stdout is not None and process.stderr is not None
            first = ""
            if kill:
                # Start-up takes most of a short life, so only one kill in four is aimed at it and at the restore.
                if self._random.random() < 0.25:
                    delay = self._random.uniform(0.3, 1.1) * self._start_up
                else:
                    first, delay = process.stdout.readline(), self._random.uniform(0, 15) * self._step
                try:
                    process.wait(delay)
                except subprocess.TimeoutExpired:
                    process.kill()
            output, messages = first + process.stdout.read(), process.stderr.read()
        _require(process.returncode in (0, -signal.SIGKILL), f"it ended with status {process.returncode}", messages)
        return output.splitlines(), messages, process.returncode != 0


def _require(condition: bool, failure: str, messages: str) -> None:
    if not condition:
        raise RuntimeError(f"{failure}\n{messages}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=12, help="of 10 steps each, in one run (default: 12)")
    parser.add_argument("--seed", type=int, default=0, help="of the moments; the machine's timing varies them too")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="detrain-soak-") as folder:
        soak = Soak(Path(folder), args.epochs, args.seed)
        try:
            while soak.counts["kills"] < args.kills:
                soak.one_run(args.kills)
        except RuntimeError as error:
            kept = Path(folder).rename(f"{folder}-failed")
            print(f"after {soak.counts['kills']} kills: {error}\nThe files are in {kept}", file=sys.stderr)
            return 1
    for name, count in sorted(soak.counts.items()):
        print(f"{name}: {count}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

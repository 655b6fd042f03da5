"""Start train.py on any number of ranks, many times over, without importing PyTorch for each.

`python elastic.py` imports it once, and then forks a job for each line of its input.
"""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import forking
from harness import Outcome, environment
from launchers import ENGINES, free_port

SCRIPT = f"{ENGINES}/elastic.py"


class Job(Outcome):
    """What the ranks said through fixtures/lib/ranked.py."""

    @property
    def facts(self):
        return [json.loads(line[6:]) for line in self.stdout.splitlines() if line.startswith("@fact ")]

    def of_step(self, step, name):
        """Return one fact of a step, in the order of the ranks."""
        return [fact[name] for fact in sorted(self.facts, key=lambda fact: fact["rank"]) if fact.get("step") == step]

    @property
    def numbers(self):
        return sorted({fact["step"] for fact in self.facts if "step" in fact})

    def rows(self, epoch, up_to=float("inf")):
        facts = (fact for fact in self.facts if fact.get("epoch") == epoch and fact["step"] <= up_to)
        return [row for fact in facts for row in fact["rows"]]

    def final(self, name):
        assert self.status == 0, self.stderr
        return next(fact[name] for fact in self.facts if name in fact)


class Launcher:
    def __init__(self, *imports):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, __file__, *imports]
        self._server = subprocess.Popen(command, env=environment(PYTHONHASHSEED=42), **pipes)

    def __call__(self, folder, ranks, **options):
        options = {name: str(value) if isinstance(value, os.PathLike) else value for name, value in options.items()}
        print(json.dumps([str(folder), ranks, options]), file=self._server.stdin, flush=True)
        return Job(*json.loads(self._server.stdout.readline()))

    def close(self):
        self._server.communicate()


@contextlib.contextmanager
def launcher(*imports):
    with contextlib.closing(Launcher(*imports)) as launch:
        yield launch


def assert_hands_over(jobs, samples=48):
    """Check jobs of which each went on from a checkpoint of the one before, and the last ran to its end."""
    assert jobs[-1].status == 0, jobs[-1].stderr
    lasts = [job.numbers[0] - 1 for job in jobs[1:]]
    for before, after, last in zip(jobs, jobs[1:], lasts, strict=False):
        assert last and after.resumed, after.stderr
        assert set(after.of_step(last + 1, "before")) == set(before.of_step(last + 1, "before")), after.stderr
    for epoch in range(3):
        parts = [job.rows(epoch, last) for job, last in zip(jobs, [*lasts, float("inf")], strict=True)]
        rows = sorted(row for part in parts for row in part)
        is_padded = len(list(filter(None, parts))) == 1  # By the script's own `DistributedSampler`.
        assert (sorted(set(rows)) if is_padded and samples != 48 else rows) == list(range(samples))


def stored(run):
    """Return the bytes of a run's checkpoints."""
    return {path.name: path.read_bytes() for path in (run / "checkpoints").iterdir()}


def _become_ranks(ranks):
    """Return in each rank. Their parent ends when all have, or with the first that fails."""
    os.environ.update(WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    for rank in range(ranks):
        if os.fork() == 0:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
            return
    os._exit(max(abs(os.waitstatus_to_exitcode(os.wait()[1])) for _ in range(ranks)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    forking.preload("torch._dynamo", "torch.distributed.fsdp", *sys.argv[1:])
    for line in sys.stdin:
        folder, ranks, options = json.loads(line)
        options.setdefault("timeout", 120)
        watch, held = os.pipe()
        outcome = forking.train(Path(folder), before=functools.partial(_become_ranks, ranks), **options)
        os.close(held)
        os.read(watch, 1)  # Until the last killed rank has gone, and its locks with it.
        os.close(watch)
        print(json.dumps(dataclasses.astuple(outcome)), flush=True)

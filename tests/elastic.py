"""Start train.py on any number of ranks, many times over, without importing PyTorch for each.

`python elastic.py` imports it once, and then forks a job for each line of its input.
"""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import warnings

import forking
from harness import Outcome, environment
from launchers import free_port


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


def _become_ranks(ranks):
    """Return in each rank. Their parent ends when all have, or with the first that fails."""
    os.environ.update(WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    for rank in range(ranks):
        if os.fork() == 0:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
            return
    os._exit(max(abs(os.waitstatus_to_exitcode(os.wait()[1])) for _ in range(ranks)))


if __name__ == "__main__":
    from pathlib import Path

    warnings.simplefilter("ignore")
    forking.preload("torch._dynamo", "torch.distributed.fsdp", *sys.argv[1:])
    for line in sys.stdin:
        folder, ranks, options = json.loads(line)
        options.setdefault("timeout", 120)
        outcome = forking.train(Path(folder), before=functools.partial(_become_ranks, ranks), **options)
        print(json.dumps(dataclasses.astuple(outcome)), flush=True)

"""Two torchruns on 127.0.0.1, each with a project, a home and a spool of its own. They share only the bucket."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest
from buckets import cloud_for
from elastic import SCRIPT, Job, assert_hands_over
from harness import ROOT, environment, project
from launchers import free_port

# Rank 1 dies alone, as if its machine had vanished. Rank 0 then fails in its next collective.
TEXT = (ROOT / SCRIPT).read_text().replace("ranked.tick(step)", "rank == 1 and ranked.tick(step)")


def start(hosts, **variables):
    meeting = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--nnodes={len(hosts)}", "--nproc-per-node=1"]
    with contextlib.ExitStack() as stack:
        processes = []
        for number, host in enumerate(hosts):
            if not host.exists():
                project(host / "project", TEXT)
            env = environment(HOME=host, DETRAIN_EVERY="2steps", DETRAIN_LEASE=6, DIE_AFTER=3, **variables)
            streams = {name: stack.enter_context(open(host / name, "w")) for name in ("stdout", "stderr")}
            command = [*launcher, f"--node-rank={number}", "train.py"]
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=host / "project", env=env, **streams)))
            stack.callback(lambda each=processes[-1]: each.poll() is None and os.kill(each.pid, signal.SIGTERM))
        status = max(abs(process.wait(240)) for process in processes)
    return Job(status, *("".join((host / name).read_text() for host in hosts) for name in ("stdout", "stderr")))


@pytest.mark.parametrize("shape", ["ddp", "fsdp2"])
def test_one_host_is_lost_and_replaced_and_then_one_is_lost_for_good(tmp_path, monkeypatch, shape):
    a, b, c = (tmp_path / name for name in "abc")
    with cloud_for(monkeypatch) as cloud:
        job = {"SHAPE": shape, **cloud.variables}
        first = start([a, b], DIE_IN=7, **job)
        assert first.status and first.numbers[-1] in (7, 8), first.stderr
        shutil.rmtree(b)
        second = start([a, c], DIE_IN=11, **job)
        assert second.numbers[0] == 7 and not second.warnings and "redone steps matched" in second.stderr, second.stderr
        assert (c / "project/logs/rank1.txt").read_text().split() == [str(step) for step in range(1, 12)]
        shutil.rmtree(a)  # It had rank 0 and the lease. The other host takes its place.
        third = start([c], DETRAIN_RESUME="force", **job)
        assert_hands_over([first, second, third])
        assert third.numbers[0] == 11 and len(third.warnings) == 1, third.stderr
        assert (c / "project/logs/rank0.txt").read_text().split() == [str(step) for step in range(1, 13)]
        assert (c / "project/logs/rank1.txt").read_text().split()[:10] == [str(step) for step in range(1, 11)]

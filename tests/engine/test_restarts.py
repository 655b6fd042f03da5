"""Which run a start takes, and that passing trouble never makes it start from zero."""

import contextlib
import errno
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PYTHON, environment, project, runs, train

from rewriter import store
from rewriter.engine import passing_over
from rewriter.record import events
from rewriter.store import locks

SCRIPT = """
import os, sys
w = 0.0
for step in range(int(sys.argv[1]) if sys.argv[1:] else 20):
    w += 1
    print("@step", step, flush=True)
    if str(step) == os.environ.get("DETRAIN_TEST_STOP"):
        os.kill(os.getpid(), 15)
print("@result", w)
"""
# Reads of the files that end in argv[1] fail, the first argv[2] times.
FLAKY = """
import errno, runpy, sys
suffix, left = sys.argv[1], [int(sys.argv[2])]
def fail(event, args):
    if event in ("open", "os.listdir") and str(args[0]).endswith(suffix) and left[0]:
        left[0] -= 1
        raise OSError(errno.ESTALE, "Stale file handle")
sys.addaudithook(fail)
sys.argv = ["train.py"]
runpy.run_path("train.py", run_name="__main__")
"""
RESTARTED = {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}


def stop(folder, step, *args, **options):
    run = train(folder, *args, DETRAIN_TEST_STOP=step, **options)
    assert run.status == -15, run.stderr
    return run


def edit(folder, old, new):
    (folder / "train.py").write_text((folder / "train.py").read_text().replace(old, new))


@pytest.fixture
def stopped(tmp_path):
    project(tmp_path, SCRIPT, f"--loop={tmp_path / 'train.py'}:4")
    stop(tmp_path, 11, SLURM_JOB_ID=7)
    return tmp_path


@contextlib.contextmanager
def locked(folder):
    assert locks.acquire(folder, 0)
    try:
        yield
    finally:
        locks.release(folder, 0)


def test_force_takes_the_furthest_run(stopped):
    edit(stopped, "w += 1", "w += 2")
    stop(stopped, 3)
    edit(stopped, "w += 2", "w += 1.0")
    assert train(stopped, DETRAIN_RESUME="force").steps[0] == "12"


def test_last_takes_the_run_that_saved_last_whatever_changed(stopped):
    assert train(stopped, "6").result == ["6.0"]
    assert stop(stopped, 7, "9", DETRAIN_RESUME="last").steps == ["6", "7"]
    again = train(stopped, "9", DETRAIN_RESUME="last")
    assert (again.steps, again.result, len(runs(stopped))) == (["8"], ["9.0"], 3)


def test_a_checkpoint_that_a_changed_command_cannot_use_is_not_spoilt(stopped):
    assert train(stopped).result == ["20.0"]
    shorter = train(stopped, "5", DETRAIN_RESUME="last")
    assert shorter.status == 2 and "cannot be forced" in shorter.stderr
    assert train(stopped, "22", DETRAIN_RESUME="last").steps == ["20", "21"]


def test_last_with_nothing_saved_is_a_new_run(tmp_path):
    project(tmp_path, SCRIPT, f"--loop={tmp_path / 'train.py'}:4")
    assert train(tmp_path, DETRAIN_RESUME="last").result == ["20.0"]


@pytest.mark.parametrize("suffix", [".safetensors", "rank0.json", ".json", "checkpoints", "runs"])
def test_a_read_error_is_waited_out_and_is_not_damage(stopped, suffix):
    def flaky(times, **options):
        return train(stopped, command=(sys.executable, "-c", FLAKY, suffix, str(times)), PYTHONHASHSEED=42, **options)

    lasting = flaky(-1, DETRAIN_WAIT=0)
    assert (lasting.status, lasting.steps, len(runs(stopped))) == (2, [], 1)
    assert "Stale file handle" in lasting.stderr and "Traceback" not in lasting.stderr
    passing = flaky(2)
    assert (passing.steps[0], passing.warnings) == ("12", [])


def test_a_manifest_that_is_read_at_the_second_try_is_not_damaged(stopped, monkeypatch):
    run = store.open_run(runs(stopped)[0])

    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail)
        newest = run.checkpoints()[0]
    with pytest.raises(store.Unreadable):
        newest.load()


def test_a_restarted_job_waits_for_its_lock(stopped):
    with locked(runs(stopped)[0]):
        refused = train(stopped, DETRAIN_WAIT=0, **RESTARTED)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        waiting = subprocess.Popen(PYTHON, cwd=stopped, env=environment(**RESTARTED), **pipes)
        assert "is still locked" in waiting.stderr.readline()
    assert (refused.status, refused.steps) == (2, [])
    assert waiting.communicate()[0].startswith("@step 12")
    assert len(runs(stopped)) == 1


def test_a_lock_of_another_machine_is_waited_for_and_in_a_pod_never_passed(stopped):
    store.open_run(runs(stopped)[0]).update(host="another-node")
    with locked(runs(stopped)[0]):
        assert train(stopped, DETRAIN_WAIT=0, KUBERNETES_SERVICE_HOST="127.0.0.1").status == 2
        second = train(stopped, DETRAIN_WAIT=1)
    assert second.steps[0] == "0"
    assert "waiting up to" in second.stderr and "another process" in second.stderr


def test_a_run_belongs_to_the_job_that_resumed_it_last(stopped):
    stop(stopped, 14, SLURM_JOB_ID=8)
    edit(stopped, "w += 1", "w += 2")
    with locked(runs(stopped)[0]):
        run = train(stopped, SLURM_JOB_ID=8, SLURM_RESTART_COUNT=1)
    assert run.status == 2 and "the code of train.py changed" in run.stderr


def test_trust_resumes_from_files_that_anyone_may_write(stopped):
    for path in (stopped / ".detrain").rglob("*"):
        path.chmod(0o777)
    refused = train(stopped)
    assert refused.status == 2 and "DETRAIN_TRUST=1" in refused.stderr
    assert train(stopped, DETRAIN_TRUST=1).steps[0] == "12"


def test_a_terminal_is_told_how_much_work_is_passed_over(stopped):
    edit(stopped, "w += 1", "w += 2")
    reader, terminal = pty.openpty()
    subprocess.run(PYTHON, cwd=stopped, env=environment(), stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.write(terminal, b"<end>")
    said = b""
    while not said.endswith(b"<end>"):
        said += os.read(reader, 1 << 16)
    os.close(terminal)
    os.close(reader)
    assert b"STARTING FROM STEP 0. An unfinished run has 12 steps (" in said
    assert "STARTING" not in train(stopped).stderr


def test_the_time_between_starts_is_not_training(tmp_path):
    times = [
        ("start", "01:00"),
        ("checkpoint", "02:00"),
        ("end", "02:30"),
        ("resume", "09:00"),
        ("checkpoint", "09:20"),
    ]
    lines = [f'{{"event": "{event}", "time": "2026-01-01T{time}:00+0000"}}\n' for event, time in times]
    (tmp_path / events.NAME).write_text("".join(lines))
    assert passing_over.in_words(passing_over.training_seconds(store.Run(tmp_path, {}, 0))) == "1 h 20 min"

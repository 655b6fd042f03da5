"""Runs' folders, records and locks."""

import errno
import os
import subprocess
import sys

import pytest
from stored import RECORD, flip, saved_run

from rewriter.errors import DetrainError
from rewriter.store import create_run, disk, list_runs, locks, open_checkpoint, open_run
from rewriter.workspace.computer import host

HOLDER = """
import os, sys
from rewriter.store import open_run
run = open_run(sys.argv[1])
print(run.acquire(int(sys.argv[2])), run.is_live(), flush=True)
if os.fork() == 0:
    print("worker", run.acquire(int(sys.argv[2])), flush=True)
sys.stdin.read()
"""


def holder(run, rank=0):
    command = [sys.executable, "-c", HOLDER, str(run.folder), str(rank)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_runs_made_in_one_second_are_apart_and_in_order(tmp_path):
    for index in range(11):
        create_run(tmp_path, {"index": index})
    assert [run.record["index"] for run in list_runs(tmp_path)] == list(range(10, -1, -1))


def test_folders_that_are_not_ours_are_passed_over(tmp_path):
    assert list_runs(tmp_path) == []
    (tmp_path / "runs/experiment").mkdir(parents=True)
    (tmp_path / "runs/experiment/run.json").write_text('{"lr": 0.1}')
    (tmp_path / "runs/notes.txt").write_text("mine")
    assert list_runs(tmp_path, on_damaged=pytest.fail) == []


def test_updates_from_two_ranks_both_stay(tmp_path):
    first = saved_run(tmp_path)
    second = open_run(first.folder)
    first.update(state="finished")
    second.update(threads=4)
    assert open_run(first.folder).record == RECORD | {"state": "finished", "threads": 4}


def test_a_failed_update_leaves_the_record_whole_and_is_written_by_the_next(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    run = saved_run(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(disk, "write_all", full)
        run.update(seed=1)
    with pytest.raises(TypeError):
        run.update(bad=object())
    assert open_run(run.folder).record == RECORD
    run.update(name="x")
    assert open_run(run.folder).record == RECORD | {"seed": 1, "name": "x"}
    assert sorted(run.folder.iterdir()) == run.record_files()


def test_a_damaged_record_has_a_spare_and_the_loss_of_both_is_told(tmp_path):
    first, spare = saved_run(tmp_path, 1).record_files()
    flip(first, -12)
    assert list_runs(tmp_path)[0].record == RECORD
    spare.unlink()
    told = []
    assert list_runs(tmp_path, on_damaged=told.append) == []
    assert str(first) in str(*told)


def test_a_lock_keeps_others_out_and_dies_with_its_process_though_a_worker_lives(tmp_path):
    run = saved_run(tmp_path)
    with holder(run, rank=1) as process:
        assert [process.stdout.readline(), process.stdout.readline()] == ["True True\n", "worker False\n"]
        assert run.is_live()
        assert not run.acquire(1)
        process.kill()
        process.wait()
        assert not run.is_live()


def test_looking_at_our_own_lock_does_not_drop_it(tmp_path):
    run = saved_run(tmp_path)
    assert run.acquire()
    assert open_run(run.folder).is_live()
    with holder(run) as process:
        assert process.stdout.readline() == "False True\n"
        process.communicate()
    run.release()
    assert not run.is_live()


def test_without_locks_a_signature_keeps_one_hosts_processes_apart(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(os, "lockf", unsupported)
    run = saved_run(tmp_path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        locks.path(run.folder, 0).write_text(f"{other.pid} {host()}")
        assert run.is_live()
        assert not run.acquire()
    assert run.acquire()
    assert locks.path(run.folder, 0).read_text().startswith(f"{os.getpid()} ")
    run.release()
    assert not run.is_live()


def test_a_checkpoint_is_opened_by_its_path_or_its_runs(tmp_path):
    run = saved_run(tmp_path, 5)
    assert open_checkpoint(run.checkpoints()[1].path).number == 4
    assert open_checkpoint(run.folder).number == open_checkpoint(run.folder / "checkpoints").number == 5
    mistakes = {
        tmp_path / "absent": "there is no checkpoint",
        tmp_path: "not a run's folder",
        run.folder / "run.json": "neither",
        saved_run(tmp_path).folder: "has no checkpoint",
    }
    for path, message in mistakes.items():
        with pytest.raises(DetrainError, match=message):
            open_checkpoint(path)

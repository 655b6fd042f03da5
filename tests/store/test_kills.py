"""Real processes that are killed before each call that changes the disk, that fork, and that exit."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from stored import Recorder, chain, contents, numbers, saved_run, strays

from rewriter.store import list_runs, next_number

PREAMBLE = """
import os, sys
from stored import *
from rewriter.store import *
from rewriter.store.pruning import prune
(run,) = list_runs(sys.argv[1])
"""

# One interpreter forks a victim for each stage that it is asked for, which is far quicker than starting one each time.
KILLER = """
import signal
def fatal(real):
    def call(*arguments, **options):
        global left
        left -= 1
        if left < 0:
            if real.__name__ == "write":
                real(arguments[0], arguments[1][: len(arguments[1]) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)
    return call

for line in sys.stdin:
    if os.fork() == 0:
        left = int(line)
        for name in ("open", "write", "writev", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir"):
            setattr(os, name, fatal(getattr(os, name)))
        exec(sys.argv[2])
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}


def kills(home, action):
    """Yield once after each possible kill of `action`, every time starting from what is in `home` now."""
    pristine = shutil.copytree(home, home.with_name("pristine"))
    command = [sys.executable, "-c", PREAMBLE + KILLER, str(home), action]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as killer:
        for stage in itertools.count():
            print(stage, file=killer.stdin, flush=True)
            status = int(killer.stdout.readline())
            if status == 0:
                assert stage > 3
                return
            assert status == -signal.SIGKILL
            yield stage
            shutil.rmtree(home)
            shutil.copytree(pristine, home)


def assert_sound(run):
    for checkpoint in run.checkpoints():
        assert contents(checkpoint.load()) == contents(chain(checkpoint.number))


def assert_goes_on(run):
    writer = Recorder(run, keep=0)
    writer.discard_after(numbers(run)[0])
    number = next_number(run)
    writer.save(number)
    assert not writer.failures
    assert numbers(run)[0] == number
    assert_sound(run)
    assert not strays(run)


@pytest.mark.parametrize(
    ("action", "newest"),
    [
        ("Recorder(run, keep=0).save(6)", {5, 6}),
        ("run.update(state='finished'); Recorder(run).finish()", {5}),
        ("prune(run, keep=1)", {5}),
    ],
    ids=["save", "finish", "prune"],
)
def test_a_kill_at_any_stage_leaves_the_newest_checkpoint_and_its_remains_are_cleared(tmp_path, action, newest):
    saved_run(tmp_path / "home", 5)
    seen = set()
    for _ in kills(tmp_path / "home", action):
        (run,) = list_runs(tmp_path / "home")
        assert not run.is_live()
        seen.add(numbers(run)[0])
        assert_sound(run)
        assert_goes_on(run)
    assert seen == newest


def test_a_kill_in_the_first_save_leaves_no_checkpoint_or_a_whole_one(tmp_path):
    run = saved_run(tmp_path / "home")
    for _ in kills(tmp_path / "home", "Recorder(run).save(1)"):
        assert_sound(run)
        Recorder(run).save(next_number(run))
        assert_sound(run)
        assert not strays(run)


def test_a_kill_while_setting_aside_loses_no_data(tmp_path):
    run = saved_run(tmp_path / "home", 23)
    data = set(run.folder.rglob("*.safetensors"))
    for _ in kills(tmp_path / "home", "Recorder(run).discard_after(1)"):
        assert_sound(run)
        assert set(run.folder.rglob("*.safetensors")) == data


def test_a_kill_while_a_run_is_removed_leaves_no_broken_checkpoint_or_half_a_journal(tmp_path):
    journal = saved_run(tmp_path / "home", 5).folder / "journal"
    journal.mkdir()
    for name in "abc":
        (journal / name).write_text(name)
    for _ in kills(tmp_path / "home", "prune(run, keep=0)"):
        for run in list_runs(tmp_path / "home", on_damaged=pytest.fail):
            assert_sound(run)
            assert len(list(journal.glob("*"))) in ((3,) if numbers(run) else (0, 3))


SLOW_DISK = """
import time
real = os.fsync
os.fsync = lambda descriptor: (time.sleep(0.05), real(descriptor))
writer = Recorder(run)
"""


@pytest.mark.parametrize(
    "ending",
    [
        "writer.start(1)",
        "writer.start(1); raise KeyboardInterrupt",
        "import atexit; atexit.register(writer.start, 1)",
        # A worker that is forked in mid-write must neither wait for the writer nor touch the run.
        "writer.start(1)\nif os.fork() == 0:\n    writer.save(2); writer.finish(); sys.exit()\nos.wait()",
    ],
    ids=["return", "interrupt", "atexit", "fork"],
)
def test_a_pending_write_finishes_at_exit(tmp_path, ending):
    run = saved_run(tmp_path)
    command = [sys.executable, "-c", PREAMBLE + SLOW_DISK + ending, str(tmp_path)]
    subprocess.run(command, env=ENVIRONMENT, timeout=60, capture_output=True)
    assert numbers(run) == [1]
    assert_sound(run)
    assert not strays(run)

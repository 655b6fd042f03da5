"""Kills, full disks and second instances, at every moment at which a command touches the disk."""

# ruff: noqa: F401, F811 - `project` is an imported fixture
import errno
import itertools
import os
import resource
import shutil
import signal
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rewriting import ENGINE, ENTRY, kill, project, run_with_fault, start_command, wait_for

from rewriter.script.remove import strip
from rewriter.workspace import replace

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

ORIGINAL = {"train.py": ENTRY, "engine.py": ENGINE, "engine.py.orig": b"a merge tool's\n"}
AGAIN = ["instrument", "train.py", "--seed", "7"]


def reset(project):
    for path in project.root.iterdir():
        if path.name != ".git":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name, data in ORIGINAL.items():
        project.write(name, data)


def users_files(project):
    return {name: data for name, data in project.files().items() if not name.startswith(".detrain")}


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("first", "command"),
    [(False, AGAIN), (True, AGAIN), (True, [*AGAIN, "--seed-only"]), (True, ["restore"])],
    ids=["first rewrite", "second rewrite", "module let go", "restore"],
)
def test_a_kill_at_any_moment(project, first, command):
    for moment in itertools.count():
        reset(project)
        if first:
            project.run("instrument", "train.py")
        status = run_with_fault(command, moment, kill)
        assert (strip(project.read("train.py")), strip(project.read("engine.py"))) == (ENTRY, ENGINE)
        project.run("restore")
        assert users_files(project) == ORIGINAL, moment
        if status != -signal.SIGKILL:
            break
    assert status == 0 and moment > 10


@pytest.mark.parametrize("first", [False, True])
def test_a_failed_write_at_any_moment_changes_all_or_nothing(project, first):
    statuses = set()
    for moment in range(50):
        reset(project)
        if first:
            project.run("instrument", "train.py")
        before = users_files(project)
        statuses.add(status := run_with_fault(AGAIN, moment, full_disk))
        if status:
            assert users_files(project) == before, moment
        else:
            assert b"seed=7" in project.read("train.py") and b"_detrain" in project.read("engine.py")
        project.run("restore")
        assert users_files(project) == ORIGINAL, moment
    assert statuses == {0, 2} and status == 0


def test_a_disk_that_fills_in_the_middle_of_a_file(project):
    reset(project)
    project.append("train.py", b"#" * 10_000)
    before = project.files()
    assert run_with_fault(AGAIN, 0, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))) == 2
    assert project.files() == before


def test_instances_take_turns(project):
    reset(project)
    commands = [["instrument", "train.py", "--seed", str(seed)] for seed in range(4)]
    children = [start_command(command, lambda: time.sleep(0.001)) for command in [*commands, ["restore"], *commands]]
    assert [wait_for(child) for child in children] == [0] * 9
    project.run("restore")
    assert project.files() == ORIGINAL


def test_a_save_from_an_editor_in_the_meantime_wins(project, monkeypatch):
    reset(project)
    fsync = os.fsync
    monkeypatch.setattr(replace.os, "fsync", lambda fd: (fsync(fd), project.write("train.py", ENTRY + b"# mine\n")))
    outcome = project.attempt(*AGAIN)
    assert outcome.status == 2 and "edited just now" in outcome.err
    assert project.files() == ORIGINAL | {"train.py": ENTRY + b"# mine\n"}


COMMANDS = st.sampled_from(
    [
        ["instrument", "train.py"],
        AGAIN,
        [*AGAIN, "--seed-only"],
        ["instrument", "train.py", "--no-backup", "--every", "5m"],
        ["restore"],
        ["restore", "engine.py"],
        ["restore", "--hook", "train.py"],
    ]
)
NAMES = st.sampled_from(["train.py", "engine.py"])
ACTIONS = st.one_of(
    st.tuples(st.just("run"), COMMANDS),
    st.tuples(st.just("crash"), st.tuples(COMMANDS, st.integers(0, 30))),
    st.tuples(st.sampled_from(["edit", "edit in the loop", "reformat"]), NAMES),
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(ACTIONS, min_size=4, max_size=10))
def test_no_sequence_loses_an_edit(project, actions):
    """Each edit is also made to a copy that we never touch, and the two must end the same."""
    reset(project)
    untouched = dict(ORIGINAL)
    for number, (action, detail) in enumerate(actions):
        if action == "run":
            project.run(*detail)
        elif action == "crash":
            run_with_fault(*detail, kill)
        else:
            old, new = {
                "edit": (b"optimizer", b"optimizer_%d" % number),
                "edit in the loop": (b"range(3", b"range(3%d" % number),
                "reformat": (b"\n", b"\r\n") if b"\r" not in untouched[detail] else (b"\r\n", b"\n"),
            }[action]
            untouched[detail] = untouched[detail].replace(old, new)
            data = project.read(detail).replace(old, new)
            if action == "reformat" and b"loop(\n" not in data.replace(b"\r", b""):
                data = data.replace(b"_detrain.loop(", b"_detrain.loop(\n        ")
            project.write(detail, data)
    project.run("restore")
    assert users_files(project) == untouched

"""A kill before every single change that the journal's work makes on disk, while training and while resuming."""

import itertools
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

import pytest
from written import tree

from rewriter.runtime.outputs import journal as journal_module
from rewriter.runtime.outputs.journal import Journal
from rewriter.runtime.outputs.replay import Replay
from rewriter.runtime.outputs.watch import Watch
from rewriter.runtime.process import Process
from rewriter.store import disk
from rewriter.workspace.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
CHANGES = {
    "write",
    "rename",
    "replace",
    "unlink",
    "remove",
    "link",
    "symlink",
    "mkdir",
    "rmdir",
    "truncate",
    "sendfile",
}
BEFORE = {"results.txt": b"an earlier run\n", "model.bin": b"earlier model" * 9, "stale.txt": b"stale"}
FIRST_MARK = 1


def set_up():
    assert tree(".") == BEFORE, "set-up does not find what it first found"
    os.mkdir("out")
    os.remove("stale.txt")
    log = open("out/log.txt", "w")  # noqa: SIM115
    print("start", file=log, flush=True)
    return log


def epoch(log, number):
    print("epoch", number, file=log, flush=True)
    with open("results.txt", "a") as results:
        print("result", number, file=results)
    Path("model.bin").write_bytes(b"model %d" % number * 20)
    Path("out/next").write_text(f"best {number}")
    os.replace("out/next", "out/best")


def script(folder, stage, die_at=None, resume=False):
    """Run a small script in a child, killed before the `die_at`th change of `stage`. Return whether it was killed."""
    child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), "the script failed"
        return bool(status)
    try:
        os.chdir(folder)
        journal_module._WORTH_MOVING = 100
        disk.sync = lambda descriptor: None  # A kill loses nothing that was written, and there are many of them.
        watch = Watch(Process(Settings(), folder, __file__))
        watch.install()
        journal = watch.journal = Journal(folder / ".detrain" / "runs" / "run" / "journal" / "rank0", folder)
        count = itertools.count()

        def die(frame, event, function):
            if event == "c_call" and function.__name__ in CHANGES and next(count) == die_at:
                os.kill(os.getpid(), signal.SIGKILL)

        def enter(name):
            sys.setprofile(die if name == stage else None)

        enter("resuming" if resume else "set-up")
        replay = Replay(watch, journal) if journal.entries else None
        if replay:
            watch.attempt(lambda _: replay.begin())
        log = set_up()
        if resume:
            watch.attempt(lambda _: replay.restore(FIRST_MARK, {}, edited=False))
        else:
            epoch(log, 0)
            watch.attempt(Journal.mark)
        if replay:
            assert not replay.rewind.troubles
            watch.attempt(lambda _: replay.finish())
        enter("training")
        epoch(log, 1)
        watch.attempt(lambda _: journal.collect({FIRST_MARK, journal.mark()}))
        epoch(log, 2)
        if watch.failure:
            raise watch.failure
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def start(folder):
    folder.mkdir()
    for name, content in BEFORE.items():
        (folder / name).write_bytes(content)
    return folder


def on_disk(folder):
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("stage", ["set-up", "training", "resuming"])
def test_a_kill_at_any_moment_loses_nothing(tmp_path, stage):
    whole = start(tmp_path / "whole")
    script(whole, None)
    for moment in itertools.count():
        folder = tmp_path / "broken"
        shutil.copytree(whole, folder) if stage == "resuming" else start(folder)
        if not script(folder, stage, moment, resume=stage == "resuming"):
            break
        precious = [*BEFORE.values(), *(filter(None, tree(whole).values()) if stage == "resuming" else ())]
        for after in ("the kill", "the resume"):
            found = on_disk(folder)
            lost = [content for content in precious if not any(each.startswith(content) for each in found)]
            assert not lost, f"after {after} at moment {moment}"
            if after == "the kill":
                script(folder, None, resume=stage != "set-up")
        assert tree(folder) == tree(whole), f"at moment {moment}"
        shutil.rmtree(folder)
    assert moment > 30

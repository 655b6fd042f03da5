import copy
import os
import pickle
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from rewriter.patching.patcher import Patcher


def adding(amount):
    return lambda original, x: original(x) + amount


@pytest.fixture
def library():
    return SimpleNamespace(step=lambda x: x)


def test_every_sort_of_change_is_undone(monkeypatch):
    class Base:
        inherited = 1

    class Child(Base):
        __slots__ = ("slot",)

    monkeypatch.setenv("PATCHED_OLD", "old")
    child, table, entries = Child(), {"kept": 1, "gone": 2}, [1]
    child.slot = 1
    environment, finders = dict(os.environ), list(sys.meta_path)
    with Patcher() as patcher:
        patcher.set(Child, "inherited", 2)
        patcher.set(child, "slot", 2)
        patcher.setitem(table, "kept", 3)
        patcher.setitem(os.environ, "PATCHED_NEW", "new")
        patcher.insert(entries, 0, 0)
        patcher.on_import("never_imported", print)
        assert (patcher.delitem(table, "gone"), patcher.delitem(os.environ, "PATCHED_OLD")) == (2, "old")
        assert (child.inherited, child.slot, table, entries) == (2, 2, {"kept": 3}, [0, 1])
    assert ("inherited" in vars(Child), child.slot, table, entries) == (False, 1, {"kept": 1, "gone": 2}, [1])
    assert (dict(os.environ), sys.meta_path) == (environment, finders)


def test_a_kept_reference_passes_through_and_then_follows_the_next_patch(library):
    original = library.step
    with Patcher() as patcher:
        patcher.wrap(library, "step", adding(1))
        patcher.wrap(library, "step", adding(10))
        kept = library.step
        assert kept(0) == 11
    assert (library.step, kept(0)) == (original, 0)
    with Patcher() as patcher:
        patcher.wrap(library, "step", adding(100))
        assert (kept(0), library.step(0)) == (100, 100)
    assert library.step is original


def test_a_patch_that_lies_over_ours_stays_and_ours_never_runs_twice(library):
    with Patcher() as patcher:
        patcher.wrap(library, "step", adding(1))
        ours = library.step
        library.step = theirs = lambda x: ours(x) + 10
    assert (library.step, theirs(0)) == (theirs, 10)
    with Patcher() as patcher:
        patcher.wrap(library, "step", adding(100))
        assert library.step(0) == 110


def test_two_patchers_can_be_undone_in_either_order(library):
    original, lower, upper = library.step, Patcher(), Patcher()
    lower.wrap(library, "step", adding(1))
    upper.wrap(library, "step", adding(10))
    lower.undo()
    assert library.step(0) == 10
    upper.undo()
    assert library.step is original


def test_a_step_that_raises_does_not_stop_the_others(library):
    original, patcher = library.step, Patcher()
    patcher.wrap(library, "step", adding(1))
    patcher.on_undo(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        patcher.undo()
    assert library.step is original


def test_a_stand_in_passes_for_the_original():
    original = time.process_time
    with Patcher() as patcher:
        lower = patcher.stand_in(time, "process_time", lambda original: 5)
        upper = patcher.stand_in(time, "process_time", lambda original: original() + 1)
        holder = type("Holder", (), {"clock": upper})()
        assert (holder.clock(), upper in {original}, repr(upper)) == (6, True, repr(original))
        assert copy.deepcopy(lower) is lower
        pickled = pickle.dumps([lower, upper])
    assert b"rewriter" not in pickled
    assert all(each is original for each in pickle.loads(pickled))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_hooks_for_fork_and_exit_fall_silent():
    script = """
import os
from rewriter.patching.patcher import Patcher
for name in ("undone", "live"):
    patcher = Patcher()
    patcher.at_fork(before=lambda name=name: print("fork", name, flush=True))
    patcher.at_exit(lambda name=name: (patcher.undo(), print("exit", name)))
    if name == "undone":
        patcher.undo()
os.wait() if os.fork() else os._exit(0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("fork live\nexit live\n", "")

"""Test the state engine in one process: change one copy of some objects, and restore that into a second copy."""

import re
from pathlib import Path

from rewriter.plugin import Host
from rewriter.process import Process
from rewriter.state.baseline import Baseline
from rewriter.state.restore import restore
from rewriter.state.snapshot import capture
from rewriter.workspace.settings import Settings

OPEN = []


def bare_process(*adapters):
    """A process that patches nothing. No code counts as the project's."""
    process = Process(Settings(), Path("/nowhere"), "/nowhere/train.py")
    OPEN.append(process)
    for adapter in adapters:
        adapter.install(Host(process))
    return process


def difference(process, world, change):
    baseline = Baseline(process.state, world)
    baseline.fingerprint()
    change(world)
    saved = capture(baseline)
    assert not our_paths(saved.objects), "add a row to rewriter/state/stable_ids.py"
    return saved


def our_paths(stored):
    """Return the paths of our modules that stored bytes hold, be it as a global, as text or in a nested pickle."""
    return set(re.findall(rb"rewriter(?:\.[A-Za-z_]\w*)+", stored))


def carried(process, set_up, change):
    """Return the changed world, and one that was set up afresh and given the saved difference."""
    first, second = set_up(), set_up()
    saved = difference(process, first, change)
    assert not saved.problems
    restore(Baseline(process.state, second), saved.objects, saved.tensors)
    return first, second


def stored_bytes(snapshot):
    return len(snapshot.objects) + sum(len(tensor.data) for tensor in snapshot.tensors)

"""A script that starts its other ranks itself, as Lightning does, but with no framework."""

import pytest
from harness import project, reference, train

from rewriter import store

SCRIPT = """
    import os, random, subprocess, sys
    import report
    from rewriter.process import current
    from rewriter.engine.ranks import launching_ranks
    def launch():
        count = int(os.environb[b"COUNT"])
        if b"LOCAL_RANK" not in os.environb:
            with launching_ranks(current(), count, nodes=1):
                for rank in map(str, range(1, count)):
                    own = {**os.environ, "LOCAL_RANK": rank}
                    subprocess.Popen([sys.executable, __file__], env=own, stdout=subprocess.DEVNULL)
    if b"LATE" not in os.environb:
        launch()
    weight = 0.0
    for step in range(12):
        if step == 0 and b"LATE" in os.environb:
            launch()
        weight -= 0.1 * random.random()
        report.step(weight)
    report.result(weight)
"""


@pytest.fixture
def folder(tmp_path):
    return project(tmp_path, SCRIPT, "--loop", f"{tmp_path / 'train.py'}:16")


@pytest.mark.parametrize("other", [1, 3])
def test_the_number_of_ranks_is_checked_once_it_is_known(folder, other):
    whole = reference(folder, COUNT=2)
    store.list_runs(folder / ".detrain")[0].update(state="unfinished")
    changed = train(folder, COUNT=other)
    assert f"the number of ranks changed from 2 to {other}" in changed.stderr and "with 2 ranks" in changed.stderr
    assert (changed.status, changed.steps) == (0, whole.steps)
    states = [(run.record["ranks"], run.record["state"]) for run in store.list_runs(folder / ".detrain")]
    assert states == [(other, "finished"), (2, "unfinished")]


def test_ranks_that_are_started_inside_a_loop_are_not_saved(folder):
    outcome = train(folder, COUNT=2, LATE=1, every=1)
    assert outcome.status == 0 and len(outcome.warnings) == 1 and "torchrun" in outcome.warnings[0]
    assert [run.checkpoints() for run in store.list_runs(folder / ".detrain")] == [[]]

"""With the interpreter's memory left alone, a resume is exact in another way, or says what it cannot keep."""

import sys
import sysconfig

import pytest
from harness import project, reference, train

from rewriter.cpython import builtin_types, call_counts, calls, cycles, frames, jumps, set_tables, switch

MODULES = (builtin_types, call_counts, calls, cycles, frames, jumps, set_tables)
OFF = {"DETRAIN_CPYTHON": 0}

REPLAYED = """
    import random
    import numpy as np
    import report

    def batches(rows):
        for start in range(0, len(rows), 2):
            yield [row + random.random() for row in rows[start : start + 2]]

    def main():
        weights, rate = np.zeros(2), 0.5
        scaled = lambda batch: rate * np.array(batch)
        for epoch in range(3):
            for number, batch in enumerate(batches(range(8))):
                weights -= scaled(batch) + 0.1 * weights
                rate *= 0.9
                report.step(weights, number)
        report.result(weights, rate)

    main()
"""

NAMED = """
    import numpy as np
    import report

    def main():
        weights, rate, waiting, hooks = np.zeros(2), 0.5, set(range(40)), []
        noise = (n % 3 for n in range(99))
        for step in range(6):
            hooks.append(lambda: rate)
            weights -= hooks[0]() * waiting.pop() + next(noise)
            rate *= 0.9
            report.step(weights)
        report.result(weights)

    main()
"""


def loops(script):
    lines = enumerate(script.splitlines(), 1)
    return [
        f"--loop=train.py:{number}" for number, line in lines if line.split()[:1] == ["for"] and "start" not in line
    ]


@pytest.fixture
def instrumented(tmp_path, monkeypatch):
    def make(script, name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        return project(tmp_path / name, script, *loops(script))

    return make


@pytest.fixture(autouse=True)
def on_again():
    yield
    switch.turn(True)


def test_a_generator_is_replayed_to_the_same_bits(instrumented):
    whole = reference(instrumented(REPLAYED, "whole"))
    folder = instrumented(REPLAYED, "broken")
    runs = [train(folder, every=1, stop_at=stop, **OFF) for stop in (whole.steps[2], whole.steps[9], None)]
    assert [run.resumed for run in runs] == [False, True, True]
    assert not any(run.warnings for run in runs)
    assert runs[1].steps == whole.steps[:10][-len(runs[1].steps) :] and len(runs[1].steps) < 10
    assert (runs[2].steps[-2:], runs[2].result) == (whole.steps[-2:], whole.result) and len(runs[2].steps) < 5


def test_what_cannot_be_kept_is_named(instrumented):
    killed = train(instrumented(NAMED, "off"), every=1, **OFF)
    assert sorted(line.split("`")[1] for line in killed.warnings)[-2:] == ["noise", "waiting"]
    assert any("`hooks[0]`" in line and "`rate`" in line for line in killed.warnings)
    assert all("DETRAIN_CPYTHON=0" in line for line in killed.warnings)


def test_the_other_setting_is_refused_and_loses_nothing(instrumented):
    whole = reference(instrumented(NAMED, "whole"))
    folder = instrumented(NAMED, "broken")
    train(folder, every=1, stop_at=whole.steps[4])
    refused = train(folder, every=1, **OFF)
    assert refused.status and not refused.steps and "resume with DETRAIN_CPYTHON=1" in refused.stderr
    resumed = train(folder, every=1)
    assert resumed.resumed and not resumed.warnings and len(resumed.steps) < 4
    assert resumed.result == whole.result


def test_no_self_test_runs_while_the_switch_is_off():
    runs = []
    available = switch.after_self_test(lambda: runs.append(1) or True)
    switch.turn(False)
    assert not available() and not runs and not any(module.available() for module in MODULES)
    switch.turn(True)
    assert available() and available() and runs == [1]


def test_a_self_test_that_fails_turns_its_module_off():
    assert not switch.after_self_test(lambda: False)()
    assert not switch.after_self_test(lambda: [][0])()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(sys, "version_info", (3, 15, 0)), (sys.implementation, "name", "pypy"), (sysconfig, "get_config_var", bool)],
    ids=["newer", "other", "free-threaded"],
)
def test_an_unknown_python_is_left_alone(monkeypatch, owner, name, value):
    with monkeypatch.context() as patched:
        patched.setattr(owner, name, value)
        switch.turn(True)
    assert not any(module.available() for module in MODULES)


def test_the_self_tests_pass_on_this_python():
    assert builtin_types.available() and frames.available() and set_tables.available()
    assert calls.available() and calls.can_jump() == jumps.available()
    assert call_counts.available() == (sys.version_info < (3, 12))
    assert cycles.available() == (sys.version_info >= (3, 14))

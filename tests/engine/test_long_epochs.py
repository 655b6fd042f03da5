"""An epoch that had no snapshot at its start, because those before it were short, and that turns out long."""

import pytest
from harness import project, reference, train

# The schedule is made to decline every snapshot after the second epoch, and the waits are cut short.
SCRIPT = """
import itertools, os, random, signal, time
import report
from rewriter.engine import loops, schedule, signals

answers = itertools.chain([True, True], itertools.repeat(False))
schedule.Schedule.wants_parent = lambda *_, ask=answers.__next__: ask()
schedule.Schedule.wants_end = lambda *_: False
loops.Loop.patience = float(os.environ.get("PATIENCE", 0.05))
signals._DEADLINE_SECONDS = float(os.environ.get("DEADLINE", 60))
del answers

w = 0.0
for epoch, size in enumerate([2, 2, 2, 2, 30, 2]):
    shift, n = random.random(), 0
    {loop}
        n += 1
        grad = w - random.random() - shift
        w -= 0.1 * grad
        report.step(w)
        time.sleep(0.01 * (size > 2))
    time.sleep(float(os.environ.get("VALIDATION", 0)) * (epoch == 3))
report.result(w)
"""
LOOPS = ["for _ in random.sample(range(99), size):", "while n < size:"]


@pytest.mark.parametrize("options", [{}, {"DETRAIN_TENSORBOARD": 1}])
@pytest.mark.parametrize("loop", LOOPS)
def test_sigterm_is_saved_at_once_and_only_the_short_epochs_are_done_again(tmp_path, loop, options):
    folder = project(tmp_path, SCRIPT.format(loop=loop))
    whole = reference(folder, every=None)
    first = train(folder, every=None, stop_at=whole.steps[27], how="term")
    assert first.status == -15 and len(first.steps) == 28 and "saved at step 28" in first.stderr, first.stderr
    second = train(folder, every=None, stop_at=whole.steps[32], how="term", **options)
    third = train(folder, every=None, **options)
    assert not second.warnings and not third.warnings, second.stderr + third.stderr
    again = len(second.steps) - 5
    assert f"it will do steps 5 to {4 + again} again" in first.stderr
    assert second.steps == whole.steps[4 : 4 + again] + whole.steps[28:33]
    assert (third.steps, third.result) == (whole.steps[4 : 4 + again] + whole.steps[33:], whole.result)


def test_with_no_safe_point_in_time_it_stores_the_last_snapshot_and_stops(tmp_path):
    script = SCRIPT.format(loop=LOOPS[0]).replace(
        "    time.sleep(float(",
        "    epoch == 3 and 'DEADLINE' in os.environ and signal.raise_signal(15)\n    time.sleep(float(",
    )
    folder = project(tmp_path, script)
    whole = reference(folder, every=None, PATIENCE=99)
    first = train(folder, every=None, PATIENCE=99, DEADLINE=0.3, VALIDATION=100, timeout=60, DETRAIN_RUN="a")
    assert first.status == -15 and "stopping at step 8, where nothing can be saved" in first.stderr, first.stderr
    assert "resumes from step 4" in first.stderr
    second = train(folder, every=None, PATIENCE=99, DETRAIN_RUN="a")
    assert (second.steps, second.result) == (whole.steps[4:], whole.result), second.stderr


def test_sigterm_in_the_first_validation_after_a_long_epoch_loses_no_step(tmp_path):
    script = SCRIPT.format(loop=LOOPS[0]).replace("[True, True], itertools.repeat(False)", "itertools.repeat(True)")
    script = script.replace("del answers", "loops.FEW_SECONDS, schedule._GRACE_SECONDS = 0.2, 1e9\ndel answers")
    script = script.replace(
        "    time.sleep(float(",
        "    epoch == 4 and 'DEADLINE' in os.environ and (signal.raise_signal(15), time.sleep(100))\n"
        "    time.sleep(float(",
    )
    folder = project(tmp_path, script)
    whole = reference(folder, every=None)
    first = train(folder, every=None, DEADLINE=0.3, timeout=60, DETRAIN_RUN="a")
    assert first.status == -15 and "resumes from step 38" in first.stderr, first.stderr
    second = train(folder, every=None, DETRAIN_RUN="a")
    assert (second.steps, second.result) == (whole.steps[38:], whole.result), second.stderr

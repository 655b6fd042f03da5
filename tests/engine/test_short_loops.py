"""Tiny inner loops run with no driver. Their steps must be counted as if they had one, or a resume would be lost."""

import json

import pytest
from harness import project, reference, train

SHAPES = """
import json, os, random
import rewriter.runtime as rt
rt.start(__name__)
from rewriter.engine import schedule
from rewriter.process import Current

schedule.Schedule.wants_parent = lambda *_, answer=bool(os.environ["DRIVEN"]): answer
made, Loop = [], __import__("rewriter.engine.loops", fromlist=["Loop"]).Loop
Loop.__init__ = lambda *args, init=Loop.__init__: made.append(0) or init(*args)

def plain(n):
    while rt.loop_while(n):
        n -= 1
        if n % 2:
            continue

def returning(n):
    while rt.loop_while(True):
        if (n := n - 1) < 0:
            rt.loop_exit()
            return

def raising(n):
    try:
        while rt.loop_while(True):
            n = [*range(n)][-1]
    except IndexError:
        pass

def nesting(n):
    while rt.loop_while(n):
        n -= 1
        if n == 2:
            for _ in rt.loop(range(3)):
                pass
        if n == 1:
            plain(2)

def repeating(n):
    for _ in rt.loop(range(2)):
        left = n
        while rt.loop_while(True):
            if (left := left - 1) < 0:
                rt.loop_exit()
                break

def counting(n):
    for _ in rt.loop(range(n)):
        pass

def episodes():
    for episode in range(60):
        plain(2), counting(2)  # They make the item, and are no steps.
        yield episode

def fetching(n):
    def items():
        for item in range(n):
            plain(2)
            yield item
        raise IndexError

    try:
        for _ in rt.loop(items()):
            pass
    except IndexError:
        pass

steps = []
def note():
    steps.append(Current.process.session.step)

shapes = [plain, returning, raising, nesting, repeating, counting, fetching]
for some in [[shape] for shape in shapes] + [shapes]:
    for episode in rt.loop(episodes()):
        note()
        for _ in range(1 + (len(some) > 1)):
            random.choice(some)(random.randrange(5))
    if some == [plain]:
        entered = len(made)
episode = 0
while rt.loop_while(episode < 60):
    note()
    episode, n = episode + 1, random.randrange(5)
    while rt.loop_while(n):
        n -= 1
        if random.random() < 0.3:
            rt.loop_exit()
            break
note()
print(json.dumps([entered, steps]))
"""
EPISODES = """
import random
import report

w = 0.0
for episode in range(1500):
    done = False
    while not done:
        grad = w - random.random()
        w -= 0.1 * grad
        done = random.random() < 0.3
        report.step(w)
report.result(w)
"""


def test_steps_are_counted_alike_with_and_without_a_driver(tmp_path):
    folder = project(tmp_path, SHAPES, instrument=False)
    runs = [train(folder, every=None, DRIVEN=driven) for driven in ("1", "")]
    assert [run.status for run in runs] == [0, 0], runs[0].stderr + runs[1].stderr
    (many, driven), (few, counted) = (json.loads(run.stdout) for run in runs)
    assert counted == driven
    assert few < many


@pytest.mark.parametrize(("every", "how"), [(None, "term"), (1000, "kill")])
def test_tiny_episodes_resume(tmp_path, every, how):
    folder = project(tmp_path, EPISODES, "--loop=train.py:6", "--loop=train.py:8")
    whole = reference(folder, every=every)
    first = train(folder, every=every, stop_at=whole.steps[3500], how=how)
    second = train(folder, every=every)
    assert first.status < 0 and not second.warnings, second.stderr
    assert 0 < len(second.steps) <= len(whole.steps) - 2000
    assert (second.steps, second.result) == (whole.steps[-len(second.steps) :], whole.result)


TURNS_SLOW = """
import random
import report
from rewriter.engine import loops, schedule

schedule.Schedule.wants_parent = lambda self, step, *_: step < 100
loops._PATIENCE_SECONDS = 0.04  # The signal's step takes longer.
w = 0.0
for episode in range(10):
    left = 40
    LOOP:
        left -= 1
        w -= 0.1 * (w - random.random())
        report.step(w)
report.result(w)
"""


@pytest.mark.parametrize("inner", ["while left", "for _ in range(40)"])
def test_a_short_loop_that_turns_slow_heeds_a_signal_at_once(tmp_path, inner):
    folder = project(tmp_path, TURNS_SLOW.replace("LOOP", inner), "--loop=train.py:9", "--loop=train.py:11")
    whole = reference(folder, every=None)
    first = train(folder, every=None, stop_at=whole.steps[281], how="term")
    second = train(folder, every=None)
    assert len(first.steps) <= 283 and second.resumed and not second.warnings, first.stderr + second.stderr
    assert second.result == whole.result

"""Threads that take turns with the script resume exactly, and those that cannot are named."""

import sys

import pytest
from diagnosing import command as cli
from harness import assert_resumes, project, reference, train

from rewriter.cpython import calls

SHAPES = "fixtures/scripts/threads/shapes.py"


def command(*args):
    return {"command": (sys.executable, "train.py", *args)}


@pytest.mark.parametrize(
    ("shape", "loop"),
    [
        ("target", "epochs"),
        ("subclass", "steps"),
        ("generator", "epochs"),
        ("generator", "steps"),
        ("pipeline", "steps"),
        ("whole-run", "epochs"),
        ("condition", "steps"),
        ("request", "epochs"),
        ("double", "steps"),
    ],
)
def test_resumes_with_the_thread_at_its_last_item_and_at_its_end(tmp_path, shape, loop):
    may_fall_back = not calls.can_jump() and loop == "steps"
    options = {"warns": True, "redo": 2} if may_fall_back else {}
    assert_resumes(tmp_path, SHAPES, (7, 8, 10), how="term", **options, **command(shape, loop))


def test_the_redone_steps_match_and_the_numbers_are_kept(tmp_path):
    _, runs = assert_resumes(tmp_path, SHAPES, (9,), every=3, seeded=True, **command("whole-run", "steps"))
    assert "matched" in runs[1].stderr


SCRIPT = """
import collections, queue, random, threading, time
from concurrent.futures import ThreadPoolExecutor
import report

ready, own = queue.Queue(2), random.Random(0)
{before}
def fill():
    while True:
        {fill}
for _ in range({threads}):
    threading.Thread(target=fill, daemon=True).start()
w = 0.0
for step in range(12):
    grad = w - {take}
    w -= 0.1 * grad
    report.step(w)
report.result(w)
"""


def script(fill="ready.put(own.random())", take="ready.get()", before="", threads=1):
    return SCRIPT.format(fill=fill, take=take, before=before, threads=threads)


OTHERS = {
    "a pool's futures": {
        "before": "pool = ThreadPoolExecutor(2)\ndef draw():\n    time.sleep(0.01)\n    return random.random()",
        "fill": "ready.put(pool.submit(draw))",
        "take": "ready.get().result()",
    },
    "thread-local": {
        "before": "local = threading.local()",
        "fill": "local.count = getattr(local, 'count', 0) + 1; ready.put(local.count)",
    },
    "semaphores": {
        "before": "items, free, full = collections.deque(), threading.Semaphore(2), threading.Semaphore(0)",
        "fill": "free.acquire(); items.append(own.random()); full.release()",
        "take": "[full.acquire(), items.popleft(), free.release()][1]",
    },
    "an operand that waits on the stack": {
        "before": "asked, total = queue.Queue(), [0.0]",
        "fill": "total[0] += asked.get(); ready.put(total[0])",
        "take": "(asked.put(own.random()) or ready.get())",
    },
    "beside a monitor and another RNG": {
        "before": "def watch():\n    while True: time.sleep(0.01)\nthreading.Thread(target=watch, daemon=True).start()",
        "take": "ready.get() * random.random()",
    },
}


@pytest.mark.parametrize("case", OTHERS)
def test_what_else_a_thread_holds(tmp_path, case):
    assert_resumes(tmp_path, script(**OTHERS[case]), (5,), how="term")


@pytest.mark.parametrize(
    ("change", "env", "told"),
    [
        ({"take": "ready.get() * own.random()"}, {}, "both draw from `own`"),
        ({"fill": "ready.put(random.random())", "take": "ready.get() * random.random()"}, {}, "global RNG of random"),
        ({"threads": 2}, {}, "several threads wait at one Queue"),
        ({}, {"DETRAIN_CPYTHON": 0}, "its place cannot be read"),
        (
            {
                "before": "from rewriter.determinism.threads import crew; crew.PATIENCE_SECONDS = 0.1",
                "fill": "time.sleep(0.001) if ready.full() else ready.put(1)",
            },
            {},
            "did not come to wait",
        ),
    ],
)
def test_what_is_not_exact_is_named(tmp_path, change, env, told):
    run = train(project(tmp_path, script(**change)), every=2, **env)
    assert run.status == 0 and run.warnings and all(told in each for each in run.warnings), run.stderr


def test_verify_and_replay_see_the_thread_at_rest(tmp_path):
    folder = project(tmp_path, script(fill="time.sleep(0.002); ready.put(own.random() + random.random())"))
    reference(folder, DETRAIN_KEEP=5)
    replayed = cli(folder, "replay", "--steps=7:", "--print=own.random()", "train.py")
    assert replayed.status == 0 and "matched" in replayed.stderr, replayed.stderr
    verified = cli(folder, "verify", "train.py")
    assert verified.status == 0, verified.stdout


def test_the_self_check_compares_what_the_thread_has_made(tmp_path):
    """The two items in the queue are saved, and so is the one that waits. The fourth is drawn anew."""
    text = script(before="import secrets", fill="ready.put(secrets.randbits(30))")
    folder = project(tmp_path, text.replace("report.step(w)", "report.step(step)"))
    train(folder, every=6, stop_at=reference(folder).steps[10], how="crash")
    (warning,) = train(folder, every=6).warnings
    assert "step 10 differs" in warning and "`w`" in warning

"""Tasks draw from streams of their own, whatever the scheduling, and after a resume."""

import sys

import pytest
from harness import assert_resumes, project, reference, train

SHAPES = "fixtures/scripts/pools/shapes.py"


def command(*args):
    return {"command": (sys.executable, "train.py", *map(str, args))}


@pytest.mark.parametrize("kind", ["threads", "fork"])
def test_resumes_with_results_pending(tmp_path, kind):
    assert_resumes(tmp_path, SHAPES, (3, 7), **command(kind, 3, 2))


def test_numbers_depend_on_neither_workers_nor_chunks(tmp_path):
    folder = project(tmp_path, SHAPES)
    assert reference(folder, "threads", "2", "1").steps == reference(folder, "threads", "4", "3").steps


@pytest.mark.slow
def test_numbers_do_not_depend_on_how_workers_start(tmp_path):
    folder = project(tmp_path, SHAPES)
    ways = [("fork", "3", "1"), ("forkserver", "2", "2"), ("spawn", "2", "3")]
    first, *others = (reference(folder, *way).steps for way in ways)
    assert others == [first, first]


def test_lone_workers_and_tasks_that_seed_themselves_keep_their_numbers(tmp_path):
    assert_resumes(tmp_path, "fixtures/scripts/pools/keeps_numbers.py", (4, 8), seeded=True)


@pytest.mark.slow
def test_torch_in_a_pool_made_inside_the_loop(tmp_path):
    assert_resumes(tmp_path, "fixtures/scripts/pools/with_torch.py", (4,))


SEEDED = """
    import os, sys
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    import report

    np.random.seed(int(sys.argv[1]))
    if sys.argv[2] == "library":
        import asyncio
        asyncio.run(asyncio.to_thread(os.getcwd))
    w = np.zeros(1)
    with ThreadPoolExecutor(2) as pool:
        for step in range(2):
            w -= 0.1 * sum(pool.map(np.random.normal, range(3)))
            report.step(w)
    report.result(w)
"""


def test_the_scripts_seed_counts_and_a_librarys_tasks_do_not(tmp_path):
    folder = project(tmp_path, SEEDED)
    alone = reference(folder, "1", "alone").steps
    assert reference(folder, "1", "library").steps == alone
    assert reference(folder, "2", "alone").steps != alone


def test_a_task_that_never_ends_is_warned_of(tmp_path):
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import report
        from rewriter.determinism.pools import waiting

        waiting.PATIENCE_SECONDS = 0.05
        stop, w = threading.Event(), np.zeros(1)
        watcher = ThreadPoolExecutor(2).submit(stop.wait)
        for step in range(3):
            w -= 0.1 * np.random.rand()
            report.step(w)
        stop.set()
    """
    run = train(project(tmp_path, script), every=1)
    assert run.status == 0
    assert len(run.warnings) == 1
    assert "[pool]" in run.warnings[0]


DRAWS_AHEAD = """
    import time
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    import report

    {set_up}

    def draw(seconds):
        time.sleep(seconds)
        return {draw}

    pool, w = ThreadPoolExecutor(1), np.zeros(1)
    ahead = pool.submit(draw, 0.7)  # It is still running when a resume comes to the loop.
    for step in range(8):
        w -= 0.1 * ahead.result()
        ahead = pool.submit(draw, 0)
        report.step(w)
    report.result(w)
"""


@pytest.mark.parametrize(
    ("set_up", "draw"),
    [
        ("", "np.random.rand()"),  # The task is the first to load `np.random`.
        ("rng = np.random.default_rng(0)", "rng.random()"),
        ("rows = list(range(20))", "rows.pop()"),
        ("counts = np.zeros(2000)", "np.add(counts, 1, out=counts).sum()"),
    ],
)
def test_a_task_from_set_up_ends_before_the_state_is_restored(tmp_path, set_up, draw):
    assert_resumes(tmp_path, DRAWS_AHEAD.format(set_up=set_up, draw=draw), (5,))


def test_a_checkpoint_has_the_rng_that_a_pending_task_is_the_first_to_load(tmp_path):
    script = """
        import time
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import report

        def draw(step):
            time.sleep(0.3 * (step == 3))
            return np.random.rand() if step >= 3 else 1.0

        pool, w = ThreadPoolExecutor(1), np.zeros(1)
        ahead = pool.submit(draw, -1)
        for step in range(8):
            w -= 0.1 * ahead.result()
            ahead = pool.submit(draw, step)
            report.step(w)
        report.result(w)
    """
    assert_resumes(tmp_path, script, (4,), every=4, how="term")

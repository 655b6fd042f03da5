import pytest
from harness import assert_resumes, project, train

SCRIPT = """
import multiprocessing as mp, random
from multiprocessing import shared_memory
import report
def serve(requests, replies):
    total = 0
    while True:
        total += requests.get()
        if replies:
            replies.put(total)
def answer(end):
    while True:
        end.send(end.recv())
def start(*work):
    mp.Process(target=work[0], args=work[1:], daemon=True).start()
mp.set_start_method("fork")
{before}
w, lr = 0.0, 0.1
for epoch in range(3):
    for step in range(4):
        grad = w - random.random()
        w -= lr * grad
        {inside}
        report.step(w)
{after}
"""


def script(before, inside, after="report.result(w)"):
    return SCRIPT.format(before=before, inside=inside, after=after)


@pytest.mark.parametrize("how", ["kill", "term-all"])
def test_what_a_manager_or_shared_memory_holds_is_saved(tmp_path, how):
    before = """
manager = mp.Manager()
counts, seen, best, notes = manager.dict(), manager.list(), manager.Value("d", 0), manager.Namespace(step=0)
counts["inner"], late, warm = manager.list(), None, mp.Event()
block = shared_memory.SharedMemory(create=True, size=8)
block.unlink()
def add():
    global late
    counts[step] = counts.get(step, 0) + 1
    counts["inner"].append(w)
    seen.append(w)
    best.value, notes.step, block.buf[step] = best.value + w, notes.step + 1, block.buf[step] + 1
    if late is None:
        late = manager.Array("d", [0, 0])
        warm.set()
    late[1] += w
    parts = counts[step], *counts["inner"], *seen, best.value, notes.step, *block.buf, *late, warm.is_set()
    return sum(parts)
"""
    assert_resumes(tmp_path, script(before, "w += 1e-3 * add()"), (3, 7), how=how)


@pytest.mark.parametrize(
    ("before", "inside", "named"),
    [
        ("a, b = mp.Queue(), mp.Queue(); start(serve, a, b)", "a.put(1); b.get()", "b"),
        ("a, b = mp.Pipe(); start(answer, b)", "a.send(1); a.recv()", "a"),
        ("waiting = mp.Queue()", "waiting.put(w)", "waiting"),
        ("waiting = mp.Manager().Queue()", "waiting.put(w)", "waiting"),
    ],
)
def test_state_in_another_process_or_on_its_way_there_is_named(tmp_path, before, inside, named):
    run = train(project(tmp_path, script(before, inside)), every=6)
    assert [line for line in run.warnings if f"`{named}` at train.py" in line and "[unsaved]" in line], run.stderr


def test_queues_and_managers_that_hold_nothing_raise_no_warning(tmp_path):
    before = "idle, used, lock = mp.Queue(), mp.SimpleQueue(), mp.Lock()\nwith mp.Manager() as gone: old = gone.dict()"
    assert_resumes(tmp_path, script(before, "used.put(w); w = used.get()"), (7,))


def test_a_worker_that_only_takes_output_raises_no_warning(tmp_path):
    inside = "lines.put(w)\n        while lines.qsize(): pass"
    assert_resumes(tmp_path, script("lines = mp.Queue(); start(serve, lines, None)", inside), (7,))

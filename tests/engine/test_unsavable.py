"""What cannot be saved is named once; what need not be is passed over; and users can teach us or overrule us."""

import pytest
from harness import assert_resumes, project, reference, train

SCRIPT = """
import hashlib, logging, os, queue, random, sqlite3, threading, time
import report
{before}
w, lr = 0.0, 0.1
for epoch in range(3):
    for step in range(5):
        grad = w - random.random()
        w -= lr * grad
        {inside}
        report.step(w)
    {between}
report.result(w)
"""


def script(before="", inside="pass", between="pass"):
    return SCRIPT.format(before=before, inside=inside, between=between)


@pytest.mark.parametrize(
    ("before", "inside", "named"),
    [
        ("total = hashlib.sha256()", "total.update(b'x')", "`total` at train.py:"),
        ("box = {'db': sqlite3.connect(':memory:')}", "pass", "`box['db']` at train.py:"),
        ("late = None", "late = late or hashlib.md5()", "`late` at train.py:"),
        ("kept = [hashlib.md5()]", "alias = kept[0]; alias.update(b'x')", "`kept[0]` at train.py:"),
        ("import functools; noise = functools.cache(lambda: random.random())", "noise()", "`noise` at train.py:"),
        ("files = os.scandir('/')", "next(files, None)", "`files` at train.py:"),
    ],
)
def test_state_that_cannot_be_saved_is_named_once_at_the_first_checkpoint(tmp_path, before, inside, named):
    folder = project(tmp_path, script(before, inside))
    (warning,) = train(folder, every=2).warnings
    assert named in warning
    line = int(warning.partition(named)[2].split()[0])
    assert named.split("`")[1].split("[")[0] in (folder / "train.py").read_text().splitlines()[line - 1]
    strict = train(folder, every=2, DETRAIN_STRICT=1)
    assert (strict.status, len(strict.steps)) == (2, 2)


def test_a_queue_that_an_unknown_thread_fills_is_named(tmp_path):
    before = "q = queue.Queue(2)\n"
    before += "threading.Thread(target=list, args=[map(q.put, range(99))], daemon=True).start()"
    run = train(project(tmp_path, script(before, "q.get(); time.sleep(0.01)")))
    assert "`q` at train.py" in run.warnings[0]


def test_handles_and_leftovers_raise_no_warning(tmp_path):
    before = "log, lock, began = logging.getLogger('train'), threading.Lock(), time.time()"
    inside = "check = hashlib.sha256(); check.update(b'x'); w += len(check.hexdigest()) * 1e-3"
    between = "with open('epochs.txt', 'a') as file: print(epoch, file=file)"
    assert_resumes(tmp_path, script(before, inside, between), (8, 13))


def test_a_warning_can_be_silenced_by_its_name(tmp_path):
    assert not train(project(tmp_path, script("total = hashlib.sha256()")), DETRAIN_SILENCE="unsaved").warnings


LEDGER = """
class Ledger:
    def __init__(self):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table t (x)")
    def add(self, *values):
        self.db.executemany("insert into t values (?)", [(value,) for value in values])
    def rows(self):
        return [row[0] for row in self.db.execute("select x from t")]
    def fill(self, rows):
        self.db.execute("delete from t")
        self.add(*rows)
"""


@pytest.mark.parametrize(
    "taught",
    [
        "    state_dict, load_state_dict = rows, fill",
        "import rewriter.runtime\nrewriter.runtime.register(Ledger, Ledger.rows, Ledger.fill, make=Ledger)",
    ],
    ids=["state_dict", "register"],
)
def test_an_object_that_we_cannot_see_into_is_saved_by_its_own_methods(tmp_path, taught):
    between = "ledger = Ledger()" if "register" in taught else "pass"
    source = script(f"{LEDGER}{taught}\nledger = Ledger()", "ledger.add(w); w += 0.01 * sum(ledger.rows())", between)
    assert_resumes(tmp_path, source, (8,))


@pytest.mark.parametrize("what", ["'total', 'seen'", "total, seen"])
def test_an_excluded_variable_is_neither_saved_nor_named(tmp_path, what):
    before = f"total, seen = hashlib.sha256(), []\nimport rewriter.runtime\nrewriter.runtime.exclude({what})"
    _, runs = assert_resumes(
        tmp_path, script(before, "seen.append(w)") + "print('seen', len(seen))\n", (8,), how="term"
    )
    assert "seen 7" in runs[-1].stdout


def test_a_link_that_cannot_be_written_back_falls_back_on_its_parent(tmp_path):
    before = """
class Touchy:
    count = 0
def load(obj, count):
    assert count % 5 == 0
    obj.count = count
import rewriter.runtime
rewriter.runtime.register(Touchy, lambda obj: obj.count, load)
touchy = Touchy()
"""
    _, runs = assert_resumes(tmp_path, script(before, "touchy.count += 1"), (8,), how="term", redo=3, warns=True)
    assert "falling back" in runs[-1].warnings[0]
    assert len(runs[-1].steps) == 10


def test_a_failure_to_save_never_ends_the_training(tmp_path):
    before = "class Broken: pass\nimport rewriter.runtime\n"
    before += "rewriter.runtime.register(Broken, lambda _: 1 / (w == 0), print)\nw = 0\nbroken = Broken()"
    run = train(project(tmp_path, script(before)))
    assert (run.status, len(run.steps)) == (0, 15)
    assert "ZeroDivisionError" in run.warnings[0]


@pytest.mark.parametrize("pointer", ["extras['warm']", "[extras['warm']]", "(extras['warm'], [])", "{extras['warm']}"])
def test_a_pointer_to_what_the_resumed_set_up_lacks_is_warned_of(tmp_path, pointer):
    script = f"""
        import os
        import numpy as np
        import report

        class Table:
            pass

        extras = dict(warm=Table()) if not os.environ.get("SLURM_RESTART_COUNT") else dict()
        w, chosen = np.zeros(1), None
        for step in range(6):
            w -= 0.1 * np.random.rand()
            if step == 1:
                chosen = {pointer}
            report.step(w)
        report.result(w)
    """
    folder = project(tmp_path, script)
    steps = reference(folder).steps
    train(folder, every=1, stop_at=steps[3], how="term")
    resumed = train(folder, every=1, SLURM_RESTART_COUNT=1)
    (warning,) = resumed.warnings
    assert resumed.resumed and "`extras.warm`, which set-up no longer makes" in warning and "[unsaved]" in warning

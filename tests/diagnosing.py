"""Run our commands as a user would, on scripts in a folder."""

import sys
import textwrap

import harness

CLI = (sys.executable, "-m", "rewriter")
RUN = (*CLI, "run", "train.py")
NUMPY = "fixtures/scripts/diagnose/numpy_sgd.py"
TORCH = "fixtures/scripts/diagnose/torch_net.py"
TENSORFLOW = "fixtures/scripts/diagnose/tf_steps.py"

# Training in plain Python, which starts in a fraction of the time that NumPy takes.
LOOP = """
import random
import report
w, lr = random.random(), 0.1
for step in range(8):
    grad = w - random.random()
    w -= lr * grad
    report.step(w)
report.result(w)
"""


def plain(folder, script):
    return harness.project(folder, script, instrument=False)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def command(folder, *args, **options):
    return harness.train(folder, *args, command=CLI, **options)


def line_of(path, text):
    (number,) = [number for number, line in enumerate(path.read_text().splitlines(), 1) if text in line]
    return number


def contents(folder):
    """Return all that can be seen of every file and folder below this one."""
    found = {}
    for path in sorted(folder.rglob("*")):
        if "__pycache__" not in path.parts:
            status = path.lstat()
            is_file = path.is_file() and not path.is_symlink()
            seen = (path.read_bytes(), status.st_mtime_ns) if is_file else path.is_symlink() and path.readlink()
            found[str(path.relative_to(folder))] = (status.st_mode, seen)
    return found


def assert_refused(outcome, words):
    assert outcome.status == 2, outcome.stderr
    last = outcome.stderr.splitlines()[-1]
    assert last.startswith("detrain-rewrite: error: ") and words in last, outcome.stderr

import json
import os
import signal
import sys

import harness
import pytest
from diagnosing import CLI, LOOP, RUN, assert_refused, command, contents, line_of, plain, write

SEEN = """\"\"\"A docstring.\"\"\"
from __future__ import annotations
import json, sys
main = sys.modules["__main__"]
print(json.dumps({
    "argv": sys.argv, "path": sys.path, "name": __name__, "file": __file__, "doc": __doc__, "package": __package__,
    "spec": __spec__ and __spec__.name, "cached": __cached__, "loader": type(__loader__).__name__,
    "is main": vars(main) is globals(), "names": sorted(name for name in globals() if name != "_detrain"),
}))
"""


def without_ours(stderr):
    return [line for line in stderr.splitlines() if not line.startswith(("detrain: ", "warning: an imported module"))]


def assert_continues(whole, killed, resumed):
    assert killed.status == -signal.SIGKILL
    assert resumed.status == 0 and resumed.resumed and not resumed.warnings, resumed.stderr
    assert resumed.steps == whole.steps[-len(resumed.steps) :] != whole.steps
    assert resumed.result == whole.result


@pytest.mark.parametrize("words", [["app/train.py"], ["link.py"], ["-m", "app.train"], ["-m", "app"], ["app"]])
def test_the_script_sees_what_it_sees_under_python(tmp_path, words):
    write(tmp_path, {"app/__init__.py": "", "app/train.py": SEEN + LOOP, "app/__main__.py": SEEN + LOOP})
    (tmp_path / "link.py").symlink_to("app/train.py")
    words = [*words, "--seed", "x y", "-m", "--", "-h"]
    theirs, ours = harness.train(tmp_path, *words, command=[sys.executable]), command(tmp_path, "run", *words)
    assert ours.stderr.startswith("detrain: new run") and not ours.warnings
    assert json.loads(ours.stdout.splitlines()[0]) == json.loads(theirs.stdout.splitlines()[0])


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(7)",
        "sys.exit('a message')",
        "raise KeyboardInterrupt",
        "raise ValueError('outer') from KeyError('inner')",
        "import broken",
        "open('no/such/file', 'w')",
        "sys.excepthook = lambda *error: traceback.print_exception(*error); 1 / 0",
    ],
)
def test_it_fails_as_it_does_under_python(tmp_path, ending):
    engine = f"""\
        import sys, traceback
        def batches():
            yield from (1.0, 2.0)
            {ending}
        def train(w, lr):
            for grad in batches():
                w -= lr * grad
        """
    script = "import engine\nfor epoch in range(2):\n    engine.train(1.0, 0.1)\n"
    write(tmp_path, {"train.py": script, "engine.py": engine, "broken.py": "def ("})
    theirs, ours = harness.train(tmp_path), harness.train(tmp_path, command=RUN)
    assert ours.status == theirs.status != 0
    assert without_ours(ours.stderr) == theirs.stderr.splitlines()


def test_it_resumes_across_modules_and_touches_no_file(tmp_path):
    engine = """\
        import random, report
        def epoch(w, lr):
            for _ in range(4):
                grad = w - random.random()
                w -= lr * grad
                report.step(w)
            return w
        """
    script = "import engine, report\nw = 0.0\nfor n in range(3):\n    w = engine.epoch(w, 0.1)\nreport.result(w)\n"
    folder = write(tmp_path / "project", {"train.py": script, "engine.py": engine})
    before, options = contents(folder), {"command": RUN, "every": 1, "CKPT_DIR": tmp_path / "runs"}
    whole = harness.reference(folder, PYTHONDONTWRITEBYTECODE=None, **options)
    killed = harness.train(folder, stop_at=whole.steps[7], **options)
    resumed = harness.train(folder, **options)
    assert_continues(whole, killed, resumed)
    assert len(resumed.steps) <= 6, "it went back to the start of the epoch"
    assert contents(folder) == before
    assert "detrain" not in harness.train(folder).stderr, "rewritten code was left in a cache"


def test_it_shares_runs_with_the_instrumented_form(tmp_path):
    folder = plain(tmp_path, LOOP)
    whole = harness.reference(folder, command=RUN, every=1)
    killed = harness.train(folder, command=RUN, every=1, stop_at=whole.steps[3])
    harness.project(folder, LOOP)
    again = harness.train(folder, every=1, stop_at=whole.steps[6])
    assert again.resumed and again.steps == whole.steps[7 - len(again.steps) : 7]
    assert command(folder, "restore").status == 0
    assert_continues(whole, killed, harness.train(folder, command=RUN, every=1))


def test_an_instrumented_script_keeps_its_seed_unless_one_is_given(tmp_path):
    folder = harness.project(tmp_path, LOOP, "--seed", "7")
    assert harness.train(folder, command=RUN).result == harness.train(folder).result
    assert "seed 9," in command(folder, "run", "--seed", "9", "train.py").stderr


def test_sigterm_saves_and_ends_the_command_by_that_signal(tmp_path):
    folder = plain(tmp_path, LOOP)
    whole = harness.reference(folder, command=RUN, every=None)
    stopped = harness.train(folder, command=RUN, every=None, stop_at=whole.steps[2], how="term")
    assert stopped.status == -signal.SIGTERM
    assert harness.train(folder, command=RUN, every=None).steps == whole.steps[3:]


def test_a_shell_script_is_reached_and_the_users_sitecustomize_still_runs(tmp_path):
    files = {
        "train.py": "import builtins, sitecustomize\nassert builtins.customised and sitecustomize.MINE\n" + LOOP,
        "prepare.py": "print('prepared', '_detrain' in globals())\n",
        "site/sitecustomize.py": "import builtins\nbuiltins.customised = MINE = True\n",
        "job.sh": f"set -e\n'{sys.executable}' prepare.py\nexec '{sys.executable}' train.py\n",
    }
    path = os.pathsep.join([str(tmp_path / "site"), harness.environment()["PYTHONPATH"]])
    options = {"command": (*CLI, "run", "--", "sh", "job.sh"), "every": 1, "PYTHONPATH": path}
    whole = harness.reference(write(tmp_path, files), **options)
    assert "prepared False" in whole.stdout and "prepare.py runs as it is" in whole.stderr
    killed = harness.train(tmp_path, stop_at=whole.steps[4], **options)
    assert_continues(whole, killed, harness.train(tmp_path, **options))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_import_the_rewritten_script(tmp_path, method):
    script = f"""\
        import multiprocessing, random, sys, report
        def draw(results):
            results.put((random.random(), __name__, __spec__, __file__ in sys.path, "_detrain" in globals()))
        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            results = context.SimpleQueue()
            context.Process(target=draw, args=(results,)).start()
            w, *seen = results.get()
            assert seen == ["__mp_main__", None, False, True], seen
            for grad in (1.0, 2.0):
                w -= 0.1 * grad
                report.step(w)
            report.result(w)
        """
    folder = plain(tmp_path, script)
    assert harness.reference(folder, command=RUN).result == harness.reference(folder, command=RUN).result


def test_a_module_that_is_edited_before_its_import_is_read_afresh(tmp_path):
    engine = "import report\ndef train(w, lr):\n    for grad in range(4):\n        w -= lr * grad\n"
    script = """\
        import pathlib
        path = pathlib.Path("engine.py")
        path.write_text("print(len([]))\\n" + path.read_text())
        import engine
        engine.train(1.0, 0.1)
        """
    outcome = harness.train(write(tmp_path, {"train.py": script, "engine.py": engine}), command=RUN, every=1)
    assert outcome.status == 0, outcome.stderr
    assert list(tmp_path.glob(".detrain/runs/*/checkpoints/*.json"))


def test_a_loop_can_be_named_or_left_alone(tmp_path):
    script = LOOP.replace("w -= lr * grad", "w = min(w, 2) + random.random()")
    folder = plain(tmp_path, script)
    assert_refused(command(folder, "run", "train.py"), "--seed-only")
    assert not (folder / ".detrain").exists()
    seeded = command(folder, "run", "--seed-only", "train.py")
    assert not list(folder.glob(".detrain/runs/*/checkpoints/*"))
    place = f"train.py:{line_of(folder / 'train.py', 'for step')}"
    assert command(folder, "run", "--loop", place, "--", sys.executable, "train.py").result == seeded.result
    assert list(folder.glob(".detrain/runs/*/checkpoints/*"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no script is named"),
        (["missing.py"], "missing.py"),
        (["broken.py"], "broken.py"),
        (["-m", "missing.module"], "there is no module"),
        (["sh", "job.sh"], "put `--` before it"),
        (["--", "./no-such-program"], "there is no program"),
        (["--every", "soon", "train.py"], "is not an interval"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, words, message):
    outcome = command(write(tmp_path, {"train.py": LOOP, "broken.py": "def ("}), "run", *words, every=None)
    assert_refused(outcome, message)
    assert len(outcome.stderr.splitlines()) == 1

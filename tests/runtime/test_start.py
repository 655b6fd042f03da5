"""Seeding, and what the inserted calls do where no run is open."""

import sys

import pytest
from harness import PYTHON, assert_resumes, project, reference, train

DRAWS = """
import multiprocessing, os, random, secrets, sys, tempfile, uuid
import numpy as np
import report

def draw(results=None):
    random.seed()
    drawn = [random.random(), random.Random().random(), np.random.default_rng().random()]
    drawn.append(np.random.RandomState().rand())
    return results.put(drawn) if results else drawn

if __name__ == "__main__":
    drawn = [np.random.rand(), *draw(), *draw()]
    for method in ("fork", "fork", "spawn", "forkserver", "forkserver"):
        context = multiprocessing.get_context(method)
        results = context.Queue()
        context.Process(target=draw, args=(results,)).start()
        drawn += results.get()
    assert len(set(drawn)) == len(drawn), "two streams are the same"
    report.result(drawn, list({"a", "b", "c", "d", "e", "f"}))
    print("unique", os.urandom(8).hex(), secrets.token_hex(), uuid.uuid4(), tempfile.mktemp())
"""

TRAINING = """
import random, sys
import report

def main():
    w, lr = 0.0, 0.1
    for step in range(12):
        grad = w - random.random()
        w -= lr * grad
        report.step(w)
    report.result(w)

if __name__ == "__main__":
    main()
    assert not {"numpy", "torch", "libcst", "rich"} & sys.modules.keys()
"""


def test_every_generator_gets_a_repeatable_stream_of_its_own_and_secrets_stay_random(tmp_path):
    folder = project(tmp_path, DRAWS, "--seed-only")
    first, second = reference(folder), reference(folder)
    assert first.result == second.result != reference(folder, DETRAIN_SEED=1).result
    unique = [set(run.stdout.partition("unique")[2].split()) for run in (first, second)]
    assert len(unique[0] - unique[1]) == 4


def test_a_run_opens_with_one_line_and_imports_no_library(tmp_path):
    run = reference(project(tmp_path, TRAINING, "--seed", "7"))
    (line,) = run.stderr.splitlines()
    assert line.startswith("detrain: new run, seed 7, saving to .detrain/runs/")
    assert "detrain" not in run.stdout


def test_a_module_that_is_run_with_dash_m_resumes(tmp_path):
    assert_resumes(tmp_path, TRAINING, (7,), command=(sys.executable, "-m", "train"))


@pytest.mark.parametrize("disabled", [False, True])
def test_without_a_start_the_calls_pass_through(tmp_path, disabled):
    folder = project(tmp_path, TRAINING)
    command = PYTHON if disabled else (sys.executable, "-c", "import train; train.main(); train.main()")
    run = train(folder, command=command, DETRAIN_DISABLE=int(disabled))
    assert run.status == 0
    assert len(run.steps) >= 12
    assert run.stderr.count("is not being saved") == len(run.stderr.splitlines()) == (0 if disabled else 1)
    assert not (folder / ".detrain" / "runs").exists()


def test_a_name_switches_us_on_in_a_script_that_a_launcher_imports(tmp_path):
    command = (sys.executable, "-c", "import train; train.main()")
    assert_resumes(tmp_path, TRAINING, (7,), command=command, DETRAIN_RUN="job", PYTHONHASHSEED=0)
    assert "PYTHONHASHSEED" in train(tmp_path / "whole", command=command, DETRAIN_RUN="job").warnings[0]


def test_a_timed_interval_saves(tmp_path):
    slow = TRAINING.replace("report.step(w)", "report.step(w); __import__('time').sleep(0.05)")
    assert_resumes(tmp_path, slow, (11,), every="0.05s", redo=9)


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_run_that_saves_nothing_says_so_before_it_trains(tmp_path, in_memory):
    folder = project(tmp_path, TRAINING, "--seed-only", instrument=not in_memory)
    (folder / "pyproject.toml").unlink()
    command = (sys.executable, *(("-m", "rewriter", "run", "--seed-only") if in_memory else ()), "train.py")
    run = reference(folder, command=command, warns=True)
    assert "saving to" not in run.stderr and [line[-11:] for line in run.warnings] == ["[not-saved]"]
    strict = train(folder, command=command, DETRAIN_STRICT=1)
    assert (strict.status, strict.steps) == (2, [])


def test_a_script_that_reaches_no_wrapped_loop_says_so(tmp_path):
    folder = project(tmp_path, TRAINING.replace("    main()", "    sys.argv[1:] or main()"))
    run = train(folder, "evaluate", DETRAIN_STRICT=1)
    assert run.status == 0 and "reached none of its wrapped loops" in run.stderr

"""An edited script that resumes by itself ends as the edited script would have, had it run from the start."""

import json

import pytest
from harness import environment, project, runs, train
from launchers import ENGINES, ranks

from rewriter import store

SCRIPT = """
import numpy as np
import report

def batches(rng):
    served = 0
    while True:
        for size in (1, 2, 3):
            served += size
            yield rng.normal(size=size).sum() + served

def rare(w):
    w *= 0.5

def validate(w):
    return w.sum()

def main():
    w, low, high = np.zeros(2), 0.0, 0.0
    def widen():
        nonlocal low, high
        low, high = low - 1, high + 2
    stream = batches(np.random.default_rng(0))
    for epoch in range(3):
        scale = lambda x: x * (epoch + 1)
        for step in range(5):
            grad = w - scale(next(stream))
            w -= 0.1 * grad
            widen()
            if (epoch, step) == (0, 1):
                rare(w)
            print("step", step)
            report.step(w, low, high)
        if epoch == 2:
            w += validate(w)
    report.result(w, low, high)

main()
"""
EDITS = [
    ('print("step", step)', 'print(f"epoch {epoch}, step {step}: {w.mean():.3f}")'),
    ("            served += size\n", "            served += size\n            print('served', served)\n"),
    ("    report.result(w, low, high)", "    extra = [w[i] for i in range(2)]\n    report.result(extra, low, high)"),
    ("return w.sum()", "total = w.max()\n    return total"),
    ("import report\n", "import report\nimport yaml\nLIMITS = [1, 2]\n"),
]


def edit(folder, *pairs):
    text = (folder / "train.py").read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    (folder / "train.py").write_text(text)
    return folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(edit(project(tmp_path_factory.mktemp("whole"), SCRIPT), *EDITS))


@pytest.fixture
def stopped(tmp_path, whole):
    assert train(project(tmp_path, SCRIPT), stop_at=whole.steps[6], how="term").status == -15
    return tmp_path


def test_harmless_edits_resume_one_after_another(stopped, whole):
    first = train(edit(stopped, *EDITS[:3]), stop_at=whole.steps[8], how="term")
    second = train(edit(stopped, *EDITS[3:]))
    assert (first.steps + second.steps, second.result) == (whole.steps[7:], whole.result)
    assert not first.warnings + second.warnings
    assert "the edits to train.py cannot have changed the steps so far" in second.stderr


def test_what_only_the_skipped_steps_called_still_counts(stopped, whole):
    assert train(edit(stopped, EDITS[0]), stop_at=whole.steps[8], how="term").resumed
    run = train(edit(stopped, ("w *= 0.5", "w *= 0.25")))
    assert len(run.steps) == 15 and "the code of train.py changed" in run.stderr


def test_a_record_with_only_whole_digests_resumes_as_it_did(stopped, whole):
    run = store.open_run(runs(stopped)[0])
    run.update(identity={key: value for key, value in run.record["identity"].items() if key != "executed"})
    assert not train(edit(stopped, EDITS[0])).resumed
    assert train(edit(stopped, EDITS[0][::-1]), stop_at=whole.steps[8], how="term").resumed
    # Nothing says what its first steps called, so whatever they might have counts.
    assert not train(edit(stopped, ("w *= 0.5", "w *= 0.25"))).resumed
    assert train(edit(stopped, ("w *= 0.25", "w *= 0.5"), EDITS[0], EDITS[2])).steps[0] == whole.steps[9]


def test_a_large_project_is_analysed_only_after_a_signals_save(tmp_path, whole):
    spying = """import os
from rewriter.identity.edits import code
def describe(*args, original=code.Code._describe):
    print("@saved", any(name.endswith(".safetensors") for _, _, names in os.walk(".detrain") for name in names))
    __import__("sys").stdout.flush()
    return original(*args)
code.Code._describe = describe
"""
    folder = project(tmp_path, spying + SCRIPT + "#" * 300_000)
    run = train(folder, every=None, stop_at=whole.steps[6], how="term")
    assert run.stdout.count("@saved") == run.stdout.count("@saved True") == 1
    assert train(edit(folder, EDITS[0])).steps == whole.steps[7:]


@pytest.mark.parametrize(("seeding", "resumes"), [("random.seed(1)", True), ("", False)])
def test_an_import_that_draws_counts_unless_the_script_seeds_afterwards(tmp_path, seeding, resumes):
    (tmp_path / "seaborn.py").write_text("import random\nrandom.random()\n")
    script = f"""
        import os, random, numpy as np, report
        {seeding}
        w = np.zeros(2)
        for step in range(6):
            grad = w - random.random()
            w -= 0.1 * grad
            report.step(w, os._exit(9) if step == 5 and "DETRAIN_TEST_STOP" in os.environ else 0)
        report.result(w, random.random())
    """
    adding, path = ("import os,", "import seaborn, os,"), f"{tmp_path}:{environment()['PYTHONPATH']}"
    whole = train(edit(project(tmp_path / "whole", script), adding), PYTHONPATH=path)
    train(project(tmp_path / "broken", script), every=2, DETRAIN_TEST_STOP=1)
    run = train(edit(tmp_path / "broken", adding), PYTHONPATH=path)
    assert (len(run.steps) < 6, run.result, run.warnings) == (resumes, whole.result, [])


def test_the_record_holds_no_source(stopped):
    executed = json.loads((runs(stopped)[0] / "run.json").read_text())["record"]["identity"]["executed"]
    assert executed["ran"] == [f"train.py:{name}" for name in ("batches", "main", "main.widen", "rare")]
    assert list(executed["stack"]) == ["train.py:", "train.py:main"]
    assert [len(digest) for digest in executed["digests"].values()] == [16]


@pytest.mark.parametrize(
    "training",
    [
        "for step in range(9):\n        {update}\n        if step == 6:\n            break\n    return w[7]",
        "step = 0\n    while True:\n        {update}\n        step += 1\n        if step == 7:\n            break\n"
        "    return w[7]",
        "for step in range(7):\n        {update}\n    return w[7]",
    ],
)
def test_a_crash_on_the_first_line_after_training_is_mended(tmp_path, training):
    update = "grad = w - np.random.randn(2); w -= 0.1 * grad; report.step(w)"
    script = f"import numpy as np\nimport report\ndef main(w):\n    {training}\nreport.result(main(np.zeros(2)))\n"
    folder = project(tmp_path / "broken", script.format(update=update))
    assert train(folder, every=None).status == 1
    mended = train(edit(folder, ("w[7]", "w[0]")), every=None)
    whole = train(project(tmp_path / "whole", script.format(update=update).replace("w[7]", "w[0]")))
    assert mended.resumed and len(mended.steps) <= 1
    assert mended.result == whole.result


def test_several_ranks_resume_after_an_edit_below_the_loop(tmp_path):
    def make(name):
        return project(tmp_path / name, f"{ENGINES}/plain", "--loop", f"{tmp_path / name / 'train.py'}:26")

    whole, folder = train(make("whole"), command=ranks(2)), make("broken")
    first = train(folder, command=ranks(2), FAULT="1 7 SIGTERM")
    with (folder / "train.py").open("a") as script:
        script.write("open('evaluated', 'w').close()\n")
    second = train(folder, command=ranks(2))
    assert second.resumed and (folder / "evaluated").exists()
    assert (first.steps + second.steps, second.result) == (whole.steps, whole.result)

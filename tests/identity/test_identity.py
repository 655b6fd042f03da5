"""Which run is this? Every test stops a run after step 7 by SIGTERM, changes something, and starts it again."""

import json
import re

import numpy as np
import pytest
from harness import project, runs, train

SCRIPT = """
import json, os, sys
import numpy as np
import report
from tuning import DECAY

epochs = int(sys.argv[1]) if sys.argv[1:] else 3
lr = json.load(open("config.json"))["lr"] * float(os.environ.get("BOOST", 1))
job = os.environ.get("SLURM_JOB_ID")
data = np.load("data.npy")
losses = np.empty(500)
w = np.zeros(2)
for epoch in range(epochs):
    for x in np.random.permutation(data):
        grad = w - x
        w -= lr * grad
        report.step(w)
    lr *= DECAY
report.result(w)
"""


def save_data(folder, scale=1):
    np.save(folder / "data.npy", scale * np.arange(1.0, 11).reshape(5, 2))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def make(folder, script=SCRIPT):
    folder.mkdir(exist_ok=True)
    (folder / "tuning.py").write_text("DECAY = 0.5\n")
    (folder / "config.json").write_text('{"lr": 0.1}')
    save_data(folder)
    return project(folder, script)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(make(tmp_path_factory.mktemp("whole")))


@pytest.fixture
def stopped(tmp_path, whole):
    assert train(make(tmp_path), stop_at=whole.steps[6], how="term", SLURM_JOB_ID=1).status == -15
    return tmp_path


CHANGES = {
    "the arguments changed": lambda folder: {"args": ["4"]},
    "the seed changed from 42 to 1": lambda folder: {"DETRAIN_SEED": 1},
    "the variable BOOST changed": lambda folder: {"BOOST": 2},
    "the job array's index changed": lambda folder: {"SLURM_ARRAY_TASK_ID": 3},
    "the code of train.py changed": lambda folder: edit(folder / "train.py", "w - x", "w + x"),
    "the code of tuning.py changed": lambda folder: edit(folder / "tuning.py", "0.5", "0.6"),
    "config.json changed": lambda folder: edit(folder / "config.json", "0.1", "0.2"),
    "the contents of `data` changed": lambda folder: save_data(folder, 2),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_change_starts_a_new_run_and_keeps_the_old(stopped, message):
    old = runs(stopped)
    options = CHANGES[message](stopped) or {}
    run = train(stopped, *options.pop("args", ()), **options)
    assert run.status == 0
    assert len(run.steps) >= 15
    assert message in run.stderr
    assert "DETRAIN_RESUME=" in run.stderr
    assert len(runs(stopped)) == 2
    assert list((old[0] / "checkpoints").iterdir())


def test_comments_layout_and_the_job_id_do_not_count(stopped, whole):
    edit(stopped / "train.py", "w = np.zeros(2)", "# The weights.\n\nw = np.zeros(\n    2,\n)")
    run = train(stopped, SLURM_JOB_ID=2, UNREAD=1)
    assert (run.steps, run.result) == (whole.steps[7:], whole.result)


def test_the_old_run_is_found_again_after_another_one(stopped, whole):
    other = train(make(stopped / "other"), BOOST=2)
    train(stopped, stop_at=other.steps[3], how="term", BOOST=2)
    assert train(stopped).steps == whole.steps[7:]
    assert train(stopped, BOOST=2).steps == other.steps[4:]


def test_a_finished_run_trains_anew_and_never_starts_over(stopped, whole):
    assert train(stopped, DETRAIN_RESUME="never").steps == whole.steps
    assert train(stopped).steps == whole.steps[7:]
    assert train(stopped).steps == whole.steps


def test_a_restarted_job_stops_instead_of_starting_over(stopped):
    edit(stopped / "tuning.py", "0.5", "0.6")
    run = train(stopped, SLURM_JOB_ID=1, SLURM_RESTART_COUNT=1)
    assert (run.status, run.steps) == (2, [])
    assert "the code of tuning.py changed" in run.stderr
    assert "Traceback" not in run.stderr


def test_a_name_stands_for_the_arguments_and_the_environment(tmp_path, whole):
    train(make(tmp_path), stop_at=whole.steps[6], how="term", DETRAIN_RUN="a")
    assert train(tmp_path, "3", DETRAIN_RUN="a", BOOST="1.0").steps == whole.steps[7:]


def test_a_drawn_seed_is_kept_for_the_resume(tmp_path):
    make(tmp_path)
    edit(tmp_path / "train.py", "    lr *= DECAY", "    assert epoch < 1 or os.path.exists('go on')")
    first = train(tmp_path, DETRAIN_SEED="random")
    (tmp_path / "go on").touch()
    second = train(tmp_path, DETRAIN_SEED="random")
    seed = json.loads((runs(tmp_path)[0] / "run.json").read_text())["record"]["seed"]
    assert (first.status, second.resumed) == (1, True)
    assert train(tmp_path, DETRAIN_SEED=seed).result == second.result


def test_force_goes_on_with_edited_code_and_lists_what_it_overrides(stopped, whole):
    edit(stopped / "config.json", "0.1", "0.3")
    edit(stopped / "train.py", "report.result(w)", "print('mended')\nreport.result(w)")
    run = train(stopped, DETRAIN_RESUME="force")
    assert run.steps == whole.steps[7:]
    assert "mended" in run.stdout
    assert "overrides these edited values: lr = 0.3" in run.stderr


@pytest.mark.parametrize(
    "header",
    ["for epoch in range(epochs):", "for epoch in (e for e in range(epochs)):", "while (epoch := epoch + 1) < epochs:"],
)
def test_a_finished_run_is_given_more_epochs(tmp_path, header):
    folder = make(tmp_path, SCRIPT.replace("for epoch in range(epochs):", f"epoch = -1\n{header}"))
    train(folder, "2", every=None)
    (finished,) = runs(folder)
    longer = train(folder, "4")
    first = train(folder, "4", DETRAIN_RESUME=finished, stop_at=longer.steps[12], how="term")
    # A requeued job still has the variable set.
    second = train(folder, "4", DETRAIN_RESUME=finished)
    assert first.steps + second.steps == longer.steps[10:]
    assert second.result == longer.result


def test_a_finished_run_can_be_gone_on_from_more_than_once(tmp_path):
    train(make(tmp_path), "2")
    (finished,) = runs(tmp_path)
    longer = train(tmp_path, "4")
    assert train(tmp_path, "4", DETRAIN_RESUME=finished, stop_at=longer.steps[12], how="term").resumed
    # Neither the one before nor its checkpoints stand in for the source.
    assert len(train(tmp_path, "4", DETRAIN_RESUME=finished, BOOST=2).steps) == 10
    assert train(tmp_path, "3", DETRAIN_RESUME=finished).steps == longer.steps[10:15]
    assert train(tmp_path, "4", DETRAIN_RESUME=finished).steps == longer.steps[13:]


def test_the_remedy_leads_to_the_old_run_after_the_new_one_has_saved(stopped, whole):
    edit(stopped / "train.py", "w - x", "(w - x) * 1")
    mistake = train(stopped, stop_at=whole.steps[1], how="term")
    (remedy,) = re.findall(r"DETRAIN_RESUME=(\S+)", mistake.stderr)
    assert train(stopped, DETRAIN_RESUME=remedy).steps == whole.steps[7:]


@pytest.mark.parametrize("variable", ["DETRAIN_RESUME=nowhere", "DETRAIN_EVERY=often", "DETRAIN_SEED=-1"])
def test_a_bad_setting_is_one_line(tmp_path, variable):
    name, value = variable.split("=")
    run = train(make(tmp_path), **{name: value})
    assert run.status == 2
    assert [value in line for line in run.stderr.splitlines()] == [True]

"""A file that is set aside must not stay there for want of a script that makes it again."""

import pytest
from harness import project, reference, runs, train
from written import tree

from rewriter.cli.main import main

SCRIPT = """
import io, os, shutil, sys, tempfile
from pathlib import Path
import numpy as np
import report
import rewriter.runtime as detrain

name, steps = sys.argv[1], int(sys.argv[2])
{set_up}
w = np.ones(2)
for step in range(steps):
    grad = w * np.random.rand()
    w -= 0.1 * grad
    {body}
    report.step(w)
{end}
report.result(w)
"""


def make(folder, set_up="", body="", end=""):
    return project(folder, SCRIPT.format(set_up=set_up, body=body, end=end))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return reference(make(tmp_path_factory.mktemp("whole")), "a", "12")


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("result", ["{name}/final.npy", "{name}.npy", "after{steps}.npy"])
def test_extending_under_another_name_keeps_the_first_result(tmp_path, whole, result, killed, monkeypatch):
    folder = make(tmp_path, "os.makedirs(name, exist_ok=True)", end=f"np.save(f'{result}', w)")
    (folder / "short").mkdir()
    train(folder, "short", "6")
    before, (first,) = tree(folder), runs(folder)
    if killed:
        train(folder, "long", "12", every=2, DETRAIN_RESUME=first, stop_at=whole.steps[9], how="term")
        assert "name" not in result or before.items() <= tree(folder).items()
    run = train(folder, "long", "12", DETRAIN_RESUME=first)
    assert (run.steps, run.warnings) == (whole.steps[10 if killed else 6 :], [])
    monkeypatch.chdir(folder)
    assert main(["checkpoints", "prune"]) == 0
    assert before.items() < tree(folder).items()


def test_a_branch_that_is_killed_before_it_saves_keeps_its_files_exact(tmp_path, whole):
    folder = make(tmp_path, "log = open('log.txt', 'w')", "print(step, file=log, flush=True)")
    train(folder, "a", "8", every=4, stop_at=whole.steps[5], how="crash")
    (first,) = runs(folder)
    train(folder, "b", "8", every=None, DETRAIN_RESUME=first, stop_at=whole.steps[6])
    run = train(folder, "b", "8", DETRAIN_RESUME=first)
    assert (run.steps, run.warnings, len(runs(folder))) == (whole.steps[4:8], [], 2)
    assert (folder / "log.txt").read_text().split() == list("01234567")


def test_an_extended_run_finds_the_models_in_its_runs_folder(tmp_path, whole):
    path = "detrain.model_folder() / 'best.npy'"
    folder = make(tmp_path, body=f"if step == 2: np.save({path}, w)", end=f"np.load({path})")
    train(folder, "a", "6")
    run = train(folder, "a", "12", DETRAIN_RESUME=runs(folder)[0])
    assert (run.result, run.warnings) == (whole.result, [])


@pytest.mark.parametrize("change", ["variable", "settings", "code"])
def test_another_experiment_leaves_the_files_of_a_run_that_never_saved(tmp_path, whole, change):
    set_up = "name = os.environ.get('TAG', '') + open('tag.txt').read() + 'x'"
    folder = make(tmp_path, set_up, "np.save(f'best-{name}.npy', w)")
    (folder / "tag.txt").write_text("a")
    train(folder, "a", "12", every=None, stop_at=whole.steps[3])
    before = (folder / "best-ax.npy").read_bytes()
    if change == "settings":
        (folder / "tag.txt").write_text("b")
    elif change == "code":
        (folder / "train.py").write_text((folder / "train.py").read_text().replace("'x'", "'y'"))
    assert train(folder, "a", "12", TAG="b" if change == "variable" else None).result == whole.result
    assert (folder / "best-ax.npy").read_bytes() == before


def test_a_failed_set_up_returns_the_files_of_a_run_that_never_saved(tmp_path, whole):
    folder = make(tmp_path, "assert 'fail' not in os.listdir()", "np.save('best.npy', w)")
    train(folder, "a", "12", every=None, stop_at=whole.steps[3])
    (folder / "fail").touch()
    before = tree(folder)
    assert train(folder, "a", "12").status == 1
    assert tree(folder) == before


@pytest.mark.parametrize("every", [2, None])
def test_a_file_moved_in_from_downloads_goes_back_there_for_set_up(tmp_path, whole, every):
    folder = make(tmp_path, "shutil.move('Downloads/data.bin', 'data.bin')")
    (folder / "Downloads").mkdir()
    (folder / "Downloads" / "data.bin").write_text("the only copy")
    train(folder, "a", "12", every=every, stop_at=whole.steps[6])
    run = train(folder, "a", "12")
    assert (run.result, run.warnings, run.resumed) == (whole.result, [], bool(every))
    assert tree(folder) == {"Downloads": None, "data.bin": b"the only copy"}


PREPARING = """
def download(): io.FileIO('raw.csv', 'w').write(b'1')
if not os.path.exists('raw.csv'):
    download()
    np.save('train.npy', np.ones(2)); np.save('test.npy', np.ones(2))
if 'fail' in os.listdir(): open('absent')
np.load('train.npy'), np.load('test.npy')
log = open('log.txt', 'a')
"""


@pytest.mark.parametrize("every", [2, None])
def test_data_that_is_prepared_only_beside_a_download_stays(tmp_path, whole, every):
    folder = make(tmp_path, PREPARING, "print(step, file=log, flush=True)")
    train(folder, "a", "12", every=every, stop_at=whole.steps[4])
    second = train(folder, "a", "12", every=every, stop_at=whole.steps[8])
    third = train(folder, "a", "12")
    assert "Traceback" not in second.stderr
    assert (third.result, third.resumed, "Traceback" in third.stderr) == (whole.result, bool(every), False)
    assert (folder / "log.txt").read_text().split() == [str(step) for step in range(12)]


def test_a_set_up_that_fails_leaves_prepared_data_as_it_was(tmp_path, whole):
    folder = make(tmp_path, PREPARING)
    train(folder, "a", "12", every=2, stop_at=whole.steps[4])
    (folder / "fail").touch()
    before = tree(folder)
    run = train(folder, "a", "12")
    assert (run.status, run.stderr.count("Traceback"), tree(folder)) == (1, 1, before)


@pytest.mark.parametrize("how", ["kill", "crash"])
def test_a_temporary_folder_around_the_loop_is_removed_at_the_end(tmp_path, whole, how):
    set_up, body = "scratch = tempfile.TemporaryDirectory()", "if step == 1: np.save(scratch.name + '/best.npy', w)"
    folder = make(tmp_path / "project", set_up, body, "np.load(scratch.name + '/best.npy'); scratch.cleanup()")
    (tmp_path / "tmp").mkdir()
    train(folder, "a", "12", every=2, stop_at=whole.steps[6], how=how, TMPDIR=tmp_path / "tmp")
    run = train(folder, "a", "12", TMPDIR=tmp_path / "tmp")
    assert (run.result, run.warnings, run.resumed) == (whole.result, [], True), run.stderr
    assert tree(tmp_path / "tmp") == {}

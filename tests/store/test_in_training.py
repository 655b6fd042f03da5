"""The store's promises, as a really instrumented script meets them."""

import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, environment, project, reference, train
from stored import files, flip, numbers, strays, tree

from rewriter.cli.main import main
from rewriter.store import list_runs

SCRIPTS = ROOT / "fixtures/scripts/store"
IMPORTS = os.pathsep.join([environment()["PYTHONPATH"], str(SCRIPTS)])


def go(folder, **options):
    return train(folder, every=1, PYTHONPATH=IMPORTS, **options)


def runs(folder):
    return list_runs(folder / ".detrain")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("whole"), SCRIPTS / "regression.py")
    outcome = reference(folder, every=1, PYTHONPATH=IMPORTS)
    (run,) = runs(folder)
    assert (run.record["state"], len(numbers(run)), strays(run)) == ("finished", 1, set())
    return outcome


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("CKPT_DIR", raising=False)
    monkeypatch.chdir(tmp_path)
    return project(tmp_path, SCRIPTS / "regression.py")


@pytest.fixture
def killed(folder):
    """A run that died in step 11, with the checkpoint of step 10 on disk."""
    assert go(folder, DIE_AFTER=10).status == 9
    (run,) = runs(folder)
    assert run.checkpoints()[0].meta["step"] == 10
    return run


def assert_goes_on(outcome, whole, step):
    assert outcome.status == 0, outcome.stderr
    assert (outcome.steps, outcome.result) == (whole.steps[step:], whole.result), outcome.stderr


@pytest.mark.parametrize("suffix", ["json", "safetensors"])
@pytest.mark.parametrize(
    "harm", [flip, os.unlink, lambda path: os.truncate(path, 100)], ids=["flipped", "missing", "cut"]
)
def test_damage_falls_back_with_a_message(folder, killed, whole, harm, suffix):
    victim = files(killed, f"{numbers(killed)[0]:08d}.*{suffix}")[0]
    harm(victim)
    outcome = go(folder)
    assert_goes_on(outcome, whole, 9)
    assert victim.name in str(*outcome.warnings)


def test_with_nothing_usable_it_says_so_and_keeps_the_files(folder, killed, whole):
    for path in files(killed, "*.safetensors"):
        flip(path)
    before = tree(killed.folder / "checkpoints")
    outcome = go(folder)
    assert_goes_on(outcome, whole, 0)
    assert "no checkpoint of" in outcome.stderr
    assert tree(killed.folder / "checkpoints") == before


@pytest.mark.parametrize(("kind", "cause"), [("full", "No space left"), ("read-only", "Read-only")])
@pytest.mark.parametrize(("dies_after", "resumes_from"), [(9, 5), (11, 11)], ids=["still failing", "recovered"])
def test_a_failing_disk_warns_keeps_the_last_good_checkpoint_and_is_tried_again(
    folder, whole, kind, cause, dies_after, resumes_from
):
    # The saves after steps 6 to 9 fail, the parent of the third epoch among them.
    first = go(folder, TROUBLE=f"{kind}:6:9", DIE_AFTER=dies_after)
    assert first.steps == whole.steps[: dies_after + 1]
    assert cause in str(*first.warnings)
    assert_goes_on(go(folder), whole, resumes_from)


def test_a_folder_that_cannot_be_made_does_not_stop_training(folder, whole):
    (folder / "file").touch()
    outcome = go(folder, CKPT_DIR=folder / "file/checkpoints")
    assert_goes_on(outcome, whole, 0)
    assert outcome.warnings


def test_a_newer_format_stops_the_run_by_name(folder, killed):
    path = killed.checkpoints()[0].path
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    before = tree(killed.folder)
    outcome = go(folder)
    assert (outcome.status, outcome.steps) == (2, [])
    assert "format 99" in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert tree(killed.folder) == before


def test_an_untrusted_checkpoint_is_resumed_only_by_name(folder, killed, whole):
    newest = killed.checkpoints()[0]
    newest.files()[-1].chmod(0o666)
    refused = go(folder)
    assert (refused.status, refused.steps) == (2, [])
    assert "may be written by anyone" in refused.stderr
    assert_goes_on(go(folder, DETRAIN_RESUME=newest.path), whole, 10)


def open_once_read(pipe, reader):
    while not reader.done():
        with contextlib.suppress(OSError):
            return open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w")
        time.sleep(0.01)
    pytest.fail(reader.result().stderr)


def test_the_same_command_twice_never_mixes_two_runs_and_prune_spares_the_live_one(folder, killed, whole, capsys):
    # The script waits by reading a pipe. To signal with a file would write to the run's journal, after the signal.
    os.mkfifo(waiting := folder / "waiting")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(go, folder, TROUBLE="wait:13:13", WAITING=waiting, timeout=60)
        with open_once_read(waiting, first):
            before = tree(killed.folder)
            second = go(folder)
            assert main(["checkpoints", "prune", "--all"]) == 0
            after = tree(killed.folder)
    assert "another process" in second.stderr
    assert "it is running" in capsys.readouterr().out
    assert after == before
    assert_goes_on(second, whole, 0)
    assert_goes_on(first.result(), whole, 10)


def test_a_pruned_run_resumes_and_shows_its_variables(folder, killed, whole, capsys):
    assert main(["checkpoints", "prune"]) == 0
    capsys.readouterr()
    assert main(["checkpoints", "show", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    names = {variable["name"] for variable in shown["links"][-1]["variables"]}
    assert {"weights", "velocity", "history"} <= names
    assert "inputs" not in names
    assert_goes_on(go(folder), whole, 10)


@pytest.mark.slow
def test_load_state_dict_takes_an_export(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("CKPT_DIR", raising=False)
    monkeypatch.chdir(project(tmp_path, SCRIPTS / "fine_tune.py"))
    trained = reference(tmp_path, every=None)
    capsys.readouterr()
    assert main(["checkpoints", "export", "net"]) == 0
    assert capsys.readouterr().err.split()[-2:] == ["stem.weight", "stem.bias"]
    loaded = train(tmp_path, "net.safetensors", DETRAIN_DISABLE=1)
    assert "missing_keys=['stem.weight', 'stem.bias'], unexpected_keys=[]" in loaded.stdout, loaded.stderr
    assert loaded.result == trained.result

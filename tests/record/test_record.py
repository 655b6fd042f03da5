import json
import shutil
import subprocess

import harness
import pytest
from diagnosing import LOOP, RUN, command, plain, write

from rewriter import credentials
from rewriter.errors import DetrainError
from rewriter.record import events, machine, sources
from rewriter.record.git import head
from rewriter.script.project import Project

SAMPLE = harness.ROOT / "fixtures" / "formats" / "record-1"


def only_run(folder):
    (run,) = (folder / ".detrain" / "runs").iterdir()
    return run


def git(folder, *words):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(
        ["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True
    ).stdout.strip()


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return harness.reference(harness.project(tmp_path_factory.mktemp("whole"), LOOP)).steps


def test_a_run_records_its_origin_checkpoints_and_resume(tmp_path, steps):
    folder = harness.project(tmp_path, LOOP)
    git(folder, "init", "-q", "-b", "trial")
    git(folder, "commit", "-q", "--allow-empty", "-m", "first")
    options = {"every": 2, "DETRAIN_COMMENT": "a lower rate", "HF_TOKEN": "hf_very_secret", "DB": "also-not-ours"}
    harness.train(folder, "--lr", "0.1", stop_at=steps[4], how="term", **options)
    assert harness.train(folder, "--lr", "0.1", **options).resumed
    run = only_run(folder)
    (start, resume), ends = events.read(run, "start", "resume"), events.read(run, "end")
    assert start["command"][1:] == ["train.py", "--lr", "0.1"]
    assert (start["seed"], start["comment"], start["folder"]) == (42, "a lower rate", str(folder))
    assert start["git"] == {"commit": git(folder, "rev-parse", "HEAD"), "branch": "trial"}
    assert (resume["event"], resume["step"]) == ("resume", 5)
    assert [(end["finished"], end["step"]) for end in ends] == [(False, 5), (True, 8)]
    assert [event["step"] for event in events.read(run, "checkpoint")][:4] == [2, 4, 5, 6]
    assert events.read(run, "environment")[0]["versions"]["python"] == machine.versions()["python"]
    assert [path.name for path in (run / "sources").iterdir()] == ["train.py"]
    assert (run / "sources" / "train.py").read_text() == LOOP
    for path in filter(lambda path: path.is_file(), run.rglob("*")):
        assert b"hf_very_secret" not in path.read_bytes() and b"also-not-ours" not in path.read_bytes()


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("--tokenizer gpt2 --max-tokens 5 --key-dim 8", "--tokenizer gpt2 --max-tokens 5 --key-dim 8"),
        ("--api-key abc --lr 1", "--api-key <hidden> --lr 1"),
        ("wandb.api_key=abc --hf_token=abc", "wandb.api_key=<hidden> --hf_token=<hidden>"),
        ("--header Bearer:from-the-shell", "--header Bearer:<hidden>"),
        ("postgres://me:abc@db/runs", "postgres://me:<hidden>@db/runs"),
    ],
)
def test_secrets_are_left_out_of_the_command(words, shown):
    assert " ".join(credentials.to_show(words.split(), {"MY_TOKEN": "from-the-shell", "USER": "gpt2"})) == shown


def test_the_commit_is_found_in_every_layout(tmp_path):
    main = write(tmp_path / "main", {"sub/file": ""})
    git(main, "init", "-q", "-b", "trial")
    assert head(main) == {"commit": None, "branch": "trial"}
    git(main, "commit", "-q", "--allow-empty", "-m", "first")
    commit = git(main, "rev-parse", "HEAD")
    git(main, "worktree", "add", "-q", "-b", "other", "../linked")
    git(main, "worktree", "add", "-q", "--detach", "../detached")
    git(main, "pack-refs", "--all")
    found = [head(tmp_path / name) for name in ("main/sub", "linked", "detached")]
    assert found == [{"commit": commit, "branch": branch} for branch in ("trial", "other", None)]


@pytest.mark.parametrize("backup", [True, False])
@pytest.mark.parametrize(
    "source",
    [
        LOOP.encode(),
        b'#!/usr/bin/env python\r\n"""Doc."""\r\n\r\nw = lr = 1\r\nwhile w > 0:  # on\r\n    w -= lr * w.grad\r\n',
        "# coding: latin-1\nw = lr = 1\nfor é in ['é', 'ü']:\n    w -= lr * é.grad".encode("latin-1"),
        b"\xef\xbb\xbfimport keras\nmodel = keras.Sequential()\nmodel.fit(\n    1, epochs=2)\n",
    ],
)
def test_the_copy_of_a_source_is_the_original(tmp_path, monkeypatch, source, backup):
    monkeypatch.delenv("CKPT_DIR", raising=False)
    script = tmp_path / "train.py"
    script.write_bytes(source)
    assert harness.main(["instrument", str(script), *([] if backup else ["--no-backup"])]) == 0
    for edit in (b"", b"\nedited = True\n"):
        script.write_bytes(script.read_bytes() + edit)
        project = Project(tmp_path, str(script))
        project.note_source(str(script))
        assert b"_detrain" in project.sources[str(script)]
        assert sources.original(project, str(script)) == source + edit


def test_each_version_of_a_source_is_kept_and_stays_private(tmp_path, steps):
    folder = plain(tmp_path, LOOP)
    (folder / "train.py").chmod(0o600)
    harness.train(folder, command=RUN, every=1, stop_at=steps[4])
    (folder / "train.py").write_text(LOOP + "# a remark\n")
    assert harness.train(folder, command=RUN, every=1).resumed
    copies = {path.name: (path.read_text(), path.stat().st_mode & 0o77) for path in only_run(folder).glob("sources/*")}
    assert copies == {"train.py": (LOOP, 0), "train.py.2": (LOOP + "# a remark\n", 0)}


def test_a_resume_under_another_version_warns(tmp_path, steps):
    folder = harness.project(tmp_path / "project", "import timm\n" + LOOP)
    path = f"{harness.environment()['PYTHONPATH']}:{tmp_path / 'site'}"
    write(tmp_path / "site", {"timm.py": "__version__ = '1.0'\n"})
    harness.train(folder, every=1, stop_at=steps[3], PYTHONPATH=path)
    same = harness.train(folder, every=1, stop_at=steps[5], PYTHONPATH=path)
    write(tmp_path / "site", {"timm.py": "__version__ = '2.0.1'\n"})
    other = harness.train(folder, every=1, PYTHONPATH=path)
    assert same.resumed and not same.warnings and other.resumed and other.status == 0
    (warning,) = other.warnings
    assert "timm was 1.0 and is now 2.0.1: the bits may differ" in warning


def test_other_devices_are_a_difference():
    (before,) = events.read(SAMPLE, "environment")[:1]
    assert machine.differences(before, before) == []
    assert machine.differences(before, before | {"accelerators": ["H100"]}) == [
        "the accelerator was none and is now H100"
    ]


def test_a_record_that_cannot_be_written_does_not_end_the_training(tmp_path, steps):
    block = """\
import subprocess, rewriter.runtime as detrain
run = detrain.log_folder().parent
subprocess.run(["rm", run / "events.jsonl"])  # The script's own calls would pass over a run's files.
(run / "events.jsonl").mkdir()
"""
    outcome = harness.train(plain(tmp_path, block + LOOP), command=RUN, every=1)
    assert (outcome.status, outcome.steps) == (0, steps)
    (warning,) = outcome.warnings
    assert "the run's record is incomplete" in warning


def test_the_folders_are_the_runs_own_and_exist_without_a_run(tmp_path, steps):
    script = "import rewriter.runtime as detrain\nprint(detrain.log_folder(), detrain.model_folder())\n"
    folder = plain(tmp_path, script + "detrain.tensorboard_writer().add_scalar('x', 1)\n" + LOOP)
    first = harness.train(folder, command=RUN, every=1, stop_at=steps[4])
    second, run = harness.train(folder, command=RUN, every=1), only_run(folder)
    assert first.stdout.split()[:2] == second.stdout.split()[:2] == [str(run / "logs"), str(run / "models")]
    alone = harness.train(folder)
    assert alone.status == 0 and alone.stdout.split()[1] == str(folder / ".detrain" / "no-run" / "models")
    assert (run / "models").is_dir() and command(folder, "checkpoints", "list").status == 0


def test_the_first_format_still_opens_and_a_newer_one_is_refused(tmp_path):
    assert [event["event"] for event in events.read(SAMPLE, "start", "resume", "end")] == ["start", "resume", "end"]
    shutil.copy(SAMPLE / events.NAME, tmp_path)
    with (tmp_path / events.NAME).open("a") as file:
        file.write('{"event": "checkpoint", "numb')
    events.append(tmp_path, "end", finished=True)
    assert len(events.read(tmp_path)) == len(events.read(SAMPLE)) + 1
    (tmp_path / events.NAME).write_text(json.dumps({"event": "start", "version": 2}) + "\n")
    with pytest.raises(DetrainError, match="version 2, which is newer"):
        events.read(tmp_path, "environment")

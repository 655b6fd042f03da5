"""The files and variables that a script reads decide which run it is, and those that it makes itself do not."""

import os
import sys

import pytest
from harness import project, train

SCRIPT = """
import json, os, pathlib, sys
import numpy as np
import report

lr = 0.1
{set_up}
w = np.ones(2)
for step in range(8):
    grad = w
    w -= lr * grad
    {body}
    report.step(w)
{between}
for step in range(8):
    grad = w
    w -= lr * grad
    report.step(w)
report.result(w)
"""
OVERRIDE = "if os.path.exists('override.json'): lr = json.load(open('override.json'))"


def stopped(home, files=None, after=4, *, set_up="", body="", between="", **options):
    """Return a project that was stopped after that many steps, and what an unbroken run of it gives."""
    script = SCRIPT.format(set_up=set_up, body=body, between=between)
    for folder in (project(home / "whole", script), project(home / "broken", script)):
        for name, text in (files or {}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
    whole = train(home / "whole", **options)
    assert train(folder, stop_at=whole.steps[after - 1], how="term", **options).status == -15
    return folder, whole


def assert_starts_anew(folder, message, **options):
    run = train(folder, **options)
    assert message in run.stderr
    assert run.steps == train(folder, DETRAIN_DISABLE=1, **options).steps


def test_a_settings_file_appears(tmp_path):
    folder, _ = stopped(tmp_path, set_up=OVERRIDE)
    (folder / "override.json").write_text("0.5")
    assert_starts_anew(folder, "set-up would now find override.json")


def test_a_settings_file_goes(tmp_path):
    folder, _ = stopped(tmp_path, {"override.json": "0.5"}, set_up=OVERRIDE)
    (folder / "override.json").unlink()
    assert_starts_anew(folder, "override.json is gone")


@pytest.mark.parametrize(("settings", "steps"), [("0.5", 12), ("0.2", 16)])
def test_another_working_folder_counts_if_its_settings_differ(tmp_path, settings, steps):
    project(tmp_path, SCRIPT.format(set_up=OVERRIDE, body="", between=""))
    for name, text in (("a", "0.5"), ("b", settings)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "override.json").write_text(text)
    command = (sys.executable, "../train.py")
    whole = train(tmp_path / "a", command=command)
    train(tmp_path / "a", command=command, stop_at=whole.steps[3], how="term")
    run = train(tmp_path / "b", command=command)
    assert run.steps == train(tmp_path / "b", command=command, DETRAIN_DISABLE=1).steps[-steps:]
    assert len(run.steps) == steps


@pytest.mark.parametrize(("name", "padding"), [("../shared.json", 0), ("rate.env", 0), ("corpus.txt", 2 << 20)])
def test_a_file_read_through_pathlib_or_a_large_one_changes(tmp_path, name, padding):
    folder, _ = stopped(
        tmp_path, {name: " " * padding + "0.5"}, set_up=f"lr = float(pathlib.Path({name!r}).read_text())"
    )
    (folder / name).write_text(" " * padding + "0.2")
    assert_starts_anew(folder, f"{os.path.basename(name)} changed")


def test_a_temperature_counts(tmp_path):
    folder, _ = stopped(tmp_path, set_up="lr = float(os.environ.get('TEMP', 0.1))", TEMP=None)
    assert_starts_anew(folder, "the variable TEMP changed", TEMP=0.5)


def test_a_temporary_folder_does_not(tmp_path):
    folder, whole = stopped(tmp_path, set_up="os.environ.get('TEMP')", TEMP=tmp_path)
    assert train(folder, TEMP=folder).steps == whole.steps[4:]


def test_a_file_that_only_the_second_phase_reads_changes(tmp_path):
    folder, _ = stopped(tmp_path, {"tune.json": "0.5"}, 12, between="lr = json.load(open('tune.json'))")
    (folder / "tune.json").write_text("0.2")
    run = train(folder)
    assert "tune.json changed; going on from step 8" in run.stderr
    assert run.steps == train(folder, DETRAIN_DISABLE=1).steps[8:]


OWN_FILES = {
    "a child process makes a file that later starts read": {
        "set_up": "open('vocab.txt').read() if os.path.exists('vocab.txt') else os.system('echo a > vocab.txt')"
    },
    "a cache takes the place of its source": {
        "set_up": "os.makedirs('cache', exist_ok=True)\n"
        "if os.path.exists('cache/words.txt'): open('cache/words.txt').read()\n"
        "else: pathlib.Path('cache/words.txt').write_text(open('raw.txt').read().upper())"
    },
    "the loop writes what set-up looks for": {
        "set_up": "if os.path.exists('last.json'): open('last.json').read()",
        "body": "pathlib.Path('last.json').write_text(str(step))",
    },
    "a note between the phases holds the process id": {
        "between": "os.system('echo $$ > note.txt'); open('note.txt').read()"
    },
}


@pytest.mark.parametrize("outputs", [1, 0])
@pytest.mark.parametrize("case", OWN_FILES)
def test_the_runs_own_files_do_not_count(tmp_path, case, outputs):
    options = {"DETRAIN_OUTPUTS": outputs, "CKPT_DIR": "saved"}
    folder, whole = stopped(tmp_path, {"raw.txt": "words"}, 12, **OWN_FILES[case], **options)
    run = train(folder, **options)
    assert (run.steps, run.warnings) == (whole.steps[12:], [])

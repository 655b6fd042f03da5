# ruff: noqa: F401, F811 - `project` is an imported fixture
import json
import subprocess

import pytest
from rewriting import ENGINE, ENTRY, SCRIPT, project

from rewriter.script.text import MAX_BYTES, MAX_DEPTH

UNSEEN = b"for epoch in a:\n    b = 1\n    c = 2\n    for x in d:\n        mystery(x)\n"


def test_backups_rotate_and_calls_never_stack(project):
    project.write("train.py")
    versions = []
    for seed in "123":
        versions.append(project.read("train.py"))
        project.run("instrument", "train.py", "--seed", seed, "--every", "200steps")
    assert [project.read(f"train.py{suffix}") for suffix in (".orig0", ".orig1", ".orig")] == versions
    assert b'_detrain.start(__name__, seed=3, every="200steps")' in project.read("train.py")
    assert project.read("train.py").count(b"_detrain") == 4


@pytest.mark.parametrize("options", [[], ["--seed-only"], ["--loop", "train.py:4"], ["--no-backup"]])
def test_the_same_options_change_nothing(project, options):
    project.write("train.py", UNSEEN if "--loop" in options else SCRIPT)
    project.run("instrument", "train.py", *options)
    project.write("train.py", project.read("train.py").replace(b"(__name__)", b"( __name__ )"))
    before = project.files()
    assert "already" in project.run("instrument", "train.py", *options).out
    assert project.files() == before
    assert ("train.py.orig" in before) == ("--no-backup" not in options)


def test_a_foreign_backup_is_left_alone(project):
    foreign = {"train.py": SCRIPT, "train.py.orig": SCRIPT, "train.py.orig1": b"theirs"}
    for name, data in foreign.items():
        project.write(name, data)
    for seed in "12":
        project.run("instrument", "train.py", "--seed", seed)
    assert project.read("train.py.orig0") == SCRIPT and b"seed=1" in project.read("train.py.orig2")
    project.run("restore")
    assert project.files() == foreign


def test_mode_and_links_stay(project):
    target = project.write("real/train.py")
    target.chmod(0o750)
    link = project.root / "link.py"
    link.symlink_to(target)
    for command in (["instrument", "link.py"], ["restore", "link.py"]):
        project.run(*command)
        assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o750
        assert (b"_detrain" in target.read_bytes()) == (command[0] == "instrument")


def test_diff_writes_nothing_and_applies(project):
    project.write("my train.py", SCRIPT.replace(b"\n", b"\r\n").rstrip())
    before = project.files()
    diff = project.run("instrument", "my train.py", "--diff").out
    assert project.files() == before
    command = ["git", "apply", "-p0", "--whitespace=nowarn"]
    subprocess.run(command, input=diff.encode(), check=True)
    assert "already" in project.run("instrument", "my train.py").out


def test_no_loop_found(project):
    project.write("train.py", UNSEEN)
    message = project.refuse("instrument", "train.py")
    assert "--loop" in message and "--seed-only" in message
    assert not (project.root / ".detrain").exists()
    assert "nearest loop is on line 4" in project.refuse("instrument", "train.py", "--loop", "train.py:5")
    assert "FILE:LINE" in project.refuse("instrument", "train.py", "--loop", "5")


@pytest.mark.parametrize("from_trace", [False, True])
def test_a_named_loop_brings_the_loops_around_it(project, from_trace):
    script = project.write("train.py", ENTRY)
    engine = project.write("engine.py", ENGINE.replace(b"optimizer.step", b"mystery"))
    trace = {"version": 1, "script": str(script), "loops": [{"file": str(engine), "line": 2, "kind": "for"}]}
    assert "no trace" in project.refuse("instrument", "train.py", "--from-trace")
    project.write(".detrain/trace/loops.json", json.dumps(trace).encode())
    project.run("instrument", *(["--from-trace"] if from_trace else ["--loop", "engine.py:2"]), "train.py")
    assert b"_detrain.loop(range(3))" in script.read_bytes() and b"_detrain.loop(loader)" in engine.read_bytes()
    assert b"start" not in engine.read_bytes()


def test_a_module_that_is_no_longer_needed_goes_back(project):
    project.write("train.py", ENTRY)
    project.write("engine.py", ENGINE)
    project.run("instrument", "train.py")
    project.run("instrument", "train.py", "--seed-only")
    assert project.read("engine.py") == ENGINE and "engine.py.orig" not in project.files()
    assert project.read(".detrain/inst.file") == b"train.py\n"


def test_two_scripts_share_a_module(project):
    project.write("engine.py", ENGINE + ENGINE.replace(b"run", b"tune"))
    project.write("train.py", ENTRY)
    project.write("tune.py", ENTRY.replace(b"run", b"tune"))
    for command in (["train.py"], ["tune.py"], ["train.py", "--seed-only"]):
        project.run("instrument", *command)
    assert project.read("engine.py").count(b"_detrain.loop(") == 2


def test_a_folder(project):
    left = ["build/a.py", "sub/skipped.py", "env/b.py", "x/site-packages/c.py", "conda/d.py"]
    for name in [*left, "train.py", "sub/kept.py"]:
        project.write(name)
    project.write("plot.py", b"print(1)\n")
    project.write(".gitignore", b"build/\nsub/*.py\n")
    project.write("sub/.gitignore", b"!kept.py\n")
    project.write("env/pyvenv.cfg", b"")
    project.write("conda/conda-meta/history", b"")
    project.run("instrument", ".")
    assert sorted(project.read(".detrain/inst.file").split()) == [b"sub/kept.py", b"train.py"]
    assert "environment" in project.refuse("instrument", "x/site-packages/c.py")
    assert "environment" in project.refuse("instrument", "env")


BAD = {
    "syntax": ("bad.py", b"for x in:\n", "bad.py:1: syntax error"),
    "only the compiler objects": ("bad.py", SCRIPT + b"return\n", "bad.py:8: syntax error"),
    "python 2": ("bad.py", b"print 'x'\n", "Python 2"),
    "notebook": ("bad.ipynb", b"{}", "notebook"),
    "renamed notebook": ("bad.py", b'{"cells": [], "nbformat": 4}', "notebook"),
    "binary": ("bad.py", b"\x7fELF\0\0", "binary"),
    "not python": ("bad.json", b"{}", "not a Python script"),
    "utf-16": ("bad.py", SCRIPT.decode().encode("utf-16"), "UTF-16"),
    "undeclared encoding": ("bad.py", SCRIPT + b"'\xe9'", "bad.py:8 is not valid utf-8"),
    "unknown encoding": ("bad.py", b"# coding: klingon\n", "coding"),
    "our name": ("bad.py", SCRIPT + b"def f(_detrain): pass\n", "bad.py:8 has a name of its own"),
    "our package": ("sub/rewriter.py", SCRIPT, "shadow"),
    "nested": ("bad.py", SCRIPT + b"+".join([b"a"] * (MAX_DEPTH + 1)), "limit of 500"),
    "nested past the parser": ("bad.py", SCRIPT + b"+".join([b"a"] * 10_000), "limit of 500"),
    "large": ("bad.py", b"#" * (MAX_BYTES + 1), "limit of 10 MB"),
    "line break in the name": ("b\nad.py", SCRIPT, "line break"),
}


@pytest.mark.parametrize("options", [[], ["--seed-only"]])
@pytest.mark.parametrize("case", BAD)
def test_one_bad_file_stops_all(project, case, options):
    name, data, message = BAD[case]
    project.write("train.py")
    project.write(name, data)
    assert message in project.refuse("instrument", "train.py", name, *options)


def test_bad_arguments(project):
    project.write("train.py")
    assert "does not exist" in project.refuse("instrument", "missing.py")
    assert "no PATH" in project.refuse("instrument")
    assert "--every" in project.refuse("instrument", "train.py", "--every", "5")
    assert "--seed" in project.refuse("instrument", "train.py", "--seed", "-1")
    project.write("pyproject.toml", b"[tool.detrain-rewrite]\nevry = '5m'")
    assert "'every'" in project.refuse("instrument", "train.py")


def test_what_cannot_be_resumed_is_seeded_and_said(project):
    project.write("train.py", b"import tensorflow, broken\nfor i in a:\n    sess.run(train_op)\n")
    project.write("broken.py", b"print 1\n")
    warnings = project.run("instrument", "train.py").err
    assert "cannot resume" in warnings and "broken.py:1" in warnings
    assert b"_detrain.start" in project.read("train.py") and b"_detrain.loop" not in project.read("train.py")

# ruff: noqa: F401, F811 - `project` is an imported fixture
import shutil

import pytest
from rewriting import project


def flagged(project, *paths):
    before = project.files()
    outcome = project.attempt("check", *paths)
    assert project.files() == before and outcome.status == bool(outcome.out)
    return [line.partition(":")[0] for line in outcome.out.splitlines()]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_our_files_and_no_others(project, has_manifest):
    project.write("train.py")
    project.run("instrument", "train.py")
    project.write("merged.py.orig")
    project.write("README.md", project.read("train.py"))
    project.write("quotes.py", b"'''\n%s'''\n" % project.read("train.py"))
    if not has_manifest:
        shutil.rmtree(".detrain")
    assert flagged(project) == ["train.py", "train.py.orig"]
    assert flagged(project, "README.md", "quotes.py", "merged.py.orig") == []
    assert flagged(project, "train.py.orig") == ["train.py.orig"]


def test_a_file_that_does_not_parse(project):
    project.write("train.py")
    project.run("instrument", "train.py", "--no-backup")
    project.append("train.py", b"<<<<<<< HEAD\n")
    assert flagged(project) == ["train.py"]


def test_a_missing_file(project):
    assert "does not exist" in project.refuse("check", "missing.py")

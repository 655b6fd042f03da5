# ruff: noqa: F401, F811 - `project` is an imported fixture
import shutil

import pytest
from rewriting import ENGINE, ENTRY, SCRIPT, project

from rewriter.store import create_run


@pytest.fixture
def instrumented(project):
    project.write("train.py")
    project.run("instrument", "train.py")
    return project


def test_edits_between_rewrites_are_kept(instrumented):
    for seed in "12":
        instrumented.append("train.py", f"# edit {seed}\n".encode())
        instrumented.run("instrument", "train.py", "--seed", seed)
    instrumented.append("train.py", b"# last\n")
    assert "keeping your edits" in instrumented.run("restore").out
    assert instrumented.files() == {"train.py": SCRIPT + b"# edit 1\n# edit 2\n# last\n"}


@pytest.mark.parametrize("is_repository", [True, False])
@pytest.mark.parametrize("where", [".", "sub", "sub/deeper"])
def test_from_any_folder(project, monkeypatch, where, is_repository):
    if not is_repository:
        (project.root / ".git").rmdir()
    project.write("sub/train.py")
    (project.root / "sub/deeper").mkdir()
    project.run("instrument", "sub/train.py")
    monkeypatch.chdir(where)
    project.run("restore")
    assert project.files() == {"sub/train.py": SCRIPT}


@pytest.mark.parametrize("path", ["train.py", "."])
def test_with_manifest_and_backup_gone(instrumented, path):
    shutil.rmtree(".detrain")
    (instrumented.root / "train.py.orig").unlink()
    instrumented.run("restore", path)
    assert instrumented.files() == {"train.py": SCRIPT}


def test_nothing_to_do(project):
    project.write("train.py")
    assert "nothing to restore" in project.run("restore").err
    assert "nothing to restore" in project.run("restore", "train.py").err
    assert project.files() == {"train.py": SCRIPT}
    assert "does not exist" in project.refuse("restore", "missing.py")


def test_one_file_of_two(project):
    project.write("train.py", ENTRY)
    project.write("engine.py", ENGINE)
    project.run("instrument", "train.py")
    assert "still instrumented: engine.py" in project.run("restore", "train.py").err
    assert project.read(".detrain/inst.file") == b"engine.py\n"


def test_diff(instrumented):
    before = instrumented.files()
    assert "+for epoch in range(3):" in instrumented.run("restore", "--diff").out
    assert instrumented.files() == before


def test_a_file_in_the_middle_of_an_edit(instrumented):
    instrumented.append("train.py", b"def (\n")
    assert "syntax error" in instrumented.refuse("restore")


def test_a_backup_that_the_user_changed_is_theirs(instrumented):
    instrumented.append("train.py.orig", b"# mine\n")
    instrumented.run("restore")
    assert instrumented.files() == {"train.py": SCRIPT, "train.py.orig": SCRIPT + b"# mine\n"}


def test_the_last_copy_of_a_deleted_file_stays(instrumented):
    (instrumented.root / "train.py").unlink()
    assert "train.py.orig" in instrumented.run("restore").out
    assert instrumented.files() == {"train.py.orig": SCRIPT}


def test_the_last_copy_of_an_overwritten_file_stays(instrumented):
    instrumented.write("train.py", b"")
    instrumented.run("restore")
    assert instrumented.read("train.py") == b"" and SCRIPT in instrumented.files().values()


@pytest.mark.parametrize("state", ["unfinished", "finished"])
def test_an_unfinished_run_is_mentioned(instrumented, state):
    create_run(instrumented.root / ".detrain", {"script": "train.py", "args": [], "state": state})
    assert ("unfinished" in instrumented.run("restore").err) == (state == "unfinished")

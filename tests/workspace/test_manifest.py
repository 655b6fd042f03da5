# ruff: noqa: F401, F811 - `project` is an imported fixture
import json
import shutil
from pathlib import Path

import pytest
from rewriting import SCRIPT, project

SAMPLE = Path(__file__).parents[2] / "fixtures" / "formats" / "manifest-1"


def test_the_sample_of_version_1_is_restored(project, monkeypatch):
    shutil.copytree(SAMPLE, project.root, dirs_exist_ok=True)
    monkeypatch.setenv("CKPT_DIR", "store")
    project.run("restore")
    assert project.files() == {"train.py": SCRIPT}


def test_a_newer_or_damaged_manifest_is_refused(project):
    project.write("train.py")
    project.run("instrument", "train.py")
    project.write(".detrain/inst.hashes.json", json.dumps({"version": 2}).encode())
    assert "version 2" in project.refuse("restore")
    project.write(".detrain/inst.hashes.json", b"{")
    assert "damaged" in project.refuse("restore")


def test_inst_file_holds_only_paths(project):
    project.write("a b/träin.py")
    outside = project.write("../outside.py")
    (project.root / "link.py").symlink_to(outside)
    project.run("instrument", "a b/träin.py", "link.py")
    project.run("instrument", "a b/träin.py", "--seed", "1")
    assert project.read(".detrain/inst.file").decode() == f"a b/träin.py\n{outside.resolve()}\n"


@pytest.mark.parametrize("shared_folder", [False, True])
@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_project_restores_its_own_files(project, monkeypatch, transfer, shared_folder):
    if shared_folder:
        monkeypatch.setenv("CKPT_DIR", str(project.root.parent / "store"))
    project.write("train.py")
    project.run("instrument", "train.py")
    first = project.root
    project.root = Path(transfer(first, first.with_name("second")))
    monkeypatch.chdir(project.root)
    project.run("restore")
    assert project.files() == {"train.py": SCRIPT}
    if first.exists():
        project.root = first
        assert b"_detrain" in project.read("train.py")
        monkeypatch.chdir(first)
        project.run("restore")
        assert project.files() == {"train.py": SCRIPT}


def test_a_named_checkpoint_folder_keeps_the_users_files(project, monkeypatch):
    monkeypatch.setenv("CKPT_DIR", "store")
    before = {"train.py": SCRIPT, "store/model.pt": b"mine"}
    for name, data in before.items():
        project.write(name, data)
    project.run("instrument", "train.py")
    assert project.read("store/inst.file") == b"train.py\n"
    project.run("restore")
    assert project.files() == before


@pytest.mark.parametrize("backups", [{".orig": b"a = 0\n"}, {".orig0": b"a = 0\n", ".orig": b"a = 1\n"}])
def test_detrains_lines(project, backups):
    path = project.write("train.py", SCRIPT + b"# edited\n")
    for suffix, data in backups.items():
        project.write(f"train.py{suffix}", data)
    project.write(".detrain/.gitignore", b"*\n")
    project.write(".detrain/inst.file", b"%s\ntrain.py\n%s\n" % (bytes(path), bytes(path)))
    assert "DETrain" in project.refuse("instrument", "train.py")
    project.run("restore")
    assert path.read_bytes() == b"a = 0\n"
    assert [kept.read_bytes() for kept in (project.root / ".detrain/replaced").iterdir()] == [SCRIPT + b"# edited\n"]
    assert "nothing to restore" in project.run("restore").err


def test_detrains_lines_are_not_followed_out_of_the_project(project):
    outside = project.write("../outside.py", b"now\n")
    project.write("../outside.py.orig", b"then\n")
    (project.root / "link.py").symlink_to(outside)
    project.write("link.py.orig", b"then\n")
    project.write(".detrain/inst.file", b"../outside.py\n%s\nlink.py\n" % bytes(outside))
    assert project.run("restore").err.count("outside this project") == 3
    assert outside.read_bytes() == b"now\n"


def test_our_line_with_its_hashes_lost_is_not_taken_for_detrains(project):
    project.write("train.py")
    project.run("instrument", "train.py")
    project.append("train.py", b"# mine\n")
    (project.root / ".detrain/inst.hashes.json").unlink()
    project.run("restore")
    assert project.read("train.py") == SCRIPT + b"# mine\n"

import os
import subprocess
import sys
import textwrap

import pytest
from diagnosing import contents, write

from rewriter.cli.main import main
from rewriter.diagnose.scratch import Scratch, scratch_for
from rewriter.launch.config import LaunchConfig
from rewriter.launch.target import Target

CHANGES = {
    "overwrite": "open('log.txt', 'w').write('x')",
    "append": "open('log.txt', 'a').write('x'); os.chmod('log.txt', 0o400)",
    "in place": "file = open('log.txt', 'r+b'); file.write(b'X'); file.close(); os.truncate('out/a.txt', 1)",
    "create": "os.makedirs('new/deep'); open('new/deep/x', 'x').close()",
    "through a link": "open('latest', 'w').write('x')",
    "move a link": "os.remove('latest'); os.symlink('log.txt', 'latest'); open('latest', 'a').write('x')",
    "replace": "open('tmp', 'w').write('x'); os.replace('tmp', 'log.txt')",
    "rotate": "os.rename('log.txt', 'log.1'); open('log.1', 'a').write('x'); open('log.txt', 'w').close()",
    "hard link": "os.link('log.txt', 'twin'); open('twin', 'a').write('x')",
    "remove a tree": "shutil.rmtree('out'); open('out', 'w').close()",
    "move a tree": "os.rename('out', 'old'); os.mkdir('out'); open('old/a.txt', 'w').close()",
    "link in place of a tree": "os.rename('out', 'old'); os.symlink('old', 'out'); open('out/a.txt', 'w').close()",
    "database": "db = sqlite3.connect('out/x.db'); db.execute('create table t (a)'); db.commit()",
    "child": "subprocess.run([sys.executable, '-c', 'open(\"log.txt\", \"w\")'])",
    "shell": "os.system('echo 1 > log.txt; echo 2 >> out/a.txt; mkdir -p new/deep; echo 3 > new/deep/x')",
    "fork": "open('log.txt', 'w').close() if os.fork() == 0 else os.wait()",
    "pipe": "os.mkdir('new'); os.mkfifo('new/pipe')",
    "elsewhere": "os.chdir('..'); open('outside.txt', 'a').write('x')",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    files = {"train.py": "", "log.txt": "old log", "out/a.txt": "a", "out/deep/b.txt": "b", "../outside.txt": "far"}
    folder = write(tmp_path / "project", files)
    (folder / "latest").symlink_to("out/a.txt")
    monkeypatch.chdir(folder)
    monkeypatch.delenv("CKPT_DIR", raising=False)
    return folder


def run_and_undo(folder, code):
    said = []
    with scratch_for(Target([], folder / "train.py", []), said.append) as scratch:
        code = "import io, os, shutil, sqlite3, subprocess, sys\n" + textwrap.dedent(code)
        subprocess.run([sys.executable, "-c", code], env=scratch.environment(LaunchConfig(only=os.devnull)), check=True)
    return said


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_undone(folder, change):
    before = contents(folder.parent)
    assert run_and_undo(folder, CHANGES[change]) == []
    assert contents(folder.parent) == before


def test_files_that_a_library_announces_by_pattern_are_undone(folder):
    before = contents(folder)
    code = """
        from rewriter.outputs.hooks import Hooks
        with Hooks._installed[0].library_call("out", ("/*.txt",), "replace", None):
            for name in ("a", "new", "newer"):
                io.FileIO(f"out/{name}.txt", "w").write(b"1")
        os.link("out/new.txt", "twin")
        """
    assert run_and_undo(folder, code) == [] and contents(folder) == before


def test_a_change_from_outside_python_is_named_and_its_old_contents_are_kept(folder):
    (warning,) = run_and_undo(folder, "io.FileIO('log.txt', 'w').write(b'edited\\n')")
    assert warning.startswith("warning: log.txt was changed")
    assert (folder / "log.txt").read_text() == "edited\n"
    assert (folder / warning.rpartition(" ")[2]).read_text() == "old log"


def test_unknown_files_in_a_new_folder_are_moved_and_never_deleted(folder):
    (note,) = run_and_undo(folder, "os.mkdir('new'); io.FileIO('new/file', 'w').write(b'precious\\n')")
    assert "is kept under" in note and not (folder / "new").exists()
    assert [path.read_text() for path in folder.glob(".detrain/set-aside-*/*/file")] == ["precious\n"]


def test_a_file_that_cannot_be_backed_up_is_not_written(folder):
    code = """
        import glob
        (scratch,) = glob.glob(".detrain/scratch-*")
        io.FileIO(f"{scratch}/journal", "w")
        try:
            open("log.txt", "w")
        except OSError:
            assert open("log.txt").read() == "old log"
        else:
            raise AssertionError("it was opened")
        os.remove(f"{scratch}/journal")
        """
    assert run_and_undo(folder, code) == []


def test_restore_undoes_a_verify_that_was_killed(folder, capsys):
    before, scratch = contents(folder), Scratch(folder / ".detrain" / "scratch-killed", print)
    (folder / ".detrain" / "runs").mkdir(parents=True)
    code = "import shutil; shutil.rmtree('out'); open('log.txt', 'w').write('x')"
    subprocess.run([sys.executable, "-c", code], env=scratch.environment(LaunchConfig(only=os.devnull)), check=True)
    assert main(["status"]) == 0 and "scratch-killed" in capsys.readouterr().out
    assert main(["restore"]) == 0
    assert before.items() <= contents(folder).items() and not scratch.folder.exists()

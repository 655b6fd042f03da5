# ruff: noqa: F401, F811 - `project` is an imported fixture
import json

from rewriting import ENGINE, ENTRY, project


def places(project, *args):
    return [
        (loop["file"], loop["line"], loop["kind"])
        for loop in json.loads(project.run("scan", "--json", *args).out)["loops"]
    ]


def test_json_is_relative_to_the_working_folder(project, monkeypatch):
    project.write("jobs/train.py", ENTRY)
    project.write("engine.py", ENGINE)
    monkeypatch.chdir("jobs")
    assert places(project, "train.py") == [("train.py", 3, "for"), ("../engine.py", 2, "for")]


def test_lines_are_those_of_the_file_as_it_is(project):
    project.write("train.py")
    project.run("instrument", "train.py")
    lines = project.read("train.py").splitlines()
    assert [lines[line - 1].split()[1] for _, line, _ in places(project, "train.py")] == [b"epoch", b"x"]


def test_evidence(project):
    project.write("train.py", ENTRY)
    project.write("engine.py", ENGINE)
    assert "optimizer-step: optimizer.step()  (engine.py:3, through run)" in project.run("scan", "train.py").out


def test_none_is_not_an_error(project):
    project.write("plot.py", b"for x in y: print(x)\n")
    assert places(project, "plot.py") == []
    assert "no training loop" in project.run("scan", "plot.py").err


def test_what_cannot_be_resumed(project):
    project.write("train.py", ENGINE + b"        yield\n")
    assert "cannot be resumed: run is a generator" in project.run("scan", "train.py").out

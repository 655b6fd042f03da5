# ruff: noqa: F401, F811 - `project` is an imported fixture
import pytest
from rewriting import project

from rewriter import __version__
from rewriter.cli.main import COMMANDS, main


def printed(capsys, *args):
    with pytest.raises(SystemExit) as stop:
        main(args)
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_version_and_help(capsys):
    assert printed(capsys, "--version") == f"detrain-rewrite {__version__}\n"
    assert all(f"  {command} " in printed(capsys, "--help") for command in COMMANDS)


@pytest.mark.parametrize("command", ["instrument", "restore", "scan", "status", "check"])
def test_help_has_examples(capsys, command):
    assert f"  detrain-rewrite {command}" in printed(capsys, "help", command).partition("example")[2]


def test_mistakes_get_one_line(project):
    assert "detrain-rewrite restore" in project.refuse("restor")
    assert "detrain-rewrite instrument train.py" in project.refuse("train.py")
    assert "--help" in project.refuse("restore", "--nonsense")


def test_no_color(project, monkeypatch):
    project.write("[bold]train.py")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    coloured = project.run("scan", "[bold]train.py").out
    assert "\x1b[" in coloured and "[bold]train.py:4" in coloured
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in project.run("scan", "[bold]train.py").out

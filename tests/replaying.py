"""Train a script, and replay it as a user would."""

import functools
import subprocess
import tempfile
from pathlib import Path

import harness
import pytest
from diagnosing import command

from rewriter.cli.main import main
from rewriter.diagnose.replay import private

SHAPES, WRITING = "fixtures/scripts/replay/shapes.py", "fixtures/scripts/replay/writing.py"


def project(folder, script):
    """Instrument the loops that are marked `# wrapped`."""
    path = harness.project(folder, script, instrument=False) / "train.py"
    lines = enumerate(path.read_text().splitlines(), 1)
    assert main(["instrument", str(path), *(f"--loop={path}:{n}" for n, line in lines if "# wrapped" in line)]) == 0
    return folder


def replay(folder, *options, target=("train.py",), **variables):
    return command(folder, "replay", *options, *target, **variables)


def rows(outcome):
    assert outcome.status == 0, outcome.stderr
    return [line.split("\t") for line in outcome.stdout.splitlines()[1:]]


def edit(folder, old, new):
    text = (folder / "train.py").read_text()
    assert old in text
    (folder / "train.py").write_text(text.replace(old, new))


@functools.cache
def has_views():
    folder = Path(tempfile.mkdtemp())
    try:
        (folder / "shared").mkdir()
        return not subprocess.call(private.command_in_view([], folder / "layers", folder / "shared", []))
    finally:
        private.remove(folder)


needs_views = pytest.mark.skipif("not __import__('replaying').has_views()", reason="this system has no private views")

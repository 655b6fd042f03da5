"""A project in a scratch folder, and the commands that rewrite it."""

import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import rewriter.source.insert  # noqa: F401  (loaded once here, and not in every forked child)
from rewriter.cli.main import main
from rewriter.workspace.settings import FIELDS

SCRIPT = b"""\
import torch

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(3):
    for x in loader:
        model(x).backward()
        optimizer.step()
"""
ENTRY = b"from engine import run\n\nfor epoch in range(3):\n    run(loader, optimizer)\n"
ENGINE = b"def run(loader, optimizer):\n    for x in loader:\n        optimizer.step()\n"

_CHANGES_THE_DISK = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod"}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Project:
    def __init__(self, root, capture):
        self.root, self._capture = root, capture

    def write(self, name, data=SCRIPT):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def read(self, name):
        return (self.root / name).read_bytes()

    def append(self, name, data):
        self.write(name, self.read(name) + data)

    def files(self):
        return {str(path.relative_to(self.root)): path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def attempt(self, *args):
        self._capture.readouterr()
        status = main([str(arg) for arg in args])
        return Outcome(status, *self._capture.readouterr())

    def run(self, *args):
        outcome = self.attempt(*args)
        assert outcome.status == 0, outcome
        return outcome

    def refuse(self, *args):
        """Check for one line, exit 2 and no change, and return the line."""
        before = self.files()
        outcome = self.attempt(*args)
        assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1), outcome
        assert self.files() == before
        return outcome.err


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    for name in ("CKPT_DIR", "FORCE_COLOR", "NO_COLOR", "PYTHONPATH", *(name for name, _ in FIELDS.values())):
        monkeypatch.delenv(name, raising=False)
    root = Path(os.path.realpath(tmp_path), "project")
    (root / ".git").mkdir(parents=True)
    monkeypatch.chdir(root)
    return Project(root, capsys)


def start_command(args, at_each_change=lambda: None):
    """Run a command in a forked process, with a callback before each thing that it does to the disk."""
    if pid := os.fork():
        return pid
    status = 70
    try:

        def hook(event, details):
            if event in _CHANGES_THE_DISK or (event == "open" and details[2] & os.O_CREAT):
                at_each_change()

        sys.addaudithook(hook)
        status = main(list(args))
    finally:
        os._exit(status)


def wait_for(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run_with_fault(args, moment, fault):
    """Call `fault` before the command's change number `moment`, and return its exit status."""
    counter = iter(range(10**6))
    return wait_for(start_command(args, lambda: next(counter) == moment and fault()))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)

"""Run cells in a real IPython process, as a notebook's user would, and kill it or press the stop button."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass

from harness import Outcome, environment

LOAD = "%load_ext rewriter"
DATA = "import numpy as np, report\nx, w = np.random.randn(64, 4), np.zeros(4)\nlosses = []"
LOOP = """
for epoch in range(3):
    for rows in np.random.permutation(64).reshape(8, 8):
        gradient = x[rows].T @ (x[rows] @ w - 1) / 8
        w -= 0.1 * gradient
        losses.append(float(gradient.sum()))
        report.step(w)
"""
RESULT = "report.result(w, losses, np.random.rand())"
SHELL = """
import json, signal, sys
from IPython.core.interactiveshell import InteractiveShell
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with Ctrl-C ignored.
shell = InteractiveShell.instance(colors="nocolor")
with open(int(sys.argv[1]), "w", buffering=1) as replies:
    for line in sys.stdin:
        result = shell.run_cell(json.loads(line), store_history=True)
        sys.stdout.flush()
        print(type(result.error_in_exec or result.error_before_exec).__name__, file=replies)
"""


@dataclass
class Output(Outcome):
    error: str = ""
    """The class of the exception that ended the cells, or `died`."""


class Shell:
    """IPython in a process of its own, which works in `folder`."""

    def __init__(self, folder, **variables):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self._stack = contextlib.ExitStack()
        self._files = [self._stack.enter_context(tempfile.NamedTemporaryFile("a")) for _ in range(2)]  # noqa: SIM115
        self._readers = [self._stack.enter_context(open(file.name)) for file in self._files]  # noqa: SIM115
        usual = {"DETRAIN_EVERY": "5steps", "IPYTHONDIR": folder / ".ipython"}
        self._start(environment(**usual | variables), dict(zip(("stdout", "stderr"), self._files, strict=True)))

    def _start(self, variables, streams):
        ours, theirs = os.pipe()
        command = [sys.executable, "-c", SHELL, str(theirs)]
        options = {"cwd": self.folder, "env": variables, "stdin": subprocess.PIPE, "pass_fds": [theirs], "text": True}
        self._process = subprocess.Popen(command, start_new_session=True, **options, **streams)
        os.close(theirs)
        self._replies = self._stack.enter_context(open(ours))  # noqa: SIM115

    def _execute(self, cell):
        print(json.dumps(cell), file=self._process.stdin, flush=True)
        return (self._replies.readline().strip() or "died").replace("NoneType", "")

    def _shut_down(self):
        self._process.communicate(timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._stack:
            self._shut_down()

    def run(self, *cells, stop_at=None, how="kill", error=None):
        """Run cells until one fails. `stop_at` and `how` are as for `harness.train`, and hold for these cells."""
        if stop_at:
            self._execute(f"__import__('os').environ.update(REPORT_STOP_AT={stop_at!r}, REPORT_STOP_BY={how!r})")
            usual = {"int": "KeyboardInterrupt", "crash": "MemoryError"}.get(how, "died")
            error = usual if error is None else error
        found = next(filter(None, (self._execute(textwrap.dedent(cell).lstrip("\n")) for cell in cells)), "")
        stdout, stderr = (re.sub(r"\x1b\[[\d;]*m", "", reader.read()) for reader in self._readers)
        assert found == (error or ""), f"{found}\n{stdout[-3000:]}\n{stderr[-3000:]}"
        if stop_at and found != "died":
            self._execute("__import__('os').environ.pop('REPORT_STOP_AT');")
        return Output(0, stdout, stderr, found)


def reference(shell, folder, cells, warns=False, **variables):
    with shell(folder, **variables) as kernel:
        whole = kernel.run(*cells)
    assert whole.result and "detrain: new run" in whole.stderr, whole.stderr
    assert len(set(whole.steps)) == len(whole.steps), "two steps report the same values"
    assert warns or not whole.warnings, whole.warnings
    return whole


def assert_goes_on(shell, tmp_path, cells, *, kill, stop, again, warns=False, files=None, **variables):
    """Kill the kernel during step `kill`, and run all. Press stop during step `stop`, and run the last `again` cells.

    Return the output of an unbroken notebook, whose folder is `tmp_path / "whole"`. The other's is `broken`.
    """
    for folder in (tmp_path / "whole", tmp_path / "broken"):
        folder.mkdir(exist_ok=True)
        for name, text in (files or {}).items():
            (folder / name).write_text(textwrap.dedent(text))
    whole = reference(shell, tmp_path / "whole", cells, warns, **variables)
    with shell(tmp_path / "broken", **variables) as kernel:
        assert kernel.run(*cells, stop_at=whole.steps[kill - 1]).steps == whole.steps[:kill]
    with shell(tmp_path / "broken", **variables) as kernel:
        second = kernel.run(*cells, stop_at=whole.steps[stop - 1], how="int", error=variables.get("STOPS_BY"))
        first = stop - len(second.steps)
        assert second.resumed and 0 < first <= kill and kill - first <= 10, second.stderr
        assert second.steps == whole.steps[first:stop], second.stderr
        third = kernel.run(*cells[-again:])
    assert (third.steps, third.result) == (whole.steps[stop:], whole.result), third.stderr
    assert warns or not (second.warnings or third.warnings), second.stderr + third.stderr
    return whole

"""The model of tests/file_model.py. FILE_MODEL_CASES sets how many cases are tried."""

import os
import subprocess
import sys

import pytest
from harness import ROOT, environment


# Case 10399: a shell in set-up empties a folder that was there already, C code fills it, and another run does the same.
@pytest.mark.parametrize(("first", "count"), [("0", os.environ.get("FILE_MODEL_CASES", "40")), ("10399", "1")])
def test_files_end_as_in_an_unbroken_run_and_nothing_vanishes(first, count):
    command = [sys.executable, str(ROOT / "tests" / "file_model.py"), first, count]
    done = subprocess.run(command, env=environment(PYTHONHASHSEED=0), capture_output=True, text=True)
    assert done.stdout == f"{count} cases, 0 failed\n", done.stdout + done.stderr

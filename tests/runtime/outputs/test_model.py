"""The model of tests/file_model.py. FILE_MODEL_CASES sets how many cases are tried."""

import os
import subprocess
import sys

from harness import ROOT, environment


def test_files_end_as_in_an_unbroken_run_and_nothing_vanishes():
    count = os.environ.get("FILE_MODEL_CASES", "40")
    command = [sys.executable, str(ROOT / "tests" / "file_model.py"), "0", count]
    done = subprocess.run(command, env=environment(PYTHONHASHSEED=0), capture_output=True, text=True)
    assert done.stdout == f"{count} cases, 0 failed\n", done.stdout + done.stderr

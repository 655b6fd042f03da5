"""Environments in Gymnasium's worker processes. tests/libraries has the other ways to start them."""

import sys

import pytest
from harness import assert_resumes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("options", "how"), [("ahead", "term-all"), ("renewed", "kill-one")])
def test_workers_resume(tmp_path, options, how):
    command = (sys.executable, "train.py", "fork", options)
    assert_resumes(tmp_path, "fixtures/scripts/environments/workers.py", (3, 9), every=2, how=how, command=command)

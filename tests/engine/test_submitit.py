import sys

import pytest
from harness import project, train
from launchers import ENGINES

pytest.importorskip("submitit")
pytestmark = pytest.mark.slow


def test_a_job_that_submitit_requeues_goes_on_where_it_was_given_notice(tmp_path):
    outcomes = []
    for name, notice in (("whole", "99"), ("broken", "5")):
        folder = project(tmp_path / name, f"{ENGINES}/submitted", "--loop", f"{tmp_path / name / 'train.py'}:12")
        outcomes.append(train(folder, notice, command=(sys.executable, "submit.py"), every=None))
    whole, broken = outcomes
    assert broken.stdout == whole.stdout and whole.stdout.endswith(" 12\n")
    assert "resuming from step 6" in broken.stderr
    assert (tmp_path / "broken" / "steps.txt").read_text() == (tmp_path / "whole" / "steps.txt").read_text()

import pytest
from harness import assert_resumes
from launchers import ENGINES, ranks

pytestmark = pytest.mark.slow
SCRIPT = f"{ENGINES}/accelerate_loop.py"


def test_one_process_keeps_its_numbers_and_the_batch_that_was_fetched_ahead(tmp_path):
    assert_resumes(tmp_path, SCRIPT, kills=(5, 9), how="term", seeded=True)


def test_two_processes_resume_in_the_middle_of_an_accumulation(tmp_path):
    assert_resumes(tmp_path, SCRIPT, kills=(9,), every=1, redo=3, command=ranks(2, "torch._dynamo"))

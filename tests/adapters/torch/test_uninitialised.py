import pytest
from harness import assert_resumes


@pytest.mark.slow
def test_buffers_that_are_never_written_do_not_pass_for_changed_data(tmp_path):
    assert_resumes(tmp_path, "fixtures/scripts/uninitialised/with_torch.py", [6], how="term")

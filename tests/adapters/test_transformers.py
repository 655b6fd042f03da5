import pytest
from harness import assert_resumes
from launchers import ENGINES

pytestmark = pytest.mark.slow


def test_train_resumes_from_the_last_first_and_only_update_of_an_epoch_and_skips_a_finished_trainer(tmp_path):
    assert_resumes(tmp_path, f"{ENGINES}/transformers_full.py", kills=(5, 11, 17), how="term", every=4)

import pytest
from harness import assert_resumes
from launchers import ENGINES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("script", "how"), [("lightning_devices.py", "term"), ("fabric.py", "kill")])
def test_a_script_that_starts_its_other_rank_itself_resumes(tmp_path, script, how):
    assert_resumes(tmp_path, f"{ENGINES}/{script}", kills=(6,), how=how, every=1, redo=0 if how == "term" else 3)

import pytest
from harness import assert_resumes
from launchers import ENGINES

pytestmark = pytest.mark.slow


def test_fit_resumes_from_the_last_first_and_only_batch_of_an_epoch_and_skips_a_finished_fit(tmp_path):
    _, runs = assert_resumes(tmp_path, f"{ENGINES}/lightning_full.py", kills=(7, 15, 23), how="term", every=5)
    assert runs[0].status == 143
    whole, broken = ((tmp_path / side / "logs" / "lightning_logs") for side in ("whole", "broken"))
    assert [path.name for path in broken.iterdir()] == ["version_0"]
    assert (broken / "version_0" / "metrics.csv").read_text() == (whole / "version_0" / "metrics.csv").read_text()

import pytest
from harness import assert_resumes

pytestmark = pytest.mark.slow


def test_kept_figures_end_with_the_same_pixels(tmp_path):
    pytest.importorskip("matplotlib")
    assert_resumes(tmp_path, "fixtures/scripts/state/figures.py", (6,), how="term", seeded=True)

import pytest
from harness import assert_resumes

pytestmark = pytest.mark.slow

SCRIPTS = "fixtures/scripts/tensorflow"


def test_fit_on_each_kind_of_data(tmp_path):
    # A signal saves at the very step: an epoch's first batch, a generator's last, a PyDataset's first, an only batch,
    # and two batches at a time.
    _, runs = assert_resumes(tmp_path, f"{SCRIPTS}/keras_fits.py", kills=(4, 12, 18, 21, 25), how="term")
    assert "Epoch 1/9" not in runs[1].stdout
    assert "Epoch 2/9" in runs[1].stdout
    assert "Epoch 3/9" not in runs[2].stdout, "a finished fit ran again"


def test_fit_with_the_torch_backend(tmp_path):
    assert_resumes(tmp_path, f"{SCRIPTS}/keras_on_torch.py", kills=(11,))

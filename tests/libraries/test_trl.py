"""TRL's trainer is the Transformers `Trainer`, with sums of its own that it logs every few steps."""

import pytest
from harness import assert_resumes

pytestmark = pytest.mark.libraries


def test_lora_with_mlflow(tmp_path):
    assert_resumes(tmp_path, "fixtures/scripts/libraries/trl_lora.py", [9], every=3)

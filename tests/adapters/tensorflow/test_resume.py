import json

import pytest
from harness import assert_resumes, project, train

pytestmark = pytest.mark.slow

SCRIPTS = "fixtures/scripts/tensorflow"


def test_eager_and_compiled_loops_and_folds(tmp_path):
    # After the script's own checkpoint; on a compiled epoch's last batch; in a fold whose elder is used again.
    assert_resumes(tmp_path, f"{SCRIPTS}/custom_loops.py", kills=(4, 9, 19), how="term")
    kept = [sorted(path.name for path in (tmp_path / run / "own").iterdir()) for run in ("whole", "broken")]
    assert kept[0] == kept[1]


def test_pipelines(tmp_path):
    assert_resumes(tmp_path, f"{SCRIPTS}/pipelines.py", kills=(9,))


def test_mirrored_strategy(tmp_path):
    assert_resumes(tmp_path, f"{SCRIPTS}/mirrored.py", kills=(5, 12))


def test_what_stays_inexact_is_named_and_no_work_is_lost(tmp_path):
    loops = [f"--loop={tmp_path / 'train.py'}:{line}" for line in (21, 33)]
    folder = project(tmp_path, f"{SCRIPTS}/inexact.py", *loops)
    stopped = train(folder, every=1, TF_NUM_INTRAOP_THREADS=3)
    said = "\n".join(stopped.warnings)
    assert "`session` at train.py:" in said
    assert "`queue` at train.py:" in said
    assert "UniformCandidateSampler in the graph `train_step`" in said
    assert "inside a `tf.function` is not being saved" in said
    assert "[tensorflow-retrace]" not in said

    resumed = train(folder, every=1, TF_NUM_INTRAOP_THREADS=1)
    assert resumed.resumed
    assert len(resumed.steps) == 3
    assert "`train_step` now holds the number 0.25" in "\n".join(resumed.warnings)
    assert json.loads(resumed.stdout.splitlines()[-1]) == {"total": 6.0, "threads": 3}


def test_pytorch_keeps_its_numbers_when_tensorboard_imports_tensorflow(tmp_path):
    script = f"{SCRIPTS}/torch_with_tensorboard.py"
    ours, plain = (
        train(project(tmp_path / "ours", script)),
        train(project(tmp_path / "plain", script, instrument=False)),
    )
    assert ours.status == 0, ours.stderr
    assert not ours.warnings
    assert (ours.steps, ours.result) == (plain.steps, plain.result)

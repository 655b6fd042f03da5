"""Libraries whose training loop is their own, and is wrapped in memory."""

import importlib.util

import pytest
from harness import assert_resumes, project, train

pytestmark = pytest.mark.libraries
SCRIPTS = "fixtures/scripts/libraries"


@pytest.mark.parametrize(("algorithm", "how"), [("dqn", "kill"), ("sac", "term"), ("td3", "crash")])
def test_stable_baselines_off_policy(tmp_path, algorithm, how):
    script = f"{SCRIPTS}/sb3_off_policy.py"
    assert_resumes(tmp_path, script, [13, 25], every=3, how=how, seeded=True, ALGORITHM=algorithm)


def test_stable_baselines_on_policy(tmp_path):
    _, runs = assert_resumes(tmp_path, f"{SCRIPTS}/sb3_on_policy.py", [6, 16], every=3, seeded=True)
    assert "matched" in runs[1].stderr
    assert sorted(path.name for path in (tmp_path / "broken" / "board").iterdir()) == ["PPO_1", "PPO_2"]


@pytest.mark.parametrize("how", ["kill", "term"])
def test_ignite(tmp_path, how):
    """It stops in an epoch, on an epoch's last batch, and on the last batch before early stopping."""
    assert_resumes(tmp_path, f"{SCRIPTS}/ignite_events.py", [7, 15, 19], every=2, how=how, seeded=True)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosters(tmp_path, library):
    whole = train(project(tmp_path / "count", f"{SCRIPTS}/boosters.py"), LIBRARY=library)
    last = len(whole.steps)
    kills = [5, 13, last - 14, last - 10, last - 3]
    _, runs = assert_resumes(tmp_path, f"{SCRIPTS}/boosters.py", kills, every=2, LIBRARY=library)
    assert "seeded anew" in whole.stderr and any("matched" in run.stderr for run in runs)


@pytest.mark.parametrize("storage", ["memory", "sqlite", "journal"])
def test_optuna(tmp_path, storage):
    assert_resumes(tmp_path, f"{SCRIPTS}/optuna_study.py", [5, 12, 16], every=2, STORAGE=storage)


def test_lightning_cli(tmp_path):
    assert_resumes(tmp_path, f"{SCRIPTS}/lightning_cli.py", [8], how="term", seeded=True)
    assert [path.name for path in (tmp_path / "broken" / "lightning_logs").iterdir()] == ["version_0"]


@pytest.mark.parametrize("script", ["sklearn_mlp", "skorch_net", "mmengine_runner", "fastai_learner"])
def test_libraries_whose_adapter_only_names_functions(tmp_path, script):
    if script == "fastai_learner" and not importlib.util.find_spec("fastai"):
        pytest.skip("fastai needs torchvision, so it is not in the extra; install it with --no-deps")
    assert_resumes(tmp_path, f"{SCRIPTS}/{script}.py", [7, 18], every=3, seeded=True)

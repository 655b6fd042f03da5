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


@pytest.mark.parametrize("script", ["sklearn_mlp", "skorch_net", "fastai_learner"])
def test_libraries_whose_adapter_only_names_functions(tmp_path, script):
    if script == "fastai_learner" and not importlib.util.find_spec("fastai"):
        pytest.skip("fastai needs torchvision, so it is not in the extra; install it with --no-deps")
    assert_resumes(tmp_path, f"{SCRIPTS}/{script}.py", [7, 18], every=3, seeded=True)


@pytest.mark.parametrize("by", ["epoch", "iteration"])
def test_mmengine(tmp_path, by):
    assert_resumes(tmp_path, f"{SCRIPTS}/mmengine_runner.py", [7, 18], every=3, seeded=True, BY=by)


UPDATES = """
import lightgbm, numpy as np, xgboost, report
rng = np.random.default_rng(0)
x = rng.normal(size=(1500, 6))
y = np.abs(x.sum(1))
labels = {{"binary": y > 2, "multiclass": np.digitize(y, [1, 3]), "binary:logistic": y > 2}}
light, extreme = [], []
for settings in {light}:
    data = lightgbm.Dataset(x, labels.get(settings.get("objective"), y), params={{"verbose": -1}})
    light.append(lightgbm.Booster({{"verbose": -1, "num_threads": 1, "num_leaves": 7, **settings}}, data))
for settings in {extreme}:
    data = xgboost.DMatrix(x, labels.get(settings.get("objective"), y))
    extreme.append((xgboost.Booster({{"nthread": 1, **settings}}, [data]), data))
for step in range(9):
    for booster in light:
        booster.update()
    for bst, data in extreme:
        bst.update(data, step)
    {extra}
    report.step([each.predict(x) for each in light], [each.predict(data) for each, data in extreme])
texts = [lightgbm.Booster(model_str=each.model_to_string()).model_to_string() for each in light]
report.result(texts, [repr(each.eval_train()) for each in light])
"""
BAGS = {"bagging_fraction": 0.4, "bagging_freq": 3}


def updates(light=(), extreme=(), extra="pass"):
    return UPDATES.format(light=light, extreme=extreme, extra=extra)


def test_every_way_of_sampling_resumes(tmp_path):
    light = [
        {"objective": "multiclass", "num_class": 3, "feature_fraction": 0.6, **BAGS},
        {"objective": "binary", "pos_bagging_fraction": 0.5, "bagging_freq": 2},
        {"objective": "poisson", "feature_fraction_bynode": 0.5, "extra_trees": True},
        {"objective": "l1", "eta": 0.123456789, "min_gain_to_split": 30, **BAGS},
    ]
    extreme = [
        {"subsample": 0.6, "colsample_bytree": 0.8, "colsample_bylevel": 0.8, "colsample_bynode": 0.8},
        {"objective": "binary:logistic", "tree_method": "approx", "subsample": 0.6},
        {"tree_method": "exact", "subsample": 0.6, "num_parallel_tree": 2},
        {"booster": "dart", "rate_drop": 0.4},
        {"booster": "gblinear", "feature_selector": "shuffle"},
        {"booster": "gblinear", "alpha": 1e-7, "lambda": 1.1912691988876955e-08},  # Its own settings misspell these.
    ]
    relabel = "step % 3 or data.set_label(rng.random(1500))"
    assert_resumes(tmp_path, updates(light, extreme, relabel), [5], every=2)


def test_models_that_do_not_sample_keep_their_numbers(tmp_path):
    settings = {"objective": "binary", "deterministic": True, "force_row_wise": True}
    whole, _ = assert_resumes(tmp_path, updates([settings], [{}]), [5], every=2, seeded=True)
    assert "seeded anew" not in whole.stderr


def test_hidden_state_is_named_and_training_goes_on(tmp_path):
    light = [{"boosting": "dart", "objective": "binary"}, {"boosting": "rf", **BAGS}, {"boosting": "goss", "eta": 0.5}]
    late = "step == 1 and light[0].add_valid(lightgbm.Dataset(x, y > 2, reference=light[0].train_set), 'late')"
    late += "; data.set_weight(rng.random(1500))"
    script = updates(light, [{"tree_method": "approx", "subsample": 0.5}], late)
    folder = project(tmp_path, script)
    whole = train(folder)
    assert whole.steps == train(folder, every=1).steps, "saving disturbed the training"
    for words in ("boosting=dart", "boosting=rf", "=goss", "`approx`", "`set_weight`", "valid_sets[0]"):
        assert any(words in line for line in whole.warnings), whole.warnings
    train(folder, stop_at=whole.steps[4], how="term")
    rest = train(folder)
    assert (rest.status, len(rest.steps)) == (0, 4), rest.stderr


STRETCHES = """
import lightgbm, numpy as np, xgboost, report
x = np.random.default_rng(0).normal(size=(300, 5))
data, rows = xgboost.DMatrix(x, x.sum(1)), lightgbm.Dataset(x, x.sum(1), free_raw_data=False)
extreme = light = None
settings = {"subsample": 0.7, "subsample_freq": 1, "colsample_bytree": 0.7, "nthread": 1, "verbosity": 0}
for stretch in range(6):
    extreme = xgboost.train(settings, data, 2, xgb_model=extreme)
    fresh = xgboost.train({**settings, "seed": stretch}, data, 2)
    light = lightgbm.train(settings, rows, 2, init_model=light)
    report.step(extreme.predict(data), fresh.predict(data), light.predict(x))
report.result(light.model_to_string())
"""


def test_boosters_that_go_on_a_stretch_at_a_time(tmp_path):
    whole, _ = assert_resumes(tmp_path, STRETCHES, [2, 5])
    assert train(tmp_path / "whole", every=None).steps == whole.steps, "saving disturbed the training"

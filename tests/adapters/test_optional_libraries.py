"""Libraries that the test environment does not install. Each test runs where its library is there."""

import importlib.util

import pytest
from harness import assert_resumes, project, train

pytestmark = pytest.mark.slow

SCRIPT = """
import numpy as np, report
rng = np.random.default_rng(0)
x, w, lr = rng.normal(size=(200, 4)), np.zeros(4), 0.1
{}
for step in range(6):
    grad = w - x[step]
    w -= lr * grad
    {}
report.result(w)
"""
CASES = {
    "xgboost": (
        "import xgboost; data = xgboost.DMatrix(x, x.sum(1)); booster = xgboost.Booster({'nthread': 1}, [data])",
        "step % 3 or data.set_weight(rng.random(200)); booster.update(data, step); report.step(booster.predict(data))",
    ),
    "lightgbm": (
        "import lightgbm; data, booster = lightgbm.Dataset(x, x.sum(1), free_raw_data=False), None",
        "step % 3 or data.set_weight(rng.random(200)); "
        "booster = lightgbm.train({'verbose': -1, 'num_threads': 1}, data, 2, init_model=booster); "
        "report.step(booster.predict(x))",
    ),
    "pygame": (
        "import pygame; screen, ball, dots = pygame.Surface((9, 9)), pygame.Rect(0, 0, 2, 2), []",
        "dots.append(pygame.Surface((3, 1), depth=24)); dots[-1].fill((step, 9, 9)); ball.move_ip(1, 1); "
        "screen.blit(dots[step // 2], ball); report.step(pygame.image.tobytes(screen, 'RGB'))",
    ),
}


@pytest.mark.parametrize("library", CASES)
def test_objects_that_lie_in_c_resume(tmp_path, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    assert_resumes(tmp_path, SCRIPT.format(*CASES[library]), (5,), how="term")


@pytest.mark.parametrize(
    ("step", "warns"),
    [
        ("booster.update(data, step)", True),
        ("booster = xgboost.train(settings, data, 2, xgb_model=booster)", True),
        ("booster = xgboost.train({**settings, 'seed_per_iteration': True}, data, 2, xgb_model=booster)", False),
        ("booster = xgboost.train(settings, data, 2)", False),
    ],
)
def test_xgboost_is_named_when_it_samples_across_steps(tmp_path, step, warns):
    if not importlib.util.find_spec("xgboost"):
        pytest.skip("xgboost is not installed")
    set_up = (
        "import xgboost; data, settings = xgboost.DMatrix(x, x.sum(1)), {'nthread': 1, 'subsample': 0.5}; "
        "booster = xgboost.Booster(settings, [data])"
    )
    run = train(project(tmp_path, SCRIPT.format(set_up, step)))
    assert run.status == 0 and "Exception ignored" not in run.stderr, run.stderr
    assert ["`subsample`" in line and "[library-random]" in line for line in run.warnings] == [True] * warns

"""Libraries that the test environment does not install. Each test runs where its library is there."""

import importlib.util

import pytest
from harness import assert_resumes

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

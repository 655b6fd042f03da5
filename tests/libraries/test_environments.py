"""Vector environments, however their workers start, and Atari's emulator."""

import sys

import pytest
from harness import assert_resumes, project, train

pytestmark = pytest.mark.libraries
SCRIPTS = "fixtures/scripts/environments"


@pytest.mark.parametrize("options", ["fork piped ahead", "forkserver uncopied same-step", "spawn piped renewed"])
def test_gymnasiums_workers(tmp_path, options):
    command = (sys.executable, "train.py", *options.split())
    assert_resumes(tmp_path, f"{SCRIPTS}/workers.py", (3, 8, 10), how="term-all", command=command)


@pytest.mark.parametrize(("way", "how"), [("here", "kill"), ("spawn", "term-all"), ("baselines", "term-all")])
def test_atari(tmp_path, way, how):
    """It stops while the actions since the game was loaded are all kept, and later."""
    command = (sys.executable, "train.py", way)
    assert_resumes(tmp_path, f"{SCRIPTS}/atari.py", (2, 23), how=how, command=command)


OWN_VECTOR = """
    import ale_py, gymnasium as gym, numpy as np
    envs = gym.make_vec("ALE/Breakout-v5", 2)
    envs.reset(seed=0)
    w = 0.0
    for step in range(4):
        grad = w - envs.step(np.zeros(2, int))[0].mean()
        w -= 0.1 * grad
"""


def test_ales_own_vector_environment_is_named(tmp_path):
    run = train(project(tmp_path, OWN_VECTOR), every=2)
    assert run.status == 0 and "does not show its emulators" in run.warnings[0], run.stderr

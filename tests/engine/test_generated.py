"""Generated scripts, stopped at random steps. `make fuzz` runs 200 of them."""

import os
import random

import pytest
from harness import assert_resumes
from programs import generate

SEEDS = range(int(os.environ.get("FIRST_PROGRAM", 0)), int(os.environ.get("PROGRAMS", 8)))


@pytest.mark.parametrize("seed", [pytest.param(s, marks=[pytest.mark.slow] * (s % 3 == 2)) for s in SEEDS])
def test_a_generated_script_resumes_to_the_same_bits(tmp_path, seed):
    script, words = generate(seed)
    print(words)
    draw = random.Random(seed)
    kills = (draw.randint(3, 8), draw.randint(10, 15))
    every, how = draw.choice([1, 2, 3]), draw.choice(["kill", "kill", "crash", "term"])
    assert_resumes(tmp_path, script, kills, every=every, how=how, timeout=90)

"""`replay` with several ranks, with trackers, and with PyTorch as in its guide."""

import harness
import pytest
from diagnosing import assert_refused, contents
from guides import follow
from launchers import ranks
from replaying import project, replay, rows

pytestmark = pytest.mark.slow

RANKS = """
import os, random
rank, w = int(os.environ["RANK"]), 0.0
log = open(f"rank{rank}.txt", "w")
for step in range(12):  # wrapped
    w += random.random()
    print(w, file=log, flush=True)
"""
TRACKED = """
import random, wandb
from tensorboard.summary import Writer
run, board, w = wandb.init(project="test", mode="offline"), Writer("board"), 0.0
for step in range(8):  # wrapped
    w += random.random()
    run.log({"w": w})
    board.add_scalar("w", w, step)
    board.flush()
    print("w", w)
run.finish()
"""


def test_rank_zero_gives_the_rows_and_any_rank_may_stop_them(tmp_path):
    harness.train(project(tmp_path, RANKS), command=ranks(2), DETRAIN_KEEP=5)
    logged, before = [(tmp_path / f"rank{rank}.txt").read_text().split() for rank in (0, 1)], contents(tmp_path)
    done = replay(tmp_path, "--steps=7:", "--print=w", f"--until=w == {logged[1][8]}", target=("--", *ranks(2)))
    assert [value for _, value in rows(done)] == logged[0][6:9] and "holds at step 9 on rank 1" in done.stderr
    assert_refused(replay(tmp_path), "the run had 2 ranks, and this command starts 1")
    assert contents(tmp_path) == before


def test_the_guide_runs_as_it_is_written(tmp_path):
    assert 80 < int(follow(harness.ROOT / "docs/replay.md", tmp_path)["step"]) <= 120


def test_trackers_get_nothing(tmp_path):
    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline", "HOME": tmp_path}
    whole = harness.train(project(tmp_path, TRACKED), DETRAIN_KEEP=5, **quiet)
    logged, before = [line[2:] for line in whole.stdout.splitlines() if line.startswith("w ")], contents(tmp_path)
    done = replay(tmp_path, "--steps=7:", "--print=w", "--print=run.settings.mode", **quiet)
    assert rows(done) == [["7", logged[6], "disabled"], ["8", logged[7], "disabled"]]
    assert contents(tmp_path) == before

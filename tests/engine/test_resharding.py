"""Another number of ranks, and the export of a whole model. tests/wide/ has many more shapes of script."""

import json
import shutil

import pytest
from elastic import SCRIPT, assert_hands_over, launcher, stored
from harness import ROOT, project, runs
from hypothesis import given
from hypothesis import strategies as st

from rewriter.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launch():
    with launcher() as launch:
        yield launch


def test_a_restarted_job_follows_its_ranks_from_two_to_one_and_back(launch, tmp_path):
    folder, job = project(tmp_path / "project", SCRIPT), {"SHAPE": "ddp", "SLURM_JOB_ID": 7, "every": 1}
    first = launch(folder, 2, DIE_IN=6, **job)
    [run] = runs(folder)
    before = stored(run)
    alone = launch(folder, 1, DIE_IN=7, SLURM_RESTART_COUNT=1, **job)
    last = launch(folder, 2, SLURM_RESTART_COUNT=2, **job)
    assert_hands_over([first, alone, last])
    assert (alone.numbers[0], last.numbers[0]) == (6, 7) and stored(run) == before
    assert [len(each.warnings) for each in (alone, last)] == [1, 1] and "from 1 to 2" in last.warnings[0]
    assert len(set(last.of_step(7, "noise"))) == 2 and len(set(last.of_step(7, "common"))) == 1
    assert (folder / "logs/rank0.txt").read_text().split() == [str(step) for step in range(1, 13)]
    assert (folder / "logs/rank1.txt").read_text().split() == [str(step) for step in range(1, 13) if step != 6]


@pytest.mark.parametrize("shape", ["fsdp2", "fsdp1 orig"])
def test_shards_are_cut_anew_and_exported_whole(launch, tmp_path, monkeypatch, shape):
    import ranked
    from safetensors.torch import load_file
    from torch import nn

    folder, job = project(tmp_path / "project", SCRIPT), {"SHAPE": shape, "every": 3}
    jobs = [launch(folder, 2, DIE_IN=7, **job), launch(folder, 3, DETRAIN_RESUME="force", **job)]
    assert_hands_over(jobs)
    assert len(jobs[1].warnings) == 1
    monkeypatch.chdir(folder)
    assert main(["checkpoints", "export", "model", "--full"]) == 0
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 1))
    model.load_state_dict(load_file("model.safetensors"), strict=True)
    assert ranked.digest(model.state_dict().values()) == jobs[1].final("weights")


def test_the_sample_of_version_1_goes_on_with_three_ranks(launch, tmp_path):
    import torch

    sample = ROOT / "fixtures/formats/shares-1"
    described = json.loads((sample / "sample.json").read_text())
    if not torch.__version__.startswith(described["needs"]["torch"]):
        pytest.skip("it holds the private objects of another version of torch")
    folder = shutil.copytree(sample, tmp_path / "sample")
    job = launch(folder, 3, CKPT_DIR="store", DETRAIN_RESUME="force", DETRAIN_TRUST=1)
    assert (job.steps, job.result) == (described["steps"], described["result"]), job.stderr


@pytest.fixture(autouse=True)
def ranked_is_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "fixtures/lib")


def test_dealing_gives_each_sample_once_and_every_rank_as_many_batches():
    from rewriter.adapters.torch.dealing import deal

    @given(st.integers(0, 60), st.integers(1, 7), st.integers(1, 6), st.booleans())
    def check(count, ranks, size, drop_last):
        hands = [deal(list(range(count)), rank, ranks, size, drop_last) for rank in range(ranks)]
        batches = [batch for hand in hands for batch in hand]
        dealt = sorted(index for batch in batches for index in batch)
        assert len(set(map(len, hands))) == 1 and all(0 < len(batch) <= size for batch in batches)
        if drop_last:
            assert dealt == list(range(count - count % (ranks * size)))
        elif count >= len(batches):
            assert dealt == list(range(count))
        else:
            assert set(dealt) == set(range(count)) and len(dealt) < count + ranks

    check()

import pytest
from harness import assert_resumes, project, reference, train
from launchers import ENGINES, ranks, torchrun

from rewriter import store

pytestmark = pytest.mark.slow
THREE = ranks(3, "torch._dynamo")


def test_ddp_at_three_ranks_heals_under_torchrun_with_its_buckets_as_they_were(tmp_path):
    whole = reference(project(tmp_path / "whole", f"{ENGINES}/ddp.py"), command=THREE)
    folder = project(tmp_path / "broken", f"{ENGINES}/ddp.py")
    # After one step the buckets are yet to be regrouped.
    first = train(folder, command=THREE, every=1, stop_at=whole.steps[1], how="crash")
    assert first.status != 0 and first.steps == whole.steps[:2]
    healed = train(folder, command=torchrun(3, "--max-restarts=1"), every=1, DIE="0 2 1 3")
    assert healed.status == 0 and healed.stderr.count("detrain: resuming") == 2, healed.stderr
    assert list(dict.fromkeys(healed.steps)) == whole.steps[1:]
    assert len(healed.steps) <= len(whole.steps) + 2
    assert healed.result == whole.result


@pytest.mark.parametrize("script", ["fsdp.py", "fsdp_flat.py"])
def test_fsdp_waits_for_its_gradients_to_be_reduced_and_resumes(tmp_path, script):
    if script == "fsdp.py" and not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this release's FSDP2 needs a GPU")
    assert_resumes(
        tmp_path, f"{ENGINES}/{script}", kills=(9,), how="term-all", every=None, command=ranks(2, "torch._dynamo")
    )


def test_ranks_that_the_script_spawns_resume_and_a_finished_group_is_not_trained_again(tmp_path):
    assert_resumes(tmp_path, f"{ENGINES}/spawn.py", kills=(10,), how="term-all")
    assert [run.record["state"] for run in store.list_runs(tmp_path / "broken" / ".detrain")] == ["finished"] * 3


MADE_LATE = """
    import torch, report
    torch.distributed.init_process_group("gloo")
    model = None
    for step in range(6):
        model = model or torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
        model(torch.randn(2, 4)).sum().backward()
        model.module.weight.data -= 0.1 * model.module.weight.grad
        report.step(model)
    report.result(model)
    torch.distributed.destroy_process_group()
"""


def test_ddp_that_is_made_inside_the_loop_goes_on_averaging(tmp_path):
    assert_resumes(tmp_path, MADE_LATE, kills=(3,), how="term-all", every=None, command=ranks(2, "torch._dynamo"))


BY_HAND = """
    import os, sys, torch
    import torch.distributed as dist
    if len(sys.argv) == 1:
        other = os.spawnv(os.P_NOWAIT, sys.executable, [sys.executable, __file__, "1"])
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=len(sys.argv) - 1, world_size=2)
    weight = torch.zeros((), requires_grad=True)
    for step in range(6):
        (weight - 1).pow(2).backward()
        dist.all_reduce(weight.grad)
        weight.data -= 0.1 * weight.grad
    if len(sys.argv) == 1:
        os.waitpid(other, 0)
"""


def test_ranks_that_nothing_announced_are_not_saved_one_by_one(tmp_path):
    outcome = train(project(tmp_path, BY_HAND), every=1)
    assert outcome.status == 0 and len(outcome.warnings) == 2, outcome.stderr
    assert all("set RANK and WORLD_SIZE" in warning for warning in outcome.warnings)
    assert not any(run.checkpoints() for run in store.list_runs(tmp_path / ".detrain"))

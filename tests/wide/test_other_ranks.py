"""Every shape of script that we know of, on another number of ranks: it goes on rightly, or says why it cannot."""

import shutil
import textwrap

import pytest
from buckets import cloud_for
from elastic import SCRIPT, Job, assert_hands_over, launcher, stored
from harness import ROOT, project, runs, train
from launchers import torchrun

from rewriter.cli.main import main

FORCE = {"DETRAIN_RESUME": "force"}


@pytest.fixture(scope="module")
def launch():
    with launcher() as launch:
        yield launch


@pytest.mark.parametrize(
    ("shape", "before", "after", "last"),
    [
        ("ddp", 2, 3, 6),
        ("ddp", 3, 2, 4),
        ("ddp", 2, 3, 1),
        ("ddp ragged", 2, 3, 10),
        ("ddp ragged", 3, 2, 7),
        ("ddp workers lasting", 3, 1, 6),
        ("ddp workers lasting", 1, 2, 6),
        ("ddp accumulate", 2, 3, 5),
        ("fsdp2", 3, 1, 6),
        ("fsdp2", 1, 2, 8),
        ("fsdp2 accumulate wide", 3, 2, 5),
        ("fsdp2 hybrid", 4, 2, 6),
        ("fsdp1", 2, 3, 6),
        ("fsdp1", 3, 1, 6),
        ("fsdp1 accumulate wide", 1, 2, 5),
        ("fsdp1 orig", 3, 1, 6),
        ("fsdp1 orig", 1, 3, 6),
        ("fsdp1 orig accumulate wide", 3, 2, 5),
    ],
)
def test_one_change(launch, tmp_path, shape, before, after, last):
    folder, job = project(tmp_path / "project", SCRIPT), {"SHAPE": shape, "every": last}
    jobs = [launch(folder, before, DIE_IN=last + 1, **job), launch(folder, after, **FORCE, **job)]
    assert_hands_over(jobs, 50 if "ragged" in shape else 48)
    assert jobs[1].numbers[0] == last + 1 and len(jobs[1].warnings) == 1, jobs[1].stderr
    assert len(set(jobs[1].of_step(last + 1, "noise"))) == after
    ends = {fact["epoch"]: fact["length"] - fact["index"] for fact in jobs[1].facts if "step" in fact}
    assert set(ends.values()) == {1}, "`enumerate` does not end where the loader does"
    for rank in range(max(before, after)):
        steps = [step for step in range(1, jobs[1].numbers[-1] + 1) if rank < (before if step <= last else after)]
        assert (folder / f"logs/rank{rank}.txt").read_text().split() == list(map(str, steps))
    if "ragged" not in shape and not ("ddp" in shape and 1 in (before, after)):  # Else the batches are others.
        old = launch(folder, before, **job)  # The old run still goes on, exactly.
        assert old.numbers[0] == last + 1 and not old.warnings, old.stderr
        assert old.of_step(last + 1, "before") == jobs[0].of_step(last + 1, "before")
        assert jobs[1].final("total") == pytest.approx(old.final("total"), abs=2e-3 if "wide" in shape else 1e-4)


@pytest.mark.parametrize("shape", ["ddp workers", "ddp workers lasting ragged", "fsdp2", "fsdp1 orig"])
def test_after_a_change_the_run_resumes_exactly_and_may_change_again(launch, tmp_path, shape):
    folder, job = project(tmp_path / "project", SCRIPT), {"SHAPE": shape, "every": 1}
    start = 8 if "ragged" in shape else 6
    first = launch(folder, 3, DIE_IN=start, **job)
    twin = shutil.copytree(folder, tmp_path / "twin")
    whole = launch(twin, 2, **FORCE, **job)
    unsaved = launch(folder, 2, DIE_IN=start, **FORCE, **job)
    second = launch(folder, 2, DIE_IN=start + 1, **job)  # The change need not be asked for twice.
    assert unsaved.numbers == [start] and second.numbers == [start, start + 1] and len(runs(folder)) == 2
    again = shutil.copytree(folder, tmp_path / "again")
    third = launch(folder, 2, **job)
    assert third.final("weights") == whole.final("weights") and not third.warnings, third.stderr
    assert all((folder / "logs" / log.name).read_text() == log.read_text() for log in (twin / "logs").iterdir())
    assert "on 2 ranks this run has reached step" in launch(shutil.copytree(again, tmp_path / "old"), 3, **job).stderr
    assert_hands_over([first, second, launch(again, 4, **FORCE, **job)], 50 if "ragged" in shape else 48)


@pytest.mark.parametrize("shape", ["ddp", "fsdp2"])
def test_in_a_bucket_with_a_new_machine_each_time(launch, tmp_path, monkeypatch, shape):
    with cloud_for(monkeypatch) as cloud:
        job = {"SHAPE": shape, "every": 1, "DIE_AFTER": 3, "DETRAIN_LEASE": 3, **FORCE, **cloud.variables}
        jobs = [
            launch(folder := project(tmp_path / f"machine{index}", SCRIPT), ranks, DIE_IN=step, **job)
            for index, (ranks, step) in enumerate([(3, 6), (2, 8), (2, 10), (4, None)])
        ]
        assert_hands_over(jobs)
        assert [len(each.warnings) for each in jobs] == [0, 1, 0, 1], [each.warnings for each in jobs]
        assert (folder / "logs/rank2.txt").read_text().split() == list(map(str, [1, 2, 3, 4, 5, 10, 11, 12]))
        (tmp_path / "laptop").mkdir()
        monkeypatch.chdir(tmp_path / "laptop")
        assert main(["checkpoints", "export", "model", "--full"]) == 0
        assert total("model.safetensors") == pytest.approx(jobs[-1].final("total"), abs=1e-9)


def total(file):
    from safetensors.numpy import load_file

    return sum(array.astype(float).sum() for array in load_file(file).values())


@pytest.mark.parametrize("shape", ["ddp wide", "fsdp2 wide unalike", "fsdp1 wide"])
def test_a_large_frozen_layer_is_exported_from_the_set_up(launch, tmp_path, monkeypatch, capsys, shape):
    folder = project(tmp_path / "project", SCRIPT)
    job = launch(folder, 2, SHAPE=shape)
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "fixtures/lib"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("SHAPE", shape)
    export = ["checkpoints", "export", "model", "--full", "--force", "-o", str(tmp_path / "model.safetensors")]
    assert main(export) == 0, capsys.readouterr()
    assert total(tmp_path / "model.safetensors") == pytest.approx(job.final("total"), abs=1e-9)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == files
    if shape == "ddp wide":
        (folder / "train.py").write_text((folder / "train.py").read_text().replace("else 0)", "else 1)"))
        assert main(export) == 2 and "no longer gives module.0.weight" in capsys.readouterr().err


HEAD = """
    import itertools, os, random
    import numpy as np
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset
    import ranked
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    net = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters())
    data = TensorDataset(torch.arange(48))
    sampler = DistributedSampler(data)
    rng = np.random.default_rng()
    done = 0
    def learn(rows):
        global done
        done += 1
        before = ranked.digest([*net.parameters(), *(v for each in optimizer.state.values() for v in each.values())])
        optimizer.zero_grad()
        loss = model(rows[:, None].float()).square().mean()
        loss.backward()
        optimizer.step()
        draws = [random.random(), np.random.rand(), torch.rand(()).item()]
        draws += rng.random(), np.random.default_rng().random()
        ranked.say(step=done, epoch=(done - 1) // 4, rows=rows.tolist(), before=before, draws=draws)
        ranked.tick(done)
        return rows.sum().item()
"""
GOES_ON = {
    "a loader that outlives the loop": """
        loader = DataLoader(data, 12 // ranks, sampler=sampler)
        def forever():
            for epoch in itertools.count():
                sampler.set_epoch(epoch)
                yield from loader
        batches = forever()
        for step in range(12):
            learn(next(batches)[0])
        """,
    "an iterator with workers that is made anew": """
        loader = DataLoader(data, 12 // ranks, sampler=sampler, num_workers=1)
        batches = iter(loader)
        while done < 12:
            try:
                [rows] = next(batches)
            except StopIteration:
                batches = iter(loader)
                [rows] = next(batches)
            learn(rows)
        """,
    "functions, a bar, a phase that has ended, and a loader for each epoch": """
        from tqdm import tqdm
        def run_epoch(loader):
            running = 0.0
            for index, (rows,) in tqdm(enumerate(loader), disable=rank > 0):
                running += learn(rows)
            return running
        def main():
            for (rows,) in DataLoader(data, 12 // ranks, sampler=sampler):
                learn(rows)
            history = []
            peek = iter(DataLoader(data, batch_sampler=[[0], [1]]))
            next(peek)
            for epoch in range(2):
                history.append(run_epoch(DataLoader(data, 12 // ranks, sampler=DistributedSampler(data, seed=epoch))))
        main()
        """,
}


def script(body):
    return textwrap.dedent(HEAD) + textwrap.dedent(body)


@pytest.mark.parametrize("name", GOES_ON)
def test_other_shapes_of_loop(launch, tmp_path, name):
    folder = project(tmp_path / "project", script(GOES_ON[name]))
    plan = [(2, 7), (3, 8), (3, 11), (1, None)]
    jobs = [launch(folder, ranks, every=1, DIE_IN=step, **FORCE) for ranks, step in plan]
    assert_hands_over(jobs)
    assert [(job.numbers[0], len(job.warnings)) for job in jobs] == [(1, 0), (7, 1), (8, 0), (11, 1)]
    assert all(len(set(draws)) == 3 for draws in zip(*jobs[1].of_step(7, "draws"), strict=True))
    assert ("`running`" in jobs[1].warnings[0]) == ("bar" in name), jobs[1].warnings


EPOCHS = """
    for epoch in range(3):
        for rows in {}:
            learn(rows)
"""
BY_EPOCH = {
    "only the Stream knows": """
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(rank, 48, ranks))
    """
    + EPOCHS.format("DataLoader(Stream(), 12 // ranks)"),
    "only the list knows": EPOCHS.format("DataLoader(range(48), 12 // ranks, sampler=list(range(rank, 48, ranks)))"),
    "only the iterator of the loop": EPOCHS.format("(each[rank::ranks] for each in torch.arange(48).split(12))"),
}


@pytest.mark.parametrize("why", BY_EPOCH)
def test_samples_that_cannot_be_dealt_anew_take_the_run_back_to_the_start_of_the_epoch(launch, tmp_path, why):
    folder = project(tmp_path / "project", script(BY_EPOCH[why]))
    launch(folder, 2, every=2, DIE_IN=3)
    refused = launch(folder, 3, every=2, **FORCE)
    assert refused.status == 2 and not refused.facts and why in refused.stderr, refused.stderr
    first, second = launch(folder, 2, every=2, DIE_IN=7), launch(folder, 3, every=2, **FORCE)
    assert (first.numbers[0], second.numbers[0]) == (3, 5)
    assert len(second.warnings) == 1 and why in second.warnings[0]
    assert set(second.of_step(5, "before")) == set(first.of_step(5, "before"))
    assert sorted(second.rows(1)) == list(range(48))


STEPS = """
    for step in range(12):
        learn({})
"""
REFUSED = {
    "`reader.place` counts on from another number": """
    class Reader:
        def __init__(self):
            self.place = rank * 4
        def take(self):
            self.place += 4 * ranks
            return torch.arange(self.place, self.place + 4)
    reader = Reader()
    """
    + STEPS.format("reader.take()"),
    "only the generator in `stream`": """
    def batches():
        for start in itertools.count(rank * 4, ranks * 4):
            yield torch.arange(start, start + 4)
    stream = batches()
    """
    + STEPS.format("next(stream)"),
    "the ranks trained different values of `optimizer.optim`": """
    from torch.distributed.optim import ZeroRedundancyOptimizer
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    """
    + STEPS.format("torch.rand(4)"),
    "the ranks trained different values of `": "\n    model = net" + STEPS.format("torch.rand(4)"),
    "set-up no longer makes": """
    from torch.distributed.fsdp import fully_shard
    model = net = torch.nn.Linear(1, 3)
    if ranks == 2:
        fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters())
    """
    + STEPS.format("torch.rand(4)"),
}


def assert_refused(launch, folder, why, **job):
    launch(folder, 2, DIE_IN=7, **job)
    [run] = runs(folder)
    before = stored(run)
    refused = launch(folder, 3, **FORCE, **job)
    assert refused.status == 2 and not refused.facts and why in refused.stderr, refused.stderr
    assert "start 2 ranks again" in refused.stderr and "Traceback" not in refused.stderr and stored(run) == before
    old = launch(folder, 2, **job)
    assert old.status == 0 and old.numbers[0] == 6 and not old.warnings, old.stderr


@pytest.mark.parametrize("why", REFUSED)
def test_what_cannot_be_shared_out_stops_and_the_old_run_goes_on(launch, tmp_path, why):
    assert_refused(launch, project(tmp_path / "project", script(REFUSED[why])), why)


def test_frozen_shards_that_set_up_makes_otherwise_are_refused(launch, tmp_path):
    assert_refused(launch, project(tmp_path / "project", SCRIPT), "gives it other values", SHAPE="fsdp2 wide unalike")


ACCELERATE = """
    import torch, ranked
    from accelerate import Accelerator
    from torch.utils.data import DataLoader
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 2)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(range(48), 12 // accelerator.num_processes, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    step = 0
    for epoch in range(3):
        for rows in loader:
            step += 1
            before = ranked.state(model, optimizer)
            accelerator.backward(model(rows[:, None].float()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            ranked.say(step=step, epoch=epoch, rows=rows.tolist(), before=before)
            ranked.tick(step)
"""


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 1), (1, 2)])
def test_accelerate_goes_on_from_the_start_of_the_epoch(launch, tmp_path, before, after):
    folder = project(tmp_path / "project", ACCELERATE)
    jobs = [launch(folder, before, every=6, DIE_IN=7), launch(folder, after, every=6, **FORCE)]
    assert_hands_over(jobs)
    assert jobs[1].numbers[0] == 5 and len(jobs[1].warnings) == 1, jobs[1].stderr


def test_fabric_goes_on_in_the_middle_of_an_epoch(tmp_path):
    text = ACCELERATE.replace("from accelerate import Accelerator", "import os; from lightning import Fabric")
    for old, new in {
        "Accelerator(cpu=True)": "Fabric(accelerator='cpu', strategy='ddp', devices=int(os.environ['WORLD_SIZE']))"
        "; accelerator.launch()",
        "num_processes": "world_size",
        "accelerator.prepare(model, optimizer, loader)": "*accelerator.setup(model, optimizer), "
        "accelerator.setup_dataloaders(loader)",
    }.items():
        text = text.replace(old, new)
    folder, job = project(tmp_path / "project", text), {"every": 6, "TORCHELASTIC_RUN_ID": "none"}
    with launcher("lightning") as launch:
        jobs = [launch(folder, 2, DIE_IN=7, **job), launch(folder, 3, **FORCE, **job)]
    assert_hands_over(jobs)
    assert jobs[1].numbers[0] == 7 and len(jobs[1].warnings) == 1, jobs[1].stderr


TRAINER = """
    import os, torch, ranked
    {imports}
    class Model({base}):
        def __init__(self):
            super().__init__()
            self.layer, self.done = torch.nn.Linear(1, 1), 0
        def forward(self, x):
            self.done += 1
            ranked.say(step=self.done)
            ranked.tick(self.done)
            return {{"loss": self.layer(x).square().mean()}}
        def training_step(self, batch, index):
            return self(**batch)
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    data = [{{"x": torch.ones(1) * index}} for index in range(24)]
    {call}
"""
TRAINERS = {
    "lightning": {
        "imports": "import lightning",
        "base": "lightning.LightningModule",
        "call": "lightning.Trainer(accelerator='cpu', devices=int(os.environ['WORLD_SIZE']), strategy='ddp', "
        "max_epochs=3, barebones=True).fit(Model(), torch.utils.data.DataLoader(data, 3))",
    },
    "transformers": {
        "imports": "from transformers import Trainer, TrainingArguments",
        "base": "torch.nn.Module",
        "call": "Trainer(Model(), TrainingArguments('out', per_device_train_batch_size=3, use_cpu=True, "
        "ddp_backend='gloo', save_strategy='no', report_to=[]), train_dataset=data).train()",
    },
}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_stops(tmp_path, name):
    with launcher(f"{name}.{'pytorch' if name == 'lightning' else 'trainer'}") as launch:
        folder = project(tmp_path / "project", TRAINER.format(**TRAINERS[name]))
        assert_refused(launch, folder, "is a trainer's", TORCHELASTIC_RUN_ID="none", HF_HUB_OFFLINE=1)


def test_under_torchrun_after_sigterm_with_a_path(tmp_path):
    text = (
        (ROOT / SCRIPT)
        .read_text()
        .replace("ranked.tick(step)", "report.step(step)")
        .replace("ranked\n", "ranked, report\n")
    )
    folder = project(tmp_path / "project", text)
    steps = train(project(tmp_path / "whole", text), SHAPE="ddp").steps
    first = train(folder, command=torchrun(2), every=None, SHAPE="ddp", stop_at=steps[5], how="term")
    [run] = runs(folder)
    unasked = train(folder, SHAPE="ddp", stop_at=steps[0])
    assert (
        not unasked.resumed
        and f"goes on with 2 ranks, or with DETRAIN_RESUME=.detrain/runs/{run.name}" in unasked.stderr
    )
    second = train(folder, command=torchrun(3), SHAPE="ddp", DETRAIN_RESUME=run)
    assert first.steps + second.steps == steps and len(second.warnings) == 1, second.stderr


def test_ranks_that_the_script_spawns(tmp_path):
    text = """
        import os, sys, torch, torch.distributed as dist, ranked
        from torch.utils.data import DataLoader, DistributedSampler
        def work(rank, ranks):
            os.environ["RANK"] = str(rank)
            dist.init_process_group("gloo", f"file://{os.getcwd()}/../meeting{ranks}", rank=rank, world_size=ranks)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 2))
            optimizer, step = torch.optim.Adam(model.parameters()), 0
            for epoch in range(3):
                for rows in DataLoader(range(48), 12 // ranks, sampler=DistributedSampler(range(48), seed=epoch)):
                    step += 1
                    ranked.say(step=step, epoch=epoch, rows=rows.tolist(), before=ranked.state(model, optimizer))
                    model(rows[:, None].float()).square().mean().backward()
                    optimizer.step()
                    ranked.tick(step)
        if __name__ == "__main__":
            ranks = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
            torch.multiprocessing.start_processes(work, (ranks,), ranks, start_method="fork")
    """
    folder = project(tmp_path / "project", text)
    first = train(folder, every=6, DIE_IN=7, CUDA_VISIBLE_DEVICES="0,1")
    second = train(folder, every=6, CUDA_VISIBLE_DEVICES="0,1,2", **FORCE)
    assert_hands_over([Job(**vars(first)), Job(**vars(second))])

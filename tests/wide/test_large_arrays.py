"""Arrays in chunks in a model, under DDP, on another number of ranks, and in a notebook."""

import torch
from elastic import launcher
from harness import assert_resumes, project, runs, train
from notebooks import DATA, LOAD, LOOP, Shell, assert_goes_on
from safetensors.torch import load_file

from rewriter.cli.main import main
from rewriter.store import open_run

SCRIPT = """
    import torch
    import ranked, report
    from torch.nn.parallel import DistributedDataParallel

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Embedding(8000, 128))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    memory = torch.rand(66000, 128)
    for step in range(12):
        ranked.tick(step)
        rows = torch.randint(8000, (2,))
        loss = (model(rows) * memory[rows]).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        memory[rows] += 1
        report.step(loss, memory.sum(1), model)
    report.result(model, memory.sum(1))
    if torch.distributed.get_rank() == 0:
        torch.save(model.module.state_dict(), "model.pt")
    torch.distributed.destroy_process_group()
"""


def test_ranks_share_chunks_and_go_on_with_as_many_ranks_or_fewer(tmp_path, monkeypatch):
    folder = project(tmp_path / "broken", SCRIPT)
    with launcher() as launch:
        whole = launch(project(tmp_path / "whole", SCRIPT), 2, every=1)
        launch(folder, 2, every=1, DIE_IN=5, DIE_AFTER=1)
        again = launch(folder, 2, every=1, DIE_IN=9, DIE_AFTER=1)
        assert again.steps == whole.steps[5:9] and not again.warnings, again.stderr
        (snapshot,) = open_run(*runs(folder)).checkpoints()[0].describe(1)
        assert snapshot.chunk_files and all(".rank0." in name for name in snapshot.chunk_files)
        assert all(tensor.layout.rest is None for tensor in snapshot.chunked)
        alone = launch(folder, 1, every=1, DETRAIN_RESUME="force")
    assert (alone.steps, alone.result) == (whole.steps[9:], whole.result), alone.stderr
    monkeypatch.chdir(folder)
    assert main(["checkpoints", "export", "model", "--full"]) == 0
    assert torch.equal(load_file("model.safetensors")["weight"], torch.load("model.pt")["weight"])


def test_a_cell_that_fills_a_buffer_goes_on_after_a_death_and_after_the_stop_button(tmp_path):
    loop = LOOP.replace("report.step(w)", "memory[len(losses) * 99] = w.sum(); report.step(w, memory.sum(1))")
    cells = [LOAD, f"{DATA}\nmemory = np.random.rand(16400, 256)", loop, "report.result(w, memory.sum(1))"]
    assert_goes_on(Shell, tmp_path, cells, kill=12, stop=19, again=2)
    assert any(snapshot.chunked for snapshot in open_run(runs(tmp_path / "broken")[-1]).checkpoints()[0].describe())


EMBEDDING = """
    import torch
    import report

    torch.manual_seed(0)
    model = torch.nn.Embedding(8000, 128, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    memory = torch.rand(66000, 128)
    for epoch in range(3):
        for step in range(3):
            rows = torch.randint(8000, (2,))
            loss = (model(rows) * memory[rows]).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            memory[rows] += 1
            report.step(loss)
    torch.save(model.state_dict(), "model.pt")
    report.result(model, memory.sum(1))
"""


TABLE = """
    import torch

    table = None
    for step in range(3):
        table = torch.zeros(8000, 128) if table is None else table
        table[step] += 1
    model = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(table), torch.nn.Linear(128, 1))
    for step in range(2):
        model[1].bias.data += 1
"""


def test_an_array_that_was_trained_before_it_became_a_weight_is_exported(tmp_path, monkeypatch):
    monkeypatch.delenv("CKPT_DIR", raising=False)
    monkeypatch.chdir(tmp_path)
    assert train(project(tmp_path, TABLE, "--loop", "train.py:5", "--loop", "train.py:9"), every=1).status == 0
    assert open_run(*runs(tmp_path)).checkpoints()[0].describe()[0].chunked
    assert main(["checkpoints", "export", "model"]) == 0
    assert load_file("model.safetensors")["0.weight"].sum(1)[:4].tolist() == [128, 128, 128, 0]


def test_an_embedding_in_chunks_resumes_and_is_exported_whole(tmp_path, monkeypatch):
    assert_resumes(tmp_path, EMBEDDING, [6])
    monkeypatch.delenv("CKPT_DIR", raising=False)
    monkeypatch.chdir(tmp_path / "broken")
    snapshot = open_run(*runs(tmp_path / "broken")).checkpoints()[0].describe()[-1]
    assert sorted(tensor.layout.rest is None for tensor in snapshot.chunked) == [False, True]
    assert main(["checkpoints", "export", "model"]) == 0
    assert torch.equal(load_file("model.safetensors")["weight"], torch.load("model.pt")["weight"])

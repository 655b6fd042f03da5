"""Several runs in one process: closing one leaves nothing behind, and the next can resume."""

import sys

import pytest
from harness import ROOT, Outcome, project, reference, train

from rewriter import store

PLAIN = """
    import datetime, random, time
    from concurrent.futures import ThreadPoolExecutor
    import report

    began = datetime.datetime.now(), time.time()
    with ThreadPoolExecutor(2) as pool:
        w = sum(pool.map(lambda _: random.random(), range(3)))
    with open("log.txt", "w") as log:
        for epoch in range(3):
            for step in range(4):
                grad = w - random.random()
                w -= 0.1 * grad
                print(w, file=log)
                report.step(w)
    report.result(w)
"""
TORCH = """
    import numpy as np, torch
    import report

    data = torch.from_numpy(np.random.default_rng().random((8, 3), dtype=np.float32))
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)
    with open("log.txt", "w") as log:
        for epoch in range(3):
            for batch in loader:
                optimizer.zero_grad()
                loss = (model(batch) - np.random.rand()).square().mean()
                loss.backward()
                optimizer.step()
                print(loss.item(), file=log)
                report.step(model)
    report.result(model)
"""


@pytest.mark.parametrize("script", [PLAIN, pytest.param(TORCH, marks=pytest.mark.slow)], ids=["plain", "torch"])
def test_runs_are_opened_resumed_and_closed_in_one_process(tmp_path, script):
    whole = reference(project(tmp_path / "whole", script), every=3)
    project(tmp_path / "plain", script, instrument=False)
    folders = [project(tmp_path / name, script) for name in ("first", "killed", "interrupted")]
    assert train(tmp_path / "killed", every=3, stop_at=whole.steps[7]).status == -9

    command = (sys.executable, ROOT / "fixtures/scripts/reopening.py")
    outcome = train(tmp_path, command=command, every=3, PYTHONHASHSEED=42, INTERRUPT_AT=whole.steps[7])

    assert outcome.status == 0 and not outcome.warnings, outcome.stderr
    assert {line for line in outcome.stdout.splitlines() if line.startswith("@left")} == set()
    first, killed, interrupted, again = (Outcome(0, text, "") for text in outcome.stdout.split("@cell")[1:])
    assert (first.steps, interrupted.steps) == (whole.steps, whole.steps[:8])
    assert killed.steps in (whole.steps[6:], whole.steps[3:])  # The kill may have cut the last write short.
    assert again.steps == whole.steps[6:]
    assert first.result == killed.result == again.result == whole.result
    for folder in folders:
        assert (folder / "log.txt").read_text() == (tmp_path / "whole" / "log.txt").read_text()
        assert [run.record["state"] for run in store.list_runs(folder / ".detrain")] == ["finished"]

"""A sample of each version of the state must still restore. Run this file to write one of the present version."""

import logging
import pickle
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1]))  # For when this file is run by itself.

import pytest
from harness import ROOT
from worlds import bare_process, difference

from rewriter.messages import Stop
from rewriter.state.baseline import Baseline
from rewriter.state.restore import restore
from rewriter.state.snapshot import VERSION

SAMPLES = ROOT / "fixtures/formats"


def set_up(order):
    layers = {name: SimpleNamespace(steps=[]) for name in "abc"}
    body = [layers[name] for name in order]
    return {
        "last": body[-1],
        "body": body,
        "meters": [SimpleNamespace(name=name, total=0) for name in order],
        "rates": [ord(name) for name in order],
        "by id": {id(layer): [0] for layer in body},
        "model": SimpleNamespace(layers=layers),
        "warm": threading.Event(),
        "log": logging.Logger("train"),
    }


def change(world):
    for layer, meter, rate in zip(world["body"], world["meters"], world["rates"], strict=True):
        layer.steps.append(rate)
        meter.total = world["by id"][id(layer)][0] = rate
    world["warm"].set()
    world["log"].addHandler(logging.FileHandler("train.log", delay=True))
    world["saver"] = threading.Thread(target=int)
    world["saver"].start()
    world["saver"].join()


@pytest.mark.parametrize("version", range(2, VERSION + 1))
def test_a_stored_sample_restores(version):
    world = set_up("cab")
    restore(Baseline(bare_process().state, world), (SAMPLES / f"state-{version}/objects.pickle").read_bytes(), [])
    layers = world["model"].layers
    assert [(layer.steps, world["by id"][id(layer)]) for layer in layers.values()] == [([n], [n]) for n in b"abc"]
    assert [(meter.name, meter.total) for meter in world["meters"]] == [(chr(n), n) for n in world["rates"]]
    assert world["last"] is layers["c"]
    assert world["warm"].is_set()
    assert Path(world["log"].handlers[0].baseFilename).name == "train.log"
    world["saver"].join()


def graph_set_up():
    return {"data": [{"ids": [n], "row": (n, [0])} for n in range(1500)]}


def graph_change(world):
    data = world["data"]
    world.update(sample=data[7]["ids"], backwards=data[:800:-1])
    data[1200]["row"][1].append(1)
    data[1400:] = [data[3], {"ids": [-1]}]


@pytest.mark.parametrize("version", range(4, VERSION + 1))
def test_a_stored_sample_of_a_large_graph_restores(version):
    world, expected = graph_set_up(), graph_set_up()
    graph_change(expected)
    restore(Baseline(bare_process().state, world), (SAMPLES / f"state-{version}/graph.pickle").read_bytes(), [])
    data = world["data"]
    assert world == expected
    assert world["sample"] is data[7]["ids"] and world["backwards"][-1] is data[801] and data[1400] is data[3]


def test_state_from_a_newer_release_is_refused(capsys, monkeypatch):
    """By an exit, since after an error the script would train from zero."""
    monkeypatch.setattr(Stop, "was_raised", False)
    with pytest.raises(Stop):
        restore(Baseline(bare_process().state, {}), pickle.dumps({"version": VERSION + 1}), [])
    assert "newer release" in capsys.readouterr().err


if __name__ == "__main__":
    sample = SAMPLES / f"state-{VERSION}"
    sample.mkdir(exist_ok=True)
    (sample / "objects.pickle").write_bytes(difference(bare_process(), set_up("abc"), change).objects)
    (sample / "graph.pickle").write_bytes(difference(bare_process(), graph_set_up(), graph_change).objects)
    (sample / ".gitattributes").write_text("* -text\n")

"""Runs that earlier releases left behind must still resume. Run this file to add a sample of the present format."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))  # For when this file is run by itself.

from harness import ROOT, project, reference, train

from rewriter.store import list_runs, sealed

SAMPLES = ROOT / "fixtures/formats"

# Integers only, so that the bits are the same on every machine.
SCRIPT = '''\
"""The script of a stored sample run. Any edit of its code would make that another run."""

import random
from dataclasses import dataclass, field

import numpy as np

import report


@dataclass
class Meter:
    total: int = 0
    seen: list = field(default_factory=list)


def main():
    random.seed(1)
    rng = np.random.RandomState(2)
    table = np.arange(160, dtype=np.int64)
    weights, meter, best = np.zeros(160, dtype=np.int64), Meter(), None
    for epoch in range(3):
        order = list(range(4))
        random.shuffle(order)
        for step, shift in enumerate(order):
            grad = np.roll(table, shift) + rng.randint(100, size=160, dtype=np.int64)
            weights -= random.randrange(1, 9) * grad
            meter.total += int(grad.sum())
            meter.seen.append((epoch, step))
            report.step(weights, meter.total)
        best = weights.copy()
    report.result(weights, best, meter.total, meter.seen)


main()
'''
LOOPS = [number for number, line in enumerate(SCRIPT.splitlines(), 1) if line.lstrip().startswith("for ")]
STEP = 6


@pytest.mark.parametrize("version", range(1, sealed.FORMAT + 1))
def test_a_stored_run_resumes(tmp_path, version):
    folder = shutil.copytree(SAMPLES / f"checkpoint-{version}", tmp_path / "sample")
    for path in folder.rglob("*"):  # Git does not keep modes, and the checkout's umask may have been lax.
        path.chmod(path.stat().st_mode & ~0o022)
    resumed = train(folder, CKPT_DIR=folder / "store")
    whole = reference(folder, DETRAIN_DISABLE=1)
    assert resumed.resumed, resumed.stderr
    assert (resumed.steps, resumed.result) == (whole.steps[STEP:], whole.result), resumed.stderr


def make_sample(scratch):
    loops = [f"--loop={scratch / 'train.py'}:{line}" for line in LOOPS]
    project(scratch, SCRIPT, "--no-backup", *loops)
    whole = reference(scratch, DETRAIN_DISABLE=1)
    train(scratch, every=None, stop_at=whole.steps[STEP - 1], how="term", DETRAIN_EVERY="2steps", DETRAIN_MAX_SIZE="1")
    (run,) = list_runs(scratch / ".detrain")
    sample = SAMPLES / f"checkpoint-{sealed.FORMAT}"
    shutil.rmtree(sample, ignore_errors=True)
    # Only the format's own files, under a name that does not tell of the machine.
    home = sample / "store/runs" / f"{run.folder.name[:15]}-host"
    shutil.copytree(run.folder / "checkpoints", home / "checkpoints")
    for path in run.record_files():
        shutil.copy(path, home)
    shutil.copy(scratch / "train.py", sample)
    (sample / ".gitattributes").write_text("* -text\n")  # A converted line ending would fail the checksums.
    return sample


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(make_sample(Path(temporary)))

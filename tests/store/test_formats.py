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

# Instrumented already. It computes with integers only, so that the bits are the same on every machine.
SCRIPT = SAMPLES / "checkpoint-1/train.py"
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
    project(scratch, SCRIPT, instrument=False)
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

"""Runs that earlier releases left behind must still resume. `samples.py`, beside this file, makes them."""

import json
import shutil
import sys

import pytest
from harness import ROOT, reference, train
from store import samples
from worlds import our_paths

from rewriter.state import stable_ids
from rewriter.store import sealed

SAMPLES = ROOT / "fixtures/formats"
WITH_A_FRAMEWORK = ("torch", "ranks", "tensorflow", "trainers")
STORED = [
    pytest.param(
        path.parent, id=path.parent.name, marks=[pytest.mark.slow] * path.parent.name.endswith(WITH_A_FRAMEWORK)
    )
    for path in sorted(SAMPLES.glob("checkpoint-*/sample.json"))
]


def test_the_present_format_has_a_sample():
    assert list(SAMPLES.glob(f"checkpoint-{sealed.FORMAT}*/store"))


def test_a_run_with_the_oldest_record_resumes(tmp_path):
    """Its `run.json` lacks the keys that were added later."""
    folder = shutil.copytree(SAMPLES / "checkpoint-1", tmp_path / "sample")
    for path in folder.rglob("*"):  # Git does not keep modes, and the checkout's umask may have been lax.
        path.chmod(path.stat().st_mode & ~0o022)
    resumed = train(folder, CKPT_DIR=folder / "store")
    whole = reference(folder, DETRAIN_DISABLE=1)
    assert resumed.resumed, resumed.stderr
    assert (resumed.steps, resumed.result) == (whole.steps[6:], whole.result), resumed.stderr


@pytest.mark.parametrize("sample", STORED)
def test_a_stored_run_goes_on_to_the_bits_of_the_release_that_began_it(tmp_path, sample):
    described = samples.description(sample)
    if other := [name for name, version in described["needs"].items() if samples.installed(name) != version]:
        assert_our_names_resolve(sample)
        pytest.skip(f"it holds the code or the private objects of another version of {other[0]}")
    if sample.name == "checkpoint-1-objects" and sys.version_info < (3, 11):
        pytest.skip("it names `enum.EnumType`, which came with Python 3.11")
    folder = samples.unpack(sample, tmp_path / "sample")
    resumed = train(folder, command=samples.command(described), every=None, CKPT_DIR="store")
    assert resumed.resumed and not resumed.warnings, resumed.stderr
    assert (resumed.status, resumed.steps, resumed.result) == (0, described["steps"], described["result"]), (
        resumed.stderr
    )
    # Between them the samples hold every recipe, so what this release has saved shows that each goes by its id.
    new = [path for path in folder.rglob("*.safetensors") if not (sample / path.relative_to(folder)).exists()]
    assert new and not {name for path in new for name in our_paths(path.read_bytes())}


def assert_our_names_resolve(sample):
    ours = [name for name in samples.contents(sample / "store")[0] if name.startswith("rewriter.")]
    assert stable_ids.FORMER_NAMES.keys() >= set(ours)


def test_the_samples_hold_every_name_and_key_of_format_1():
    listed = json.loads((SAMPLES / "checkpoint-1/names.json").read_text())
    names, strings = set(), set()
    for store in SAMPLES.glob("checkpoint-1-*/store"):
        found = samples.contents(store)
        names |= {name for name in found[0] if name.startswith("rewriter.")}
        strings |= found[1]
    assert names == {f"{module}:{name}" for module, group in listed["globals"].items() for name in group.split()}
    assert strings >= {*listed["class names"], *(key for group in listed["keys"].values() for key in group)}

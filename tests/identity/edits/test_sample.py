"""A stored record keeps its verdicts. If this fails, the digests have changed: raise `VERSION` and add a sample."""

import shutil
from types import SimpleNamespace

import pytest
from harness import ROOT

from rewriter import store
from rewriter.identity.run import Identity
from rewriter.process import Process
from rewriter.workspace.settings import Settings


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("w / 0", "w / 2", None),
        ('"step", step', 'f"step {step}"', None),
        ("w + gain", "w - gain", "the code of train.py changed"),
    ],
)
def test_a_record_of_version_1_tells_harmless_edits_from_others(tmp_path, old, new, change):
    shutil.copytree(ROOT / "fixtures/formats/executed-1", tmp_path, dirs_exist_ok=True)
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace(old, new))
    variables = {"EOS_TOKEN": "2", "PYTHONHASHSEED": "42"}
    launch = SimpleNamespace(arguments=["--token", "letmein"], environment=variables, folder=str(tmp_path))
    identity, record = Identity(Process(Settings(), tmp_path, str(script)), launch), store.open_run(tmp_path).record
    assert (identity.other_command(record), identity.change(record)) == (None, change)

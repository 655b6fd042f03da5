"""Each private name is taken from its adapter in turn.

`make test` tries a few. `MOVED=all` tries every one, and `MOVED="_get_data _popen"` those two.
"""

import json
import os
import random
import sys

import moving
import pytest
from harness import Outcome, project, train

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks after importing a framework")]

# The script, its adapters, what it imports, and how many of their names `make test` tries.
CASES = {
    "numpy": ("moved/numpy_loop.py", ["numpy"], ["numpy.random"], 3),
    "torch": ("moved/torch_loop.py", ["torch"], ["torch._dynamo", "torch.distributed.fsdp"], 6),
    "tensorflow": ("moved/tensorflow_loop.py", ["tensorflow", "keras"], ["tensorflow", "keras"], 1),
    "lightning": ("engines/lightning_full.py", ["lightning"], ["torch._dynamo", "lightning"], 0),
    "transformers": ("engines/transformers_full.py", ["transformers"], ["transformers.trainer"], 0),
}


def faults(whole, *runs):
    if whole.status or not whole.result:
        yield f"the training failed: {whole.stderr[-1500:]}"
        return
    stopped, resumed = runs
    if not stopped.steps or stopped.steps != whole.steps[: len(stopped.steps)]:
        yield "two runs differ"
    if resumed.status or not resumed.result:
        yield f"the resume failed: {resumed.stderr[-1500:]}"
    elif not (stopped.warnings or resumed.warnings) and (resumed.result != whole.result or not resumed.resumed):
        yield "the resume was not exact, and nothing said so"


@pytest.mark.parametrize("case", CASES)
def test_a_moved_name_spares_seeding_and_training_and_is_never_silently_wrong(tmp_path, case):
    script, adapters, imports, few = CASES[case]
    names, chosen = moving.private_names(*adapters), os.environ.get("MOVED")
    if chosen is None:
        names = random.Random(0).sample(names, min(few, len(names)))
    elif chosen != "all":
        names = [name for name in names if name in chosen.split()]
    if not names:
        pytest.skip("left to `make test-versions`")
    folder = project(tmp_path / "project", f"fixtures/scripts/{script}")
    plan = json.dumps({"folder": str(folder), "imports": imports, "names": names})
    driver = train(folder, plan, command=(sys.executable, moving.__file__), every=100, timeout=3600, PYTHONHASHSEED=42)
    assert driver.status == 0, driver.stderr
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    outcomes = {name: [Outcome(*run) for run in runs] for name, runs in outcomes.items()}
    assert not [line for run in outcomes[""] for line in run.warnings]
    found = [f"{name or 'nothing'} moved: {fault}" for name, runs in outcomes.items() for fault in faults(*runs)]
    assert not found, "\n".join(found)
    if len(names) > 2:  # A few names are optional, or needed only by other scripts.
        assert any(run.warnings for runs in outcomes.values() for run in runs), "no name was missed, so none was moved"

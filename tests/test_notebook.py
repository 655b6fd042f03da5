"""Notebooks, in IPython. tests/libraries/test_jupyter.py has many more cases, in a real kernel."""

import json

import pytest
from harness import ROOT, project
from notebooks import DATA, LOAD, LOOP, RESULT, Shell, assert_goes_on, reference

from rewriter.store import list_runs

SAMPLE = "for i in range(2):  # detrain: loop\n    w[i] += len(history)"
CELLS = [LOAD, DATA, LOOP, RESULT]
TOOLS = "import numpy as np, report\n\ndef train(x, w, losses):" + LOOP.replace("\n", "\n    ")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return reference(Shell, tmp_path_factory.mktemp("whole"), CELLS)


def test_an_imported_function_goes_on_after_a_death_and_after_the_stop_button(tmp_path, whole):
    cells = [LOAD, DATA, "from tools import train", "%%time\ntrain(x, w, losses)", RESULT]
    assert (
        assert_goes_on(Shell, tmp_path, cells, kill=12, stop=19, again=2, files={"tools.py": TOOLS}).steps
        == whole.steps
    )


def test_a_stopped_cell_says_why_it_does_not_go_on(tmp_path, whole):
    with Shell(tmp_path) as shell:
        shell.run(*CELLS, stop_at=whole.steps[11], how="int")
        changed = shell.run("w *= 0.5", LOOP, "assert len(losses) == 12 + 24")
        assert "`w` has been changed since it stopped" in changed.stderr
        edited = shell.run(LOAD, DATA, LOOP.replace("0.1", "0.2"))
        assert len(edited.steps) == 24 and "the cell was edited" in edited.stderr
        again = shell.run(*CELLS)
        assert (again.steps, again.result) == (whole.steps[12:], whole.result)


@pytest.mark.parametrize("is_instrumented", [True, False])
def test_run_works_each_time(tmp_path, whole, is_instrumented):
    project(tmp_path, f"{DATA}{LOOP}{RESULT}\n", instrument=is_instrumented)
    with Shell(tmp_path) as shell:
        first = [] if is_instrumented else [LOAD]
        stopped = shell.run(*first, "%run train.py", stop_at=whole.steps[6], how="int", error="")
        assert "KeyboardInterrupt" in stopped.stdout and "signals.py" not in stopped.stdout
        twice = shell.run("%run train.py", "%run train.py")
    assert (twice.steps, twice.result) == (whole.steps[7:] + whole.steps, whole.result * 2)


def test_a_cell_is_identified_as_in_the_sample(tmp_path):
    """If this fails, stored runs no longer resume: raise `selection.VERSION`, and add a sample."""
    with Shell(tmp_path) as shell:
        shell.run(LOAD, "import numpy as np\nw, history = np.arange(3.0), {'a': [1]}", SAMPLE)
    (run,) = list_runs(tmp_path / ".detrain")
    assert run.record["cell"] == json.loads((ROOT / "fixtures/formats/cell-1/cell.json").read_text())

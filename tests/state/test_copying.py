"""A snapshot begins to copy arrays before its walk, which must not overlap with the user's code."""

import numpy as np
import pytest
from worlds import bare_process

from rewriter.adapters import numpy as numpy_adapter
from rewriter.state import copying
from rewriter.state.baseline import Baseline
from rewriter.state.builtin.pickled import ByFunctions
from rewriter.state.snapshot import capture


class Packer:
    """Its save function gathers its state in an array that it keeps for that."""

    def __init__(self):
        self.count, self.packed = 0, np.zeros(1 << 16)

    def save(self):
        self.packed[:] = self.count
        return self.packed


class Eager(copying.CopyThreads):
    """As if the threads had won the race."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.finish()


@pytest.mark.parametrize("made", ["in set-up", "in the loop"])
def test_an_array_that_a_save_function_fills_is_copied_afterwards(monkeypatch, made):
    monkeypatch.setattr(copying, "CopyThreads", Eager)
    process, buffers, packer = bare_process(numpy_adapter), copying.Buffers(), Packer()
    process.handlers.register(Packer, ByFunctions(Packer.save, print, Packer))
    baseline = Baseline(process.state, world := {"packer": packer} if made == "in set-up" else {})
    baseline.fingerprint()
    world["packer"] = packer
    for packer.count in (1, 2, 3):
        saved = capture(baseline, buffers)
        assert set(np.frombuffer(saved.tensors[0].data)) == {packer.count}
        buffers.give_back(saved.lent)


def test_without_such_code_the_copy_begins_before_the_walk(monkeypatch):
    late = []
    monkeypatch.setattr(copying, "move", lambda pieces: late.append(len(pieces)))
    buffers = copying.Buffers()
    baseline = Baseline(bare_process(numpy_adapter).state, world := {"weights": np.zeros(1 << 16)})
    for _ in range(2):
        world["weights"] += 1
        saved = capture(baseline, buffers)
        data = saved.tensors[0].data
        buffers.give_back(saved.lent)
    assert late == [1, 0] and set(np.frombuffer(data)) == {2}

"""CUDA's part in saving tensors, with stand-ins for the device."""

from types import SimpleNamespace

import pytest
from worlds import bare_process, carried, difference

from rewriter.state.handler import SaveLater

pytestmark = pytest.mark.slow
OVERWRITTEN = "Error: accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run."


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def process(torch, monkeypatch):
    from rewriter.adapters.torch import models, tensors

    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {"capture_end": lambda self: None}))
    process = bare_process(tensors, models)
    yield process
    process.patcher.undo()


def take_back(torch, tensor, alias=False):
    """Do to a tensor what torch's own graph trees do. Only its CUDA builds have the calls for that."""

    def refuse():
        raise RuntimeError(OVERWRITTEN)

    if alias and hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, OVERWRITTEN)
    elif hasattr(torch._C, "_set_storage_access_error_msg"):
        torch._C._set_storage_access_error_msg(tensor, OVERWRITTEN)
    else:
        (tensor.untyped_storage() if alias else tensor).__dict__["data_ptr" if alias else "untyped_storage"] = refuse


def test_outputs_that_a_compiled_graph_has_taken_back_do_not_block_a_save(torch, process):
    def change(world):
        world["made"] += [torch.ones(2), torch.ones(3), torch.ones(4)]
        world["model"].weight.data.add_(1)
        for stale in (world["warm-up"], world["made"][0], world["model"].bias):
            take_back(torch, stale)
        take_back(torch, world["made"][1], alias=True)

    def set_up():
        torch.manual_seed(0)
        return {"warm-up": torch.ones(2), "made": [], "model": torch.nn.Linear(1, 1)}

    first, second = carried(process, set_up, change)
    assert second["model"].weight.item() == first["model"].weight.item()
    assert second["made"][:2] == [None, None]
    assert second["made"][2].tolist() == [1] * 4


@pytest.mark.parametrize("made_in_loop", [False, True])
def test_a_graph_that_the_loop_has_captured_is_named(torch, process, made_in_loop):
    def capture(world):
        world["graph"] = world["graph"] or torch.cuda.CUDAGraph()
        world["graph"].capture_end()

    world = {"graph": None if made_in_loop else torch.cuda.CUDAGraph()}
    ((node, _, reason),) = difference(process, world, capture).problems
    assert node.path() == "graph"
    assert "captured inside the loop" in reason
    assert not difference(process, world, lambda world: None).problems


@pytest.fixture
def cuda(torch, monkeypatch):
    """Two devices, of which the script uses the second. Its queued work is done when it is waited for."""
    device = SimpleNamespace(queued=[], waited=set(), capturing=False)

    def synchronize(index):
        device.waited.add(index)
        while device.queued:
            device.queued.pop()()

    calls = {"is_initialized": lambda: True, "device_count": lambda: 2, "memory_reserved": lambda index: index}
    calls |= {"is_available": lambda: True}
    calls |= {"synchronize": synchronize, "is_current_stream_capturing": lambda: device.capturing}
    for name, call in calls.items():
        monkeypatch.setattr(torch.cuda, name, call)
    monkeypatch.delattr(torch._C, "_cuda_hasPrimaryContext", raising=False)
    return device


def test_a_copy_that_is_under_way_is_waited_for(torch, process, cuda):
    def copy(world):
        cuda.queued.append(lambda: world["host"].fill_(7))

    def set_up():
        return {"host": torch.zeros(3)}

    assert carried(process, set_up, copy)[1]["host"].tolist() == [7] * 3
    assert cuda.waited == {1}


def test_a_save_waits_for_the_end_of_a_capture(torch, process, cuda):
    with pytest.raises(SaveLater):
        difference(process, {}, lambda world: setattr(cuda, "capturing", True))

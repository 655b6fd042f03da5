import numpy as np
import pytest
from worlds import bare_process, carried, difference, stored_bytes

from rewriter.adapters.numpy import arrays, generators
from rewriter.state.baseline import Baseline
from rewriter.state.handler import Inexact
from rewriter.state.restore import restore


@pytest.fixture
def process():
    process = bare_process(arrays, generators)
    yield process
    process.patcher.undo()


MADE = {
    "fortran": lambda: np.asfortranarray(np.arange(600.0).reshape(20, 30)),
    "transposed copy": lambda: np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2) * 2,
    "reversed view": lambda: np.arange(9)[::-2],
    "windows": lambda: np.lib.stride_tricks.sliding_window_view(np.arange(9), 3),
    "broadcast": lambda: np.broadcast_to(np.arange(3), (4, 3)),
    "scalar": lambda: np.array(2.5, np.float32),
    "empty": lambda: np.zeros((0, 3))[:, 1:],
    "text": lambda: np.array(["a", "bcd"]),
    "records": lambda: np.array([(1, 2.0)], dtype=[("a", "i2"), ("b", "f8")]),
    "objects": lambda: np.array([[1], "a", None], dtype=object),
    "masked": lambda: np.ma.array([1, 2, 3], mask=[0, 1, 0]),
    "over bytes": lambda: np.frombuffer(b"12345678", np.uint8),
}


@pytest.mark.parametrize("name", MADE)
def test_an_array_made_in_the_loop_comes_back(process, name):
    first, second = carried(process, lambda: {"made": []}, lambda world: world["made"].append(MADE[name]()))
    assert repr(second["made"][0]) == repr(first["made"][0])
    assert second["made"][0].tolist() == first["made"][0].tolist()
    assert second["made"][0].strides == first["made"][0].strides or not first["made"][0].size


def test_views_go_on_sharing_memory(process):
    def change(world):
        flat = np.arange(12.0)
        world["made"] += [flat.reshape(3, 4).T, flat[2:], world["old"][1:]]

    _, second = carried(process, lambda: {"made": [], "old": np.zeros(3)}, change)
    turned, tail, of_old = second["made"]
    tail[0] = of_old[0] = -1
    assert turned[2, 0] == second["old"][1] == -1


def test_an_unchanged_array_is_left_out_and_checked(process):
    def change(world):
        world["small"] += 1
        world["made"].append(world["data"][:10])

    saved = difference(process, {"data": np.zeros(100_000), "small": np.zeros((100, 2)), "made": []}, change)
    assert stored_bytes(saved) < 10_000
    assert [(tensor.name, tensor.dtype, tensor.shape) for tensor in saved.tensors] == [("small", "F64", (100, 2))]
    other = {"data": np.ones(100_000), "small": np.zeros((100, 2)), "made": []}
    with pytest.raises(Inexact, match="`data` is not what it was"):
        restore(Baseline(process.state, other), saved.objects, saved.tensors)


def test_a_mapped_file_is_opened_again_and_never_stored(process, tmp_path):
    np.arange(100_000).tofile(tmp_path / "data.bin")

    def change(world):
        world["made"].append(np.memmap(tmp_path / "data.bin", int, "r")[5:9])

    assert stored_bytes(difference(process, {"made": []}, change)) < 10_000
    assert carried(process, lambda: {"made": []}, change)[1]["made"][0].tolist() == [5, 6, 7, 8]


def test_generators_old_and_new_go_on(process):
    def draw(world):
        return [(each.normal(), each.random()) for each in world["dice"]] + [world["dice"][0].spawn(1)[0].random()]

    def change(world):
        world["dice"] += [np.random.Generator(np.random.Philox()), np.random.RandomState()]
        draw(world)

    first, second = carried(process, lambda: {"dice": [np.random.default_rng(1), np.random.RandomState(2)]}, change)
    assert draw(second) == draw(first)

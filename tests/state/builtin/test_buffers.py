"""Bytes in C memory are written in place, so that the arrays over them go on sharing them."""

from array import array

import numpy as np
import pytest
from worlds import bare_process, carried, difference

from rewriter.adapters.numpy import arrays


@pytest.mark.parametrize("size", [8, 8000])
@pytest.mark.parametrize("make", [bytearray, lambda n: array("d", bytes(n)), lambda n: memoryview(bytearray(n))])
def test_an_array_over_a_buffer_goes_on_sharing_it(make, size):
    def set_up():
        raw = make(size)
        return {"raw": raw, "view": np.frombuffer(raw)}

    _, second = carried(bare_process(arrays), set_up, lambda world: world["view"].fill(1))
    second["view"] += 1
    assert set(np.frombuffer(second["raw"])) == {2}


def test_buffers_that_grow_or_are_made_in_the_loop():
    def change(world):
        world["text"] += b"bc"
        world["losses"].extend(range(500))
        world["made"] = [bytearray(b"a"), bytearray(), array("i", [7])]

    first, second = carried(bare_process(), lambda: {"text": bytearray(b"a"), "losses": array("f")}, change)
    assert first == second


def test_a_view_that_the_loop_has_made_is_named_until_it_is_released():
    def change(world):
        world["open"] = memoryview(bytearray(4))
        with memoryview(bytearray(4)) as world["released"]:
            world["old"].release()

    saved = difference(bare_process(), {"old": memoryview(bytearray(4))}, change)
    assert [node.path() for node, _, _ in saved.problems] == ["open"]

"""An object whose state lies behind a pointer is saved by its own pickle, or named."""

import ctypes

import pytest
from worlds import bare_process, carried, difference, stored_bytes

HEAP = {}
"""Stands for a C library's memory, by address."""


def allocate(contents):
    address = (1 << 46) + 16 * len(HEAP)
    HEAP[address] = bytearray(contents)
    return address


class Bare:
    def __init__(self, contents=b"", wrap=ctypes.c_void_p):
        self.handle, self.wrap, self.history = wrap(allocate(contents)), wrap, []

    def __del__(self):
        pass

    @property
    def trees(self):
        return HEAP[getattr(self.handle, "value", self.handle)]


class Booster(Bare):
    def __getstate__(self):
        return {name: part for name, part in vars(self).items() if name != "data"} | {"handle": bytearray(self.trees)}

    def __setstate__(self, state):
        vars(self).update(state, handle=state["wrap"](allocate(state["handle"])))


class Reduced(Bare):
    def __reduce__(self):
        return Reduced, (bytes(self.trees), self.wrap)


@pytest.mark.parametrize("cls", [Booster, Reduced])
@pytest.mark.parametrize("wrap", [ctypes.c_void_p, int])
def test_it_comes_back_with_a_handle_of_its_own(cls, wrap):
    def change(world):
        world["grown"].trees.extend(b"b")
        world["made"] = cls(b"c", wrap)

    first, second = carried(bare_process(), lambda: {"grown": cls(b"a", wrap)}, change)
    first["grown"].trees.clear()
    first["made"].trees.clear()
    assert (second["grown"].trees, second["made"].trees) == (b"ab", b"c")


def test_its_other_parts_are_still_shared_with_the_script():
    def set_up():
        booster = Booster()
        return {"booster": booster, "history": booster.history}

    _, second = carried(bare_process(), set_up, lambda world: world["booster"].trees.extend(b"a"))
    assert second["booster"].history is second["history"]


def test_one_that_has_not_changed_is_not_stored():
    assert stored_bytes(difference(bare_process(), {"teacher": Booster(bytes(10**5))}, lambda world: None)) < 1000


def test_one_that_gets_its_handle_in_the_loop():
    def set_up():
        booster = Booster()
        booster.handle = None
        return {"booster": booster}

    _, second = carried(bare_process(), set_up, lambda world: world["booster"].__init__(b"a"))
    assert second["booster"].trees == b"a"


@pytest.mark.parametrize(("wrap", "path"), [(ctypes.c_void_p, "model.handle"), (int, "model")])
def test_one_with_no_pickle_is_named(wrap, path):
    saved = difference(bare_process(), {"model": Bare(wrap=wrap)}, lambda world: None)
    assert [node.path() for node, _, _ in saved.problems] == [path]


def test_a_pickle_that_leaves_out_another_handle_is_named():
    booster = Booster()
    booster.data = Bare()
    ((_, _, reason),) = difference(bare_process(), {"booster": booster}, lambda world: None).problems
    assert reason == "its own pickle leaves out `data`"


class ForWorkers(Bare):
    """Its pickle only says how to open another."""

    def __init__(self):
        super().__init__()
        self.steps, self.cache, self.is_open = 0, {}, True


class AsDict(ForWorkers):
    def __getstate__(self):
        return {"cache": {}, "is_open": False}

    def __setstate__(self, state):
        self.__init__()
        vars(self).update(state)


class AsTuple(ForWorkers):
    def __getstate__(self):
        return ("path",)

    def __setstate__(self, state):
        self.__init__()


@pytest.mark.parametrize("cls", [AsDict, AsTuple])
def test_what_its_pickle_drops_is_saved_beside_it(cls):
    def change(world):
        world["made"] = cls()
        for each in world.values():
            each.steps, each.cache["a"] = 3, 1

    first, second = carried(bare_process(), lambda: {"kept": cls()}, change)
    for name, each in second.items():
        assert (each.steps, each.cache, each.is_open) == (3, {"a": 1}, cls is AsTuple)
        assert each.trees is not first[name].trees

"""What the loop assigns must come back or be named, also where it holds no numbers of its own."""

import collections
import ctypes
import enum
import functools
import hashlib
import multiprocessing
import struct
import threading
import types
import typing
import weakref

import pytest
from worlds import bare_process, carried, difference


@pytest.fixture
def process():
    return bare_process()


@pytest.mark.parametrize(
    ("make", "use", "expected"),
    [
        (lambda: functools.lru_cache(3)(lambda n: n + 1), lambda f: (f(1), f.cache_info().maxsize), (2, 3)),
        (lambda: list[int] | None, typing.get_args, (list[int], type(None))),
        (lambda: typing.Literal[3], typing.get_args, (3,)),
        (lambda: types.MappingProxyType({1: 2}), dict, {1: 2}),
        (lambda: struct.Struct("<h"), lambda layout: layout.pack(1), b"\1\0"),
        (threading.Event, lambda event: event.is_set(), False),
        (threading.Condition, lambda condition: condition.acquire(), True),
        (lambda: threading.Semaphore(1), lambda free: [free.acquire(False) for _ in range(2)], [True, False]),
        (lambda: multiprocessing.Value("i", 3), lambda shared: shared.value, 3),
        (lambda: multiprocessing.Array("d", [1, 2]), list, [1, 2]),
        (lambda: ctypes.c_float(0.5), lambda number: number.value, 0.5),
    ],
)
def test_an_object_that_was_made_in_the_loop_works(process, make, use, expected):
    _, second = carried(process, lambda: {"made": None}, lambda world: world.update(made=make()))
    assert use(second["made"]) == expected


def test_a_member_of_an_enumeration_that_no_module_holds(process):
    def set_up():
        phase = enum.Enum("Phase", "WARM MAIN")
        return {"Phase": phase, "phase": phase.WARM}

    _, second = carried(process, set_up, lambda world: world.update(phase=world["Phase"].MAIN))
    assert second["phase"] is second["Phase"].MAIN


@pytest.mark.parametrize("base", [dict, collections.OrderedDict])
def test_a_view_goes_on_showing_its_dictionary(process, base):
    def set_up():
        table = base(a=1)
        return {"table": table, "keys": table.keys()}

    _, second = carried(process, set_up, lambda world: world.update(values=world["table"].values()))
    second["table"]["b"] = 2
    assert (list(second["keys"]), list(second["values"])) == (["a", "b"], [1, 2])


def test_shared_memory_is_written_in_place(process):
    def set_up():
        epoch = multiprocessing.Value("i", 0)
        return {"epoch": epoch, "address": ctypes.addressof(epoch.get_obj())}

    _, second = carried(process, set_up, lambda world: setattr(world["epoch"], "value", 7))
    assert (second["epoch"].value, ctypes.addressof(second["epoch"].get_obj())) == (7, second["address"])


def test_a_weak_table_is_named_where_the_user_holds_it_and_not_inside_a_library(process):
    def fill(world):
        world["own"][0]["f"] = world["library"].cache["f"] = fill

    library = types.new_class("Library")()
    library.cache = weakref.WeakValueDictionary()
    saved = difference(process, {"own": [weakref.WeakValueDictionary()], "library": library}, fill)
    assert [node.path() for node, _, _ in saved.problems] == ["own[0]"]


def test_a_callable_that_cannot_be_made_again_is_named(process):
    saved = difference(process, {}, lambda world: world.update(call=weakref.proxy(carried)))
    assert [node.path() for node, _, _ in saved.problems] == ["call"]


def test_a_hash_that_the_loop_leaves_alone_raises_no_problem(process):
    assert not difference(process, {"tag": hashlib.sha256(b"a")}, lambda world: None).problems


def test_a_compiled_function_is_what_its_python_function_holds(process):
    class Compiled(bytearray):  # As opaque as a class in C.
        __call__ = __reduce_ex__ = None

    def set_up():
        compiled, calls = Compiled(), []
        compiled.__wrapped__ = lambda: calls.append(None) or len(calls)
        return {"step": compiled}

    _, second = carried(process, set_up, lambda world: world["step"].__wrapped__())
    assert second["step"].__wrapped__() == 2

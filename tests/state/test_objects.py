import collections
import copy
import dataclasses
import functools
import random
import types
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from worlds import bare_process, carried, difference, stored_bytes

from rewriter.adapters import numpy as numpy_adapter
from rewriter.state.baseline import Baseline
from rewriter.state.handler import Inexact
from rewriter.state.restore import Restoration, restore
from rewriter.state.snapshot import capture

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object
    other: object = None


@dataclasses.dataclass(frozen=True)
class Key:
    name: str


class Plain:
    def method(self):
        return self.value


class Other(Plain):
    pass


class Attributes(dict):
    def __init__(self):
        self.__dict__ = self


@pytest.fixture
def process():
    return bare_process()


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.builds(Slotted, inner)
        | st.builds(collections.deque, st.lists(inner, max_size=3), st.just(5))
        | st.dictionaries(
            st.text(max_size=1) | st.integers(0, 3) | st.builds(Key, st.text(max_size=1)), inner, max_size=4
        )
    ),
    max_leaves=10,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(values, max_size=4), st.dictionaries(st.text(max_size=1), values), st.lists(values, max_size=4), st.data()
)
def test_any_change_to_nested_data_is_carried(items, table, others, data):
    keys = data.draw(st.permutations(list(table)))

    def change(world):
        world["items"][len(others) % 2 :] = others
        for key in keys[:2]:
            world["table"][key + "x"] = world["table"].pop(key)
        world["table"].update(zip(keys[2:], others, strict=False))

    first, second = carried(bare_process(), lambda: copy.deepcopy({"items": items, "table": table}), change)
    assert repr(second) == repr(first)


@pytest.mark.parametrize(("before", "after"), [(0, 0.0), (0.0, -0.0), (1, True), ((1, 2), (1.0, 2))])
def test_an_equal_value_of_another_type_or_sign_is_a_change(process, before, after):
    _, second = carried(process, lambda: {"box": [before]}, lambda world: world["box"].__setitem__(0, after))
    assert repr(second["box"][0]) == repr(after)


def test_objects_are_written_in_place_and_new_ones_share_them(process):
    def change(world):
        world["old"].append(1)
        world["holder"].extend([Slotted(world["old"])] * 2)
        world["holder"][0].other = world["holder"]

    first, second = {"old": [], "holder": []}, {"old": [], "holder": []}
    old = second["old"]
    saved = difference(process, first, change)
    restore(Baseline(process.state, second), saved.objects, saved.tensors)
    assert second["old"] is old == [1]
    assert second["holder"][0] is second["holder"][1]
    assert second["holder"][0].value is old
    assert second["holder"][0].other is second["holder"]


def test_what_did_not_change_stays_as_set_up_made_it(process):
    saved = difference(process, {"args": {"epochs": 3, "lr": 1.0}}, lambda world: world["args"].update(lr=0.5))
    second = {"args": {"epochs": 9, "lr": 2.0}}
    restoration = Restoration(Baseline(process.state, second), saved.objects, saved.tensors)
    assert list(restoration.overridden()) == [("args['lr']", 2.0)]
    restoration.apply()
    assert second["args"] == {"epochs": 9, "lr": 0.5}


def test_an_object_may_change_its_class_and_lose_attributes(process):
    def set_up():
        obj = Plain()
        obj.value, obj.gone = 1, 2
        return {"obj": obj, "slotted": Slotted(1, 2)}

    def change(world):
        world["obj"].__class__ = Other
        del world["obj"].gone, world["slotted"].other

    _, second = carried(process, set_up, change)
    assert type(second["obj"]) is Other
    assert vars(second["obj"]) == {"value": 1}
    assert not hasattr(second["slotted"], "other")


def test_a_class_made_since_may_fill_in_an_abstract_one(process):
    def change(world):
        class Half(collections.abc.Sequence):
            def __len__(self):
                return 2

        class Whole(Half):
            def __getitem__(self, index):
                return range(2)[index]

        world.update(half=Half, rows=Whole())

    _, second = carried(process, dict, change)
    assert list(second["rows"]) == list(type(second["rows"])()) == [0, 1]
    with pytest.raises(TypeError, match="__getitem__"):
        second["half"]()


def test_functions_made_since_keep_sharing_their_cells(process):
    def counter():
        count = 0

        def bump():
            nonlocal count
            count += 1

        return bump, lambda extra=0: count + extra

    def change(world):
        world["made"] += [*counter(), world["obj"].method]
        world["made"].append(functools.partial(world["made"][1], extra=10))
        world["made"][0]()
        world["obj"].value = 7

    _, second = carried(process, lambda: {"made": [], "obj": Plain()}, change)
    bump, read, method, partial = second["made"]
    bump()
    assert (read(), partial(), method()) == (2, 12, 7)


def test_derived_containers_keep_their_habits(process):
    def change(world):
        own = Attributes()
        own.a = 1
        table = collections.defaultdict(lambda: [0], a=[1])
        world["made"] += [own, table, collections.Counter("aab"), types.SimpleNamespace(b=2), {Key("k")}]

    _, second = carried(process, lambda: {"made": []}, change)
    own, table, counter, namespace, keys = second["made"]
    own.b = 2
    assert own == {"a": 1, "b": 2}
    assert (table["a"], table["new"]) == ([1], [0])
    assert (counter.most_common(1), namespace.b) == ([("a", 2)], 2)
    assert Key("k") in keys


@pytest.mark.parametrize("size", [0, 5, 40, 2000])
def test_a_set_keeps_its_order_and_its_future(process, size):
    def churn(members, dice):
        for _ in range(size + 3):
            members.update((dice.randrange(10**6), str(dice.random())))
            members.pop()
        return list(members)

    def change(world):
        world["sets"].append(set())
        for members in world["sets"]:
            churn(members, random.Random(0))

    first, second = carried(process, lambda: {"sets": [set(range(size))]}, change)
    for old, new in zip(first["sets"], second["sets"], strict=True):
        assert list(new) == list(old)
        assert churn(new, random.Random(1)) == churn(old, random.Random(1))


def test_a_set_of_objects_that_are_hashed_by_address_keeps_its_members(process):
    _, second = carried(process, lambda: {"old": Plain(), "set": set()}, lambda w: w["set"].update((w["old"], Plain())))
    assert len(second["set"]) == 2
    assert second["old"] in second["set"]


def test_a_chain_longer_than_the_stack(process):
    def change(world):
        for number in range(3000):
            world["chain"][0] = (number, world["chain"][0])

    _, second = carried(process, lambda: {"chain": [None]}, change)
    assert second["chain"][0][1][1][0] == 2997


def test_a_random_generator_is_written_in_place(process):
    first, second = carried(process, lambda: {"dice": random.Random(1)}, lambda world: world["dice"].gauss(0, 1))
    assert [second["dice"].gauss(0, 1) for _ in range(3)] == [first["dice"].gauss(0, 1) for _ in range(3)]


def test_an_object_that_only_pickle_can_read_is_compared_by_its_pickle(process):
    _, second = carried(process, lambda: {"box": [bytearray(b"a")]}, lambda world: world["box"][0].extend(b"b"))
    assert second["box"] == [b"ab"]


def test_what_nothing_can_read_is_named_although_it_was_made_in_set_up(process):
    saved = difference(process, {"box": {"packer": zlib.compressobj()}}, lambda world: None)
    assert [node.path() for node, _, _ in saved.problems] == ["box['packer']"]


@pytest.mark.parametrize("row", [lambda n: (n, str(n)), lambda n: {"id": [n]}], ids=["immutable", "mutable"])
def test_a_large_container_is_left_out_until_it_changes(process, row):
    def set_up():
        return {"rows": [row(n) for n in range(5000)]}

    untouched = difference(process, set_up(), lambda world: None)
    assert stored_bytes(untouched) < 1000
    with pytest.raises(Inexact, match="`rows` is not what it was"):
        restore(Baseline(process.state, {"rows": set_up()["rows"][::-1]}), untouched.objects, [])
    first, second = carried(process, set_up, lambda world: random.Random(0).shuffle(world["rows"]))
    assert second == first != set_up()


@pytest.mark.parametrize("equal", [0.0, -0.0, False])
@pytest.mark.parametrize("make", [lambda: [0] * 600, lambda: dict.fromkeys(range(600), 0)], ids=["list", "dict"])
def test_an_equal_value_of_another_type_in_a_large_container_is_a_change(process, make, equal):
    _, second = carried(process, lambda: {"rows": make()}, lambda world: world["rows"].__setitem__(7, equal))
    assert repr(second["rows"][7]) == repr(equal)


@pytest.mark.parametrize(
    "change",
    [lambda layer: layer.c.update(x=1), lambda layer: setattr(layer, "c", {}), lambda layer: layer.box.append(1)],
)
def test_a_change_is_seen_after_walks_that_found_none(process, change):
    def set_up():
        layer = types.SimpleNamespace(**{name: {} for name in "abcde"}, box=[0])
        return {"layer": layer, "hooks": [layer.c]}

    first, second = set_up(), set_up()
    baseline = Baseline(process.state, first)
    capture(baseline), capture(baseline)
    change(first["layer"])
    restore(Baseline(process.state, second), capture(baseline).objects, [])
    assert second == first
    assert (second["hooks"][0] is second["layer"].c) == (first["hooks"][0] is first["layer"].c)


def test_a_change_deep_inside_a_large_container_is_seen(process):
    _, second = carried(process, lambda: {"rows": [[0] for _ in range(600)]}, lambda world: world["rows"][77].append(1))
    assert second["rows"][76:78] == [[0], [0, 1]]


def test_a_changed_object_that_set_up_no_longer_makes_is_refused_before_anything_is_written(process):
    def change(world):
        world["first"].append(1)
        world["second"].append(2)

    saved = difference(process, {"first": [], "second": []}, change)
    other = {"first": []}
    with pytest.raises(Inexact, match="no longer makes the list `second`"):
        restore(Baseline(process.state, other), saved.objects, [])
    assert other == {"first": []}


def test_a_tuple_with_a_scalar_of_a_class_that_was_new_to_the_walk_is_saved_by_value():
    saving, resuming = bare_process(numpy_adapter), bare_process(numpy_adapter)
    resuming.handlers.of(np.float32(0))
    first, second = ({"pair": (np.float32(1), 2), "log": []} for _ in range(2))
    saved = difference(
        saving, first, lambda world: world["log"].append(world["pair"]) or world.update(last=world["pair"])
    )
    restore(Baseline(resuming.state, second), saved.objects, saved.tensors)
    assert second == first

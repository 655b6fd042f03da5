"""A large graph of objects has no node for each, and must resume as exactly as a small one."""

import collections
import dataclasses
import datetime
import pickle
import random
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from harness import assert_resumes
from worlds import bare_process, carried, difference, stored_bytes

from rewriter.adapters import numpy as numpy_adapter
from rewriter.state.baseline import Baseline
from rewriter.state.graphs import finding, graph
from rewriter.state.handler import Inexact
from rewriter.state.restore import Restoration, restore
from rewriter.state.snapshot import capture

SIZE = 600


class Example:
    def __init__(self, n):
        self.ids, self.label = [n, n + 1], n % 2


class Other(Example):
    pass


class Slotted:
    __slots__ = ("extra", "ids", "label")

    def __init__(self, n):
        self.ids, self.label = [n], n


@dataclasses.dataclass
class Row:
    ids: list
    label: float
    tags: set
    counts: collections.Counter
    day: datetime.date


Pair = collections.namedtuple("Pair", "ids label")


def linked():
    data = [Example(n) for n in range(SIZE)]
    for one, following in zip(data, data[1:] + data[:1], strict=True):
        one.following, one.data = following, data
    return data


def sharing():
    shared = [[n] for n in range(7)]
    return [SimpleNamespace(ids=shared[n % 7], label=n) for n in range(SIZE)]


def views():
    table = np.arange(SIZE * 20.0).reshape(SIZE, 20)
    return [SimpleNamespace(ids=[n], label=table[n], own=np.full(3, n)) for n in range(SIZE)]


SHAPES = {
    "instances": lambda: [Example(n) for n in range(SIZE)],
    "slots": lambda: [Slotted(n) for n in range(SIZE)],
    "dataclasses": lambda: [
        Row([n], n / 2, {n, "a"}, collections.Counter("ab"), datetime.date(2020, 1, 1)) for n in range(SIZE)
    ],
    "named tuples": lambda: [Pair([n], (n, np.float32(n))) for n in range(SIZE)],
    "mixed": lambda: [(Example, Slotted)[n % 2](n) for n in range(SIZE)],
    "twice over": lambda: [Example(n) for n in range(SIZE // 2)] * 2,
    "cycles": linked,
    "shared": sharing,
    "arrays": views,
    "deque": lambda: collections.deque(map(Example, range(SIZE)), SIZE + 1),
    "dictionary": lambda: {n: Example(n) for n in range(SIZE)},
    "tuple": lambda: tuple(map(Example, range(SIZE))),
}


@pytest.fixture
def process(monkeypatch):
    monkeypatch.setattr(finding, "FEWEST", 100)
    monkeypatch.setattr(finding, "PIECE", 64)
    monkeypatch.setattr(graph, "PIECE", 64)
    made = bare_process(numpy_adapter)
    made.global_state.clear()  # It has NumPy's RNG only if another test has loaded that, and the sizes would vary.
    return made


def picture(world):
    """Spell out all that can be reached, with a number for each mutable object, so that identity is compared too."""
    numbers, waiting, lines = {id(world): 0}, [world], []

    def token(part):
        if isinstance(part, tuple) and len(part) < 10:
            return tuple(map(token, part))
        if isinstance(part, (int, float, str, type(None), np.number, datetime.date)):
            return repr(part)
        if id(part) not in numbers:
            numbers[id(part)] = len(waiting)
            waiting.append(part)
        return numbers[id(part)]

    for obj in waiting:
        if isinstance(obj, (np.ndarray, bytearray)):
            parts = [repr(obj), getattr(obj, "base", None)]
        elif isinstance(obj, weakref.ref):
            parts = [obj()]
        elif isinstance(obj, Slotted):
            parts = [(name, getattr(obj, name)) for name in obj.__slots__ if hasattr(obj, name)]
        else:
            parts = obj.items() if isinstance(obj, dict) else obj if hasattr(obj, "__iter__") else vars(obj).items()
        lines.append((type(obj), list(map(token, parts))))
    return lines


def change_at_random(world, rng):
    data = world["data"]
    keys = list(data) if isinstance(data, dict) else range(len(data))
    at, to = rng.choice(keys), rng.choice(keys)
    one, other, name = data[at], data[to], f"variable {rng.randrange(3)}"
    changes = [
        lambda: one.ids.append(rng.random()),
        lambda: one.ids.__setitem__(0, float(one.ids[0])),
        lambda: one.ids.append(other),
        lambda: setattr(one, "ids", list(one.ids)),
        lambda: setattr(one, "ids", other.ids),
        lambda: (world.__setitem__(name, one.ids), setattr(one, "ids", [0])),
        lambda: setattr(one, "extra", rng.choice([None, other, [1], (1, (2,))])),
        lambda: (label := one.label, delattr(one, "label"), setattr(one, "label", label)),
        lambda: setattr(one, "__class__", Other),
        lambda: one.tags.add(rng.randrange(99)),
        lambda: one.counts.update("bc"),
        lambda: one.own.fill(7),
        lambda: one.label.fill(7),
        lambda: world.__setitem__(name, one.own[1:]),
        lambda: world.__setitem__(name, one),
        lambda: world.__setitem__(name, one.ids),
        lambda: world.__setitem__(name, [one, {"ids": other.ids}]),
        lambda: (reference := weakref.ref(one), world.__setitem__(name, [reference, one])),
        lambda: world.__setitem__(name, [data[key] for key in reversed(keys)]),
        lambda: world.__setitem__("data", [data[key] for key in keys[3:]]),
        lambda: data.__setitem__(at, Example(-1)),
        lambda: data.__setitem__(at, other),
        lambda: (data.__delitem__(at), world.__setitem__(name, one)),
        lambda: data.append(Example(-2)),
        lambda: rng.shuffle(data) if isinstance(data, list) else data.rotate(5),
    ]
    try:
        rng.choice(changes)()
    except (AttributeError, TypeError):  # Not every shape allows every change.
        change_at_random(world, rng)


@pytest.mark.parametrize("shape", SHAPES)
def test_any_changes_resume_exactly_also_in_an_inner_loop(process, shape, seeds=range(4)):
    def set_up(seed):
        data = SHAPES[shape]()
        world = {"data": data}
        if seed % 2:
            world |= {"left over": data[5], "few": [data[9], data[70]]}
        if seed % 4 > 1:
            world["part"] = [data[n] for n in range(SIZE - 1, 50, -1)]
        return world

    for seed in seeds:
        rng, first, second = random.Random(seed), set_up(seed), set_up(seed)
        saving = restoring = None
        for _ in ("outer", "inner"):
            saving = Baseline(process.state, first, saving)
            saving.fingerprint()
            assert saving.graphs.size >= SIZE // 2
            for _ in range(rng.choice([0, 1, 1, 3, 10])):
                change_at_random(first, rng)
            saved = capture(saving)
            restoring = Baseline(process.state, second, restoring)
            restore(restoring, saved.objects, saved.tensors)
            assert not saved.problems
            assert picture(second) == picture(first), seed


@pytest.mark.parametrize("shape", SHAPES)
def test_the_cost_follows_the_change(process, shape):
    world = {"data": SHAPES[shape]()}
    world["left over"] = world["data"][300]
    assert len(Baseline(process.state, world).nodes) < 30
    assert stored_bytes(difference(process, world, lambda world: world.update(sample=world["data"][77]))) < 1200
    assert stored_bytes(difference(process, world, lambda world: world["data"][3].ids.append(1))) < 2000


def test_a_shuffle_keeps_the_members_that_set_up_made_and_takes_four_bytes_for_each(process):
    first, second = {"data": SHAPES["instances"]()}, {"data": SHAPES["instances"]()}
    saved, made = difference(process, first, lambda world: random.shuffle(world["data"])), list(second["data"])
    restore(Baseline(process.state, second), saved.objects, [])
    assert second["data"] == [made[each.ids[0]] for each in first["data"]]
    assert stored_bytes(saved) < 4 * SIZE + 1200


def test_a_row_of_plain_data_stays_shared_with_a_variable(process):
    _, second = carried(
        process, lambda: {"rows": [{"ids": [n]} for n in range(SIZE)]}, lambda w: w.update(ids=w["rows"][7]["ids"])
    )
    assert second["ids"] is second["rows"][7]["ids"]


def test_an_array_that_a_variable_holds_too_is_saved_once(process):
    def set_up():
        data = [np.zeros(200) for _ in range(SIZE)]
        return {"x": data[3], "data": data}

    _, second = carried(process, set_up, lambda world: world["x"].fill(1))
    assert second["x"] is second["data"][3] and second["x"].all()


def test_reference_counts_do_not_decide_how_a_member_is_named(process):
    def set_up():
        data = [{"meta": {"seen": [0]}} for _ in range(SIZE)]
        return {"data": data, "row": data[3]}

    first, second = set_up(), set_up()
    saved = difference(process, first, lambda world: world["row"]["meta"]["seen"].append(1))
    held_elsewhere = second["row"]["meta"]
    restore(Baseline(process.state, second), saved.objects, [])
    assert held_elsewhere["seen"] == [0, 1]


def assert_inner_loop_resumes(process, set_up, in_outer, before_inner, in_inner):
    first, second = set_up(), set_up()
    outer, outer_again = Baseline(process.state, first), Baseline(process.state, second)
    in_outer(first)
    saved = capture(outer)
    restore(outer_again, saved.objects, saved.tensors)
    before_inner(first), before_inner(second)
    inner = Baseline(process.state, first, outer)
    inner.fingerprint()
    in_inner(first)
    saved = capture(inner)
    restore(Baseline(process.state, second, outer_again), saved.objects, saved.tensors)
    assert repr(first) == repr(second)


def test_a_graph_that_was_saved_and_then_put_back_is_found_alike_by_both_processes(process):
    assert_inner_loop_resumes(
        process,
        lambda: {"ids": None, "data": [{"ids": [n], "day": datetime.date(2020, 1, 1), "n": 0} for n in range(SIZE)]},
        lambda world: (world["data"][3].update(n=1), world.update(ids=world["data"][3]["ids"])),
        lambda world: world["data"][3].update(n=0),
        lambda world: world["ids"].append(1),
    )


@pytest.mark.parametrize(
    "odd",
    [lambda: np.zeros(3)[:0], lambda: np.ndarray((2,), np.uint8, bytearray(4), strides=(2,))],
    ids=["empty", "gaps"],
)
def test_arrays_that_come_back_in_another_layout_give_the_same_graph(process, odd):
    assert_inner_loop_resumes(
        process,
        dict,
        lambda world: world.update(data=[odd(), *(np.ones(2) for _ in range(SIZE))]),
        lambda world: None,
        lambda world: world["data"][1].fill(2),
    )


def test_a_restore_that_replays_leaves_a_graph_alone_that_the_loop_has_dropped(process):
    def set_up():
        data = [np.zeros(2) for _ in range(SIZE)]
        return {"x": data[3], "data": data}

    second, saved = set_up(), difference(process, set_up(), lambda world: (world["x"].fill(1), world.pop("data")))
    Restoration(Baseline(process.state, second), saved.objects, saved.tensors).apply(lambda: None)
    assert second["x"].all()


def test_large_keys_that_are_no_ids_do_not_keep_a_dictionary_from_being_a_graph(process):
    assert len(Baseline(process.state, {"tweets": {10**15 + n: [n] for n in range(SIZE)}}).nodes) == 1


def test_many_lists_that_are_large_only_together_become_graphs(process, monkeypatch):
    def set_up():
        return {"clients": [SHAPES["instances"]() for _ in range(10)]}

    monkeypatch.setattr(finding, "FEWEST", 5 * SIZE)
    assert len(Baseline(process.state, set_up()).nodes) < 5 * SIZE
    first, second = carried(process, set_up, lambda world: [each[3].ids.append(1) for each in world["clients"]])
    assert picture(first) == picture(second)


def test_a_short_list_of_members_is_put_back_in_its_order(process):
    def set_up(order):
        data = SHAPES["instances"]()
        return {"data": data, "few": [data[n] for n in order]}

    saved, second = difference(process, set_up([1, 2, 3]), lambda _: None), set_up([3, 1, 2])
    restore(Baseline(process.state, second), saved.objects, [])
    assert second["few"] == second["data"][1:4]


def test_a_weak_reference_and_an_id_find_a_member_that_nothing_else_holds(process):
    def change(world):
        world.update(weak=weakref.ref(world["data"][7]), losses={id(world["data"][300].ids): 1.5})
        world["all"] = {id(each): 0 for each in world["data"]}

    _, second = carried(process, lambda: {"data": SHAPES["instances"]()}, change)
    assert second["weak"]() is second["data"][7]
    assert second["losses"] == {id(second["data"][300].ids): 1.5}
    assert list(second["all"]) == list(map(id, second["data"]))


@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("row", [lambda part: [[0], part], lambda part: ([0], ([1], part))], ids=["list", "tuples"])
def test_a_part_that_must_be_made_anew_is_put_into_its_holders(process, container, row):
    def set_up():
        data = container(row(bytearray(b"a") if n == 99 else [n]) for n in range(SIZE))
        return {"data": data, "row": data[99], "rows": [[data[99]]]}

    def change(world):
        part = world["row"][1]
        (part[1] if type(part) is tuple else part).extend(b"bc")

    first, second = carried(process, set_up, change)
    assert picture(second) == picture(first) != picture(set_up())


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data.reverse(),
        lambda data: data.pop(),
        lambda data: data[500].ids.__setitem__(1, 0),
        lambda data: setattr(data[500], "ids", data[2].ids),
    ],
)
def test_other_data_from_set_up_is_noticed(process, edit):
    saved, other = difference(process, {"data": SHAPES["instances"]()}, lambda _: None), SHAPES["instances"]()
    edit(other)
    with pytest.raises(Inexact, match="`data` is not what it was"):
        restore(Baseline(process.state, {"data": other}), saved.objects, [])


def test_an_array_that_changed_its_shape_in_place_is_refused_before_anything_is_written(process):
    saved = difference(process, {"data": views()}, lambda world: setattr(world["data"][4].own, "shape", (3, 1)))
    with pytest.raises(Inexact, match="an array in `data` has changed its shape"):
        Restoration(Baseline(process.state, {"data": views()}), saved.objects, saved.tensors)


def test_what_a_replayed_iterator_does_to_the_members_is_undone(process):
    first, second = {"data": SHAPES["instances"]()}, {"data": SHAPES["instances"]()}
    saved = difference(process, first, lambda world: world["data"][3].ids.append(1))

    def replay():
        second["data"][3].ids.append(2)
        second["data"][400].label = second["data"][90].ids.pop()
        second["data"].reverse()

    Restoration(Baseline(process.state, second), saved.objects, []).apply(replay)
    assert picture(second) == picture(first)


def test_a_state_from_before_graphs_restores_and_so_does_the_next_from_its_baseline(process):
    def set_up():
        return {"data": SHAPES["instances"](), "rows": [[n] for n in range(SIZE)]}

    first, second, third = set_up(), set_up(), set_up()
    (earlier := Baseline(process.state, first)).do_without_graphs()
    first["data"][3].ids.append(1)
    saved = pickle.loads(capture(earlier).objects.replace(b"graphs", b"unused"))
    restore(baseline := Baseline(process.state, second), pickle.dumps(saved | {"version": 3}), [])
    restore(Baseline(process.state, third), capture(baseline).objects, [])
    assert picture(first) == picture(second) == picture(third)


def test_a_baseline_and_a_snapshot_hold_a_few_bytes_for_each_object():
    data = [Example(n) for n in range(50_000)]
    assert all(map(vars, data))  # Python makes each instance's dictionary when it is first asked for.
    tracemalloc.start()
    try:
        difference(bare_process(), {"data": data}, lambda world: world["data"][7].ids.pop())
        assert tracemalloc.get_traced_memory()[1] < 40 * len(data)
    finally:
        tracemalloc.stop()


SCRIPT = """
import random
import report

class Example:
    uses = 0
    def __init__(self, n, rng):
        self.ids, self.rng = [n], rng

def make(rng):
    return [Example(n, rng) for n in range(11_000)]

data, w = make(random.Random(1)), 0.0
best = data[0]
for epoch in range(3):
    random.shuffle(data)
    for each in [best, *data[:3]]:
        each.ids.append(epoch)
        Example.uses += 1
        grad = w - sum(each.ids) - len(best.ids) - each.rng.random() - Example.uses
        w -= 0.1 * grad
        best = random.choice([best, each])
        report.step(w)
report.result(w)
"""


def test_a_script_that_shuffles_and_edits_a_large_dataset_resumes(tmp_path):
    assert_resumes(tmp_path, SCRIPT, (7, 11), every=2)


STAMPED = """
import uuid
import report

class Example:
    def __init__(self, n):
        self.name, self.ids = uuid.uuid4().int, [n]

data, w = [Example(n) for n in range(11_000)], 0.0
for step in range(8):
    data[step].ids.append(step)
    w -= 0.1 * (w - sum(data[step // 2].ids) - 1)
    report.step(w)
report.result(w)
"""


def test_a_dataset_with_a_fresh_id_in_each_example_resumes_with_a_warning(tmp_path):
    _, runs = assert_resumes(tmp_path, STAMPED, (4, 7), how="term", warns=True, flags=["--loop=train.py:10"])
    assert [[each.endswith("[set-up]") for each in run.warnings] for run in runs] == [[], [True], [True]]


WORKERS = """
import random, torch
import report

class Example:
    def __init__(self, n):
        self.ids, self.scale, self.loss = [n], scale, 0.0

class Data:
    def __init__(self):
        self.items = [Example(n) for n in range(10_000)]
    def __len__(self):
        return 4
    def __getitem__(self, n):
        return n, self.items[n].ids[0] * self.items[n].scale[0] + random.random()

scale = [2]
data, w = Data(), 0.0
loader = torch.utils.data.DataLoader(data, num_workers=1, persistent_workers=True)
for epoch in range(2):
    for n, x in loader:
        grad = w - x.item()
        w -= 0.1 * grad
        data.items[n].loss = grad
        report.step(w)
report.result(w)
"""


def test_a_dataset_in_which_the_script_notes_losses_resumes_in_workers_that_live_on(tmp_path):
    _, (_, resumed) = assert_resumes(tmp_path, WORKERS, (7,), warns=True)
    assert len(resumed.warnings) == 1 and "[set-up]" in resumed.warnings[0]


@pytest.mark.parametrize("cls", [list, tuple, lambda rows: dict(enumerate(rows))])
@pytest.mark.parametrize("fewest, relies", [(20_000, True), (100, False)])
def test_plain_data_that_changed_does_not_depend_on_set_up(process, monkeypatch, cls, fewest, relies):
    def set_up(size):
        rows = cls([[size, n, {"n": [n]}] for n in range(size)])
        return {"rows": rows, "row": rows[5], "some": [rows[n] for n in range(550)]}

    monkeypatch.setattr(finding, "FEWEST", fewest)
    process.state.relies_on_set_up = relies
    first, second = set_up(600), set_up(610)
    saved = difference(process, first, lambda world: world["row"].clear())
    restore(Baseline(process.state, second), saved.objects, saved.tensors)
    assert picture(second) == picture(first)

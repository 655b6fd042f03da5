import itertools
import sys

import pytest
from worlds import bare_process, carried, difference

from rewriter.cpython import frames, jumps
from rewriter.state.baseline import Baseline
from rewriter.state.restore import restore


def nested(rows):
    for turn in itertools.count():
        for index, row in enumerate(rows):
            yield turn, index, row


def two_places(rows):
    yield from rows[:3]
    for row in rows[3:]:
        yield -row


def with_cell(rows, *more, scale=2):
    total = 0
    read = lambda: total * scale  # noqa: E731
    for row in (*rows, *more):
        total += row
        yield read()


def guarded(rows):
    try:
        with memoryview(b""):
            yield from (row + 1 for row in rows)
    finally:
        rows = None


def running(rows):
    total = 0
    for row in rows:
        total = 0.5 * total + row + ((yield total) or 1)


MAKERS = {
    "range": lambda rows: iter(range(5, 100, 3)),
    "list": iter,
    "reversed": reversed,
    "dict": lambda rows: iter(dict.fromkeys(rows).items()),
    "enumerate of zip": lambda rows: enumerate(zip(rows, tuple(rows), strict=True), 1),
    "map and filter": lambda rows: map(str, filter(lambda row: row != 7, rows)),
    "cycle": lambda rows: itertools.cycle(rows[:4]),
    "chain and islice": lambda rows: itertools.islice(itertools.chain(rows[:2], rows), 1, None),
    "tee": lambda rows: zip(*itertools.tee(row for row in rows * 9), strict=True),
    "nested": lambda rows: nested(rows[:4]),
    "two yields": two_places,
    "cell": lambda rows: with_cell(rows, 1, scale=3),
    "with and try": guarded,
    "operand": running,
    "expression over a range": lambda rows: (row * 2 for row in range(7)),
    "expression": lambda rows: (row * other for row in rows for other in (1, 2)),
}


def take(iterator, count):
    return list(itertools.islice(iterator, count))


def test_this_python_shows_a_frames_slots():
    assert frames.available()
    assert jumps.available() == ((3, 11) <= sys.version_info < (3, 14))


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("made", ["in set-up", "started in set-up", "in the loop"])
@pytest.mark.parametrize("taken", [0, 6, 50])
def test_an_iterator_goes_on_from_its_place(name, made, taken):
    def set_up():
        rows = list(range(12))
        iterator = MAKERS[name](rows)
        take(iterator, made == "started in set-up")
        return {"rows": rows, "holder": [iterator]}

    def change(world):
        if made == "in the loop":
            world["holder"][0] = MAKERS[name](world["rows"])
        take(world["holder"][0], taken)

    if sys.version_info >= (3, 14) and name in ("chain and islice", "tee"):  # They hide their positions.
        assert difference(bare_process(), set_up(), change).problems
        return
    first, second = carried(bare_process(), set_up, change)
    assert take(second["holder"][0], 30) == take(first["holder"][0], 30)


@pytest.mark.parametrize("source", [range(3), [0, 1, 2]])
def test_an_expression_that_the_loop_took_to_its_last_item(source):
    _, second = carried(bare_process(), lambda: {"it": (n for n in source)}, lambda world: take(world["it"], 3))
    assert second["it"].gi_frame.f_locals["n"] == 2
    assert list(second["it"]) == []


class Shards:
    """Keeps its position in itself, so a generator that is run afresh over the restored object yields nothing."""

    shard = 0

    def __iter__(self):
        while self.shard < 2:
            self.shard += 1
            yield from range(10 * self.shard, 10 * self.shard + 3)


@pytest.mark.skipif(not jumps.available(), reason="this Python runs a generator to its place")
def test_a_generator_that_keeps_its_position_in_an_object():
    def change(world):
        world["it"] = iter(world["shards"])
        take(world["it"], 4)

    _, second = carried(bare_process(), lambda: {"shards": Shards()}, change)
    assert list(second["it"]) == [21, 22]


def test_a_generator_is_moved_without_replay():
    made = []

    def costly():
        for number in range(1000):
            made.append(number)
            yield number

    process = bare_process()
    process.handlers.excluded[id(made)] = made
    saved = difference(process, {"it": enumerate(costly())}, lambda world: take(world["it"], 900))
    second = {"it": enumerate(costly())}
    made.clear()
    restore(Baseline(process.state, second), saved.objects, [])
    assert next(second["it"]) == (900, 900)
    assert len(made) == (1 if jumps.available() else 2)


def test_a_longer_range_goes_on_past_the_old_end():
    process = bare_process()
    saved = difference(process, {"it": iter(range(3))}, lambda world: take(world["it"], 5))
    second = {"it": iter(range(5))}
    restore(Baseline(process.state, second), saved.objects, [])
    assert list(second["it"]) == [3, 4]

"""Which arrays are saved in chunks, and that they come back to the same bits whatever they do."""

import json
import os
import shutil

import numpy as np
import pytest
from harness import assert_resumes, project, reference, runs, train
from stored import flip
from worlds import bare_process

from rewriter import messages
from rewriter.adapters import numpy as numpy_adapter
from rewriter.cli.main import main
from rewriter.state import chunk_entry
from rewriter.state.baseline import Baseline
from rewriter.state.chunk_entry import note_chunks
from rewriter.state.copying import Buffers
from rewriter.state.restore import Restoration
from rewriter.state.snapshot import capture
from rewriter.store import ChunkedTensor, open_run

ROWS, WIDTH = 3001, 250


@pytest.fixture(autouse=True)
def small_arrays_count_as_huge(monkeypatch):
    monkeypatch.setattr(chunk_entry, "LEFT_TO_SET_UP", 0)


class Series:
    """A loop's baseline and its snapshots."""

    def __init__(self, set_up=lambda: {"a": np.random.default_rng(0).random((ROWS, WIDTH))}):
        self.set_up, self.state, self.buffers = set_up, bare_process(numpy_adapter).state, Buffers()
        self.world = set_up()
        self.enter()

    def enter(self):
        self.baseline = Baseline(self.state, self.world)
        self.baseline.fingerprint()
        note_chunks(self.baseline)

    def save(self):
        """Return how many chunks the first array has, or None if it is whole."""
        self.saved = capture(self.baseline, self.buffers)
        tensor = self.saved.tensors[0]
        return len(tensor.chunks) if isinstance(tensor, ChunkedTensor) else None

    def restoration(self, world):
        baseline = Baseline(bare_process(numpy_adapter).state, world)
        return Restoration(baseline, self.saved.objects, self.saved.tensors)

    def assert_restores(self, world=None):
        restoration = self.restoration(world := world or self.set_up())
        assert not restoration.differing()
        restoration.apply()
        assert world["a"].shape == self.world["a"].shape and world["a"].tobytes() == self.world["a"].tobytes()


def test_only_chunks_that_differ_from_set_up_are_stored_and_only_new_ones_are_copied():
    series = Series()
    array, first = series.world["a"], series.world["a"][0].copy()
    array[0], array[-1, -1] = 1, 2
    assert series.save() == 2
    series.assert_restores()
    last = series.saved.tensors[0].chunks[91]
    array[0] = first
    assert series.save() == 1 and series.saved.tensors[0].chunks[91] is last
    series.assert_restores()


@pytest.mark.parametrize("repeats", [1, 2])
def test_weights_that_change_all_over_stay_whole_also_between_updates(repeats):
    series = Series()
    for _ in range(4):
        series.world["a"] += 1
        assert [series.save() for _ in range(repeats)] == [None] * repeats


def test_an_array_that_never_changes_again_stays_whole_and_one_that_changes_a_little_does_not():
    series = Series()
    series.world["a"] += 1
    assert {series.save() for _ in range(5)} == {None}
    for row in range(6):
        series.world["a"][row] += 1
        count = series.save()
    assert count == 92
    series.assert_restores()


def test_an_array_that_was_rewritten_turns_to_chunks_as_soon_as_only_part_of_it_changes():
    series = Series()
    series.world["a"] += 1
    assert series.save() is None
    series.world["a"][:400] += 1
    assert series.save() == 92
    series.assert_restores()


def test_an_array_with_a_small_change_in_every_chunk_stays_whole():
    series = Series()
    for _ in range(12):
        series.world["a"][:, 0] += 1
        assert series.save() is None
        series.assert_restores()


@pytest.mark.parametrize("seed", range(3))
def test_an_array_may_grow_shrink_change_back_and_be_replaced(seed):
    series, rng, counts = Series(), np.random.default_rng(seed), []
    world, first = series.world, series.set_up()["a"]
    for turn in range(24):
        row, kind = rng.integers(2000), rng.integers(10 if turn > 8 else 4)
        world["a"][row + 1] = rng.random(WIDTH)
        if kind == 0:
            world["a"][:row] = first[:row]
        elif kind == 4:
            world["a"] = np.concatenate([world["a"], rng.random((row // 10, WIDTH))])
        elif kind == 5:
            world["a"] = world["a"][: 2100 + row].copy()
        elif kind == 6 and turn % 2:
            world["a"] *= 2
        counts.append(series.save())
        series.assert_restores()
    assert any(counts[10:])


def test_a_set_up_that_differs_in_a_chunk_left_out_is_found_before_anything_is_written():
    series = Series()
    series.world["a"][0] = 1
    series.save()
    world = series.set_up()
    world["a"][1] = 5
    series.assert_restores(world)
    world["a"][2000, 3] = 5
    assert [node.path() for node in series.restoration(world).differing()] == ["a"]


def test_what_a_later_loop_leaves_out_is_as_it_found_it_and_not_as_an_earlier_one_did():
    series = Series()
    for entries in (1, 5):
        series.world["a"][:100] = entries
        for _ in range(entries):
            series.enter()
        at_entry = {"a": series.world["a"].copy()}
        series.world["a"][:100], series.world["a"][2000] = 0, entries
        assert series.save()
        series.assert_restores(at_entry)


@pytest.mark.parametrize("has_room", [True, False])
def test_what_a_replayed_iterator_writes_to_chunks_left_out_is_undone(monkeypatch, has_room):
    monkeypatch.setattr("rewriter.state.chunk_restore._KEPT_IN_MEMORY", 1)
    monkeypatch.setattr("tempfile.tempdir", None if has_room else "/nowhere")
    series = Series()
    series.world["a"][0] = 1
    series.save()
    series.restoration(world := series.set_up()).apply(lambda: world["a"][:2000].fill(7))
    assert np.array_equal(world["a"], series.world["a"])


def test_a_smaller_array_does_not_depend_on_set_up(monkeypatch):
    monkeypatch.undo()
    series = Series(lambda: {"a": np.frombuffer(bytearray(os.urandom(ROWS * WIDTH * 8)), "i8")})
    series.world["a"][0] = 1
    assert series.save() == 92
    series.assert_restores()


def test_a_blank_array_does_not_depend_on_set_up():
    series = Series(lambda: {"a": np.zeros((ROWS, WIDTH))})
    series.world["a"][0] = 1
    assert series.save() == 92 and len(set(series.saved.tensors[0].chunks.values())) == 3
    series.assert_restores({"a": np.random.default_rng(0).random((ROWS, WIDTH))})


def test_an_array_over_a_file_leaves_nothing_to_set_up(tmp_path):
    np.random.default_rng(0).random((ROWS, WIDTH)).tofile(tmp_path / "a")
    series = Series(lambda: {"a": np.memmap(tmp_path / "a", "f8", "r+", shape=(ROWS, WIDTH))})
    series.world["a"][0] = 1
    assert series.save() == 92


def test_an_array_with_gaps_is_cut_once_it_has_been_fetched():
    series = Series(lambda: {"a": np.ndarray((ROWS, WIDTH), "f8", bytearray(ROWS * WIDTH * 16), 0, (WIDTH * 16, 16))})
    series.world["a"][0] = 1
    assert series.save() == 92
    series.assert_restores()


def test_an_array_that_turns_to_chunks_takes_no_buffer_from_another():
    series = Series(lambda: {"b": np.ones((ROWS, WIDTH)), "a": np.ones((ROWS, WIDTH))})
    series.world["gaps"] = np.ndarray(
        (ROWS, WIDTH), "f8", bytearray(os.urandom(ROWS * WIDTH * 16)), 0, (WIDTH * 16, 16)
    )
    series.world["b"] += 1
    for turn in range(6):
        series.world["a"] += 1
        series.world["b"][0] = series.world["gaps"][0] = turn
        series.save()
        series.assert_restores()
        series.buffers.give_back(series.saved.lent)
    assert [isinstance(tensor, ChunkedTensor) for tensor in series.saved.tensors] == [True, False, True]


def test_a_long_restore_shows_its_progress_at_a_terminal(monkeypatch, capsys):
    series = Series()
    series.world["a"][0] = 1
    series.save()
    monkeypatch.setattr(messages, "monotonic", iter(range(0, 999, 2)).__next__)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    series.assert_restores()
    assert capsys.readouterr().err.endswith("\rdetrain: restoring the checkpoint: 100%\r\033[K")


EPISODES = """
    import numpy as np
    import report

    class Replay:
        def __init__(self):
            self.rows, self.count = np.random.rand(16400, 256), 0

        def collect(self, steps):
            for _ in range(steps):
                self.rows[self.count * 37 % 4000] = np.random.rand(256)
                self.count += 1
                yield self.rows[np.random.randint(4000, size=8)].mean(0)

    replay, weights = Replay(), np.zeros(256)
    for episode in range(4):
        replay.rows[-1 - episode] = episode
        for batch in replay.collect(5):
            weights += 0.1 * (batch - weights)
            report.step(weights, replay.rows.sum())
    report.result(weights, replay.rows.sum(1))
"""
LOOPS = ("--loop=train.py:16", "--loop=train.py:18")


def test_a_buffer_that_a_generator_fills_over_episodes_resumes(tmp_path):
    assert_resumes(tmp_path, EPISODES, [3, 9, 16], flags=LOOPS)
    assert open_run(*runs(tmp_path / "broken")).checkpoints()[0].size() < 16400 * 256 * 8 / 10


def test_a_resume_falls_back_past_a_damaged_chunk_that_many_checkpoints_shared(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("CKPT_DIR", raising=False)
    monkeypatch.chdir(project(tmp_path, EPISODES, *LOOPS))
    whole = reference(tmp_path, every=1)
    shutil.rmtree(tmp_path / ".detrain/runs")
    train(tmp_path, every=1, stop_at=whole.steps[17], how="term")
    capsys.readouterr()
    assert main(["checkpoints", "show", "--json", "--check"]) == 0
    tensors = json.loads(capsys.readouterr().out)["links"][0]["tensors"]
    (chunks,) = (tensor["chunks"] for tensor in tensors if tensor["name"] == "replay.rows")
    assert chunks["stored"] + chunks["left_to_setup"] == 513 and len(chunks["files"]) > 1
    flip(runs(tmp_path)[0] / "checkpoints" / chunks["files"][0], -9)
    assert main(["checkpoints", "show", "--check"]) == 2
    resumed = train(tmp_path, every=1)
    assert resumed.resumed and chunks["files"][0] in resumed.warnings[0], resumed.stderr
    assert (resumed.steps, resumed.result) == (whole.steps[15:], whole.result), resumed.stderr


UNREPEATED = """
    import os
    import numpy as np
    import report

    rows, w = np.frombuffer(os.urandom(33 << 20), np.uint8).copy(), 0.0
    for epoch in range(3):
        for step in range(4):
            rows[step] = epoch
            w += 1 + rows[step]
            report.step(w)
    report.result(w)
"""


@pytest.mark.parametrize("stops", [(2, 3, 6, 10), (6, 3, 10)])
def test_the_run_after_one_that_set_up_did_not_repeat_stores_every_chunk(tmp_path, stops):
    project(tmp_path, UNREPEATED, "--loop=train.py:7", "--loop=train.py:8")
    whole = reference(tmp_path, every=100, DETRAIN_DISABLE=1)
    _, second, *later = [train(tmp_path, every=1, stop_at=whole.steps[stop - 1], how="term") for stop in stops]
    assert "the contents of `rows` changed" in second.stderr and second.steps == whole.steps[: stops[1]]
    later.append(train(tmp_path, every=1))
    assert [step for run in later for step in run.steps] == whole.steps[stops[1] :], later[0].stderr

"""What is kept while a run goes on."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st
from stored import Recorder, chain, contents, files, noise, numbers, saved_run, snapshot, strays

from rewriter.store import next_number
from rewriter.store.retention import thin


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=200), st.integers(0, 5))
def test_the_last_two_always_stay_and_the_count_is_bounded(gaps, keep):
    kept, made = [], [0]
    for gap in gaps:
        made.append(made[-1] + gap)
        kept = thin([made[-1], *kept], keep)
        assert thin(kept, keep) == kept
    assert kept[:2] == made[:-3:-1]
    assert len(kept) <= keep + 2


def test_gaps_widen():
    kept = []
    for number in range(1, 1000):
        kept = thin([number, *kept], 3)
        gaps = [newer - older for newer, older in pairwise(kept)]
        if number > 100:
            assert gaps == sorted(gaps)
            assert len(gaps) == 4
            assert gaps[-1] >= 15


def test_older_checkpoints_keep_their_parents_and_nothing_else_stays(tmp_path):
    run = saved_run(tmp_path, 23)
    assert numbers(run) == [23, 22, 20, 16, 1]
    for checkpoint in run.checkpoints():
        assert contents(checkpoint.load()) == contents(chain(checkpoint.number))
    assert not strays(run)


def test_the_cap_drops_the_oldest_and_never_the_newest(tmp_path):
    for cap, expected in ((350_000, [7, 6, 4]), (250_000, [7, 6]), (1, [7])):
        run = saved_run(tmp_path)
        writer = Recorder(run, max_size=cap)
        for number in range(1, 8):
            writer.save(number, [snapshot(str(number), w=noise(number, 100_000))])
        assert numbers(run) == expected
        assert not strays(run)


def test_a_finished_run_keeps_its_last_and_what_is_not_ours(tmp_path):
    run = saved_run(tmp_path, 7)
    theirs = {run.folder / "checkpoints" / name for name in ("best.safetensors", "00000001.json", "notes.tmp")}
    for path in theirs:
        path.write_text("mine")
    Recorder(run).finish()
    assert numbers(run) == [7]
    assert contents(run.checkpoints()[0].load()) == contents(chain(7))
    assert strays(run) == theirs


def test_what_is_discarded_keeps_its_files_and_its_numbers(tmp_path):
    run = saved_run(tmp_path, 5)
    later = [path for each in run.checkpoints()[:2] for path in each.files() if path.suffix == ".safetensors"]
    writer = Recorder(run)
    writer.discard_after(1)
    assert (numbers(run), next_number(run)) == ([1], 6)
    for number in range(6, 12):
        writer.save(number, [snapshot(f"again {number}")])
    writer.finish()
    assert numbers(run) == [11]
    assert all(path.exists() for path in later)
    assert len(files(run, "*.aside")) == 2

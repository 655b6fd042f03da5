"""Checkpoints that share chunks: what they write, what they keep, and what damage can cost."""

import errno
import os
import shutil

import pytest
from chunked import CHUNK, Buffer
from stored import Recorder, data_size, files, flip, numbers, saved_run, strays

from rewriter.store import Damaged, open_run, stock, tensorfile


def written_by(run, number):
    return sum(path.stat().st_size for path in files(run, f"{number:08d}.*.safetensors")) // CHUNK


def chunk_files(checkpoint):
    names = {name for snapshot in checkpoint.describe() for name in snapshot.chunk_files}
    return [checkpoint.path.with_name(name) for name in sorted(names)]


def is_sound(buffer, checkpoint):
    try:
        assert buffer.is_in(checkpoint)
    except Damaged:
        return False
    return True


def go_on(buffer, writer, saves):
    for number in saves:
        buffer.change(number)
        writer.save(number, [buffer.snapshot(f"step {number}")])


def test_a_long_run_writes_what_changed_and_keeps_its_files_few_and_small(tmp_path):
    run, buffer, written = saved_run(tmp_path), Buffer(64), 0
    writer = Recorder(run, keep=0)
    for number in range(1, 61):
        buffer.change(buffer.rng.integers(64))
        writer.save(number, [buffer.snapshot(f"step {number}")])
        written += written_by(run, number)
        assert len(chunk_files(run.checkpoints()[0])) <= stock.MOST_FILES + 1
        assert data_size(run) < 4.1 * buffer.rows.nbytes
    assert written < 2 * 64 + 60 * 6
    assert all(map(buffer.is_in, run.checkpoints())) and not writer.failures
    Recorder(run).finish()
    assert numbers(run) == [60] and not strays(run)


@pytest.mark.parametrize("epoch", [None, 2, 3], ids=["one loop", "even epochs", "odd epochs"])
def test_whichever_file_is_lost_an_earlier_checkpoint_serves(tmp_path, epoch):
    run, buffer, parent = saved_run(tmp_path), Buffer(), []
    writer = Recorder(run, keep=0)
    for number in range(1, 17):
        if epoch and number % epoch == 1:
            parent = [buffer.snapshot(f"epoch {number}", loop="train.py:2")]
        buffer.change(number)
        writer.save(number, [*parent, buffer.snapshot(f"step {number}")])
        newest, *others = run.checkpoints()
        for path in chunk_files(newest) if number > (epoch or 1) else ():
            assert any(path not in other.files() for other in others), number
        assert len(others) <= 3
    assert all(map(buffer.is_in, run.checkpoints()))


def test_a_loop_that_runs_again_builds_on_its_own_snapshots(tmp_path):
    run, buffer, finished = saved_run(tmp_path), Buffer(), []
    writer = Recorder(run)
    for call in range(3):
        for row in range(32):  # So that little can be shared with the calls before.
            buffer.change(row)
            buffer.snapshot("unsaved")
        for number in range(6 * call + 1, 6 * call + 7):
            buffer.change(number)
            writer.save(number, chain := [*finished, buffer.snapshot(f"step {number}")])
            assert number <= 6 * call + 2 or written_by(run, number) <= 2, number
        finished = chain
    assert all(map(buffer.is_in, run.checkpoints())) and not writer.failures


def zero(path):
    size = path.stat().st_size
    with open(path, "r+b") as file:
        file.write(bytes(size))


@pytest.mark.parametrize("harm", [lambda path: flip(path, -9), zero, os.unlink, lambda path: os.truncate(path, 99)])
@pytest.mark.parametrize("age", [0, 1])
def test_a_live_run_stops_building_on_a_damaged_file(tmp_path, harm, age):
    run, buffer, damage = saved_run(tmp_path), Buffer(), []
    writer = Recorder(run, on_damage=damage.append)
    go_on(buffer, writer, range(1, 5))
    victim = chunk_files(run.checkpoints()[age])[0]
    harm(victim)
    assert [is_sound(buffer, each) for each in run.checkpoints()[:2]] == [age == 1, age == 0]
    go_on(buffer, writer, range(5, 7))
    assert all(map(buffer.is_in, run.checkpoints()[:2])) and not writer.failures
    assert [victim.name in str(error) for error in damage] == [True] * victim.exists()


def test_with_both_copies_damaged_one_save_fails_and_the_next_takes_the_array_again(tmp_path):
    run, buffer = saved_run(tmp_path), Buffer()
    writer = Recorder(run)
    go_on(buffer, writer, range(1, 5))
    for checkpoint in run.checkpoints()[:2]:
        flip(chunk_files(checkpoint)[0], -9)
    go_on(buffer, writer, range(5, 8))
    assert len(writer.failures) == 1 and numbers(run)[:2] == [7, 6]
    assert all(map(buffer.is_in, run.checkpoints()[:2]))


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_new_process_builds_on_chunks_only_after_reading_them(tmp_path, is_damaged):
    run, buffer = saved_run(tmp_path), Buffer(128)
    go_on(buffer, Recorder(run), range(1, 5))
    if is_damaged:
        flip(chunk_files(run.checkpoints()[1])[0], -9)
    go_on(buffer, Recorder(open_run(run.folder)), [5])
    assert buffer.is_in(run.checkpoints()[0])
    assert (written_by(run, 5) > 100) == is_damaged


def test_chunks_outlast_their_folder(tmp_path):
    run, buffer = saved_run(tmp_path), Buffer()
    writer = Recorder(run)
    go_on(buffer, writer, range(1, 5))
    loaded = run.checkpoints()[0].load()
    shutil.rmtree(run.folder)
    go_on(buffer, writer, [5])
    Recorder(branch := saved_run(tmp_path)).save(1, loaded)
    assert buffer.is_in(*run.checkpoints()) and buffer.is_in(*branch.checkpoints())


def test_a_full_disk_costs_only_the_saves_that_meet_it(tmp_path, monkeypatch):
    run, buffer, real = saved_run(tmp_path), Buffer(), tensorfile.TensorFile.finish
    writer = Recorder(run)

    def finish(file):
        if len(file._header) > 2:
            raise OSError(errno.ENOSPC, "full")
        return real(file)

    go_on(buffer, writer, range(1, 4))
    with monkeypatch.context() as full:
        full.setattr(tensorfile.TensorFile, "finish", finish)
        go_on(buffer, writer, range(4, 7))
    assert len(writer.failures) == 3 and not strays(run)
    go_on(buffer, writer, [7])
    assert written_by(run, 7) <= 5 and all(map(buffer.is_in, run.checkpoints()))


def test_ranks_write_replicated_chunks_once_and_prune_none_that_another_builds_on(tmp_path):
    run, buffers = saved_run(tmp_path, ranks=2), [Buffer(), Buffer()]
    run.acquire(0)
    buffers[1].rows[-4:] += 1
    writers = [Recorder(run, rank=rank, ranks=2, keep=0, max_size=1) for rank in (0, 1)]
    for number in range(1, 9):
        for rank in (1, 0):
            buffers[rank].change(number)
            writers[rank].start(number, [buffers[rank].snapshot(f"step {number}")])
        for writer in writers:
            writer.wait()
        assert all(buffers[rank].is_in(run.checkpoints()[0], rank) for rank in (0, 1))
        assert written_by(run, number) == (36 if number <= 2 else 2)
    for writer in writers:
        writer.finish()
    assert numbers(run) == [8] and not strays(run) and not any(writer.failures for writer in writers)
    run.release()

"""Several ranks that share only a folder."""

import errno
import threading

import pytest
from stored import Recorder, chain, contents, data_size, files, flip, noise, numbers, saved_run, snapshot, strays

from rewriter.store import Damaged, next_number, replicas, tensorfile

BIG = 200_000


@pytest.fixture
def run(tmp_path):
    run = saved_run(tmp_path, ranks=3)
    run.acquire(0)
    yield run
    run.release()


def start(run):
    return [Recorder(run, rank=rank, ranks=3) for rank in range(3)]


def state(number, rank):
    return [snapshot(f"{number}/{rank}", weights=noise(number, BIG), shard=noise((number, rank)))]


def save(writers, number):
    for rank in (2, 1, 0):
        writers[rank].start(number, state(number, rank))
    for writer in writers:
        writer.wait()


def test_what_is_replicated_is_written_once_and_a_finished_run_keeps_one(run):
    writers = start(run)
    for number in range(1, 8):
        save(writers, number)
        for checkpoint in run.checkpoints():
            for rank in range(3):
                assert contents(checkpoint.load(rank)) == contents(state(checkpoint.number, rank))
    for writer in writers:
        writer.finish()
    assert numbers(run) == [7]
    assert data_size(run) < 1.1 * BIG
    assert not strays(run)
    assert not any(writer.failures for writer in writers)


def test_a_checkpoint_exists_only_with_every_part(run):
    for writer in start(run):
        assert numbers(run) == []
        writer.save(1)
    assert numbers(run) == [1]


def test_a_rank_that_misses_the_first_save_still_completes_the_next(run):
    writers = [Recorder(run, rank=rank, ranks=3, attempt=1) for rank in range(3)]
    writers[0].save(1)
    for writer in writers:
        writer.save(2)
    assert numbers(run) == [2]


def test_all_ranks_refuse_a_checkpoint_that_is_damaged_for_one(run):
    save(start(run), 1)
    flip(*files(run, "*.rank2.*.safetensors"))
    for rank in range(3):
        with pytest.raises(Damaged, match="rank2"):
            run.checkpoints()[0].load(rank)
    assert run.checkpoints()[0].load(0, check_all_ranks=False)


@pytest.mark.parametrize("discard", [False, True])
def test_a_stale_part_never_completes_a_later_attempt_even_under_its_number(run, discard):
    killed = start(run)
    save(killed, 1)
    killed[2].save(2)
    assert next_number(run) == 3
    for writer in start(run)[:2]:  # Rank 2 has not come back yet.
        if discard:
            writer.discard_after(1)
        writer.save(2)
    assert numbers(run) == [1]


def test_the_parts_of_a_killed_attempt_are_cleared(run):
    killed = start(run)
    save(killed, 1)
    killed[1].save(2)
    writers = start(run)
    for writer in writers:
        writer.discard_after(1)
    save(writers, 3)
    save(writers, 4)
    assert numbers(run) == [4, 3, 1]
    assert not strays(run)


def test_the_others_write_everything_when_rank_0_fails(run, monkeypatch):
    real, listening = tensorfile.TensorFile.finish, threading.Event()

    def full_once(self):
        if self._header["__metadata__"]["link"] == "1/0" and not writers[0].failures:
            listening.wait(30)
            raise OSError(errno.ENOSPC, "full")
        listening.set()
        return real(self)

    monkeypatch.setattr(tensorfile.TensorFile, "finish", full_once)
    writers, parents = start(run), [state(1, rank) for rank in range(3)]
    for number in (1, 2):
        for rank, writer in enumerate(writers):
            writer.start(number, [*parents[rank], snapshot(f"child {number}/{rank}")])
        for writer in writers:
            writer.wait()
    assert [writer.commits for writer in writers] == [[2], [1, 2], [1, 2]]
    for rank in range(3):
        assert contents(run.checkpoints()[0].load(rank))[:1] == contents(state(1, rank))


def test_a_rank_does_not_wait_long_for_an_absent_rank_0(run, monkeypatch):
    monkeypatch.setattr(replicas, "_BLIND_PATIENCE", 0.01)
    run.release()
    writer = start(run)[1]
    writer.save(1, state(1, 1))
    assert writer.commits == [1]


def test_a_rank_that_never_saves_is_told_of_and_does_not_fill_the_disk(run):
    writers = start(run)
    for writer in writers:
        writer.save(1)
    for number in range(2, 20):
        writers[1].save(number)
        writers[0].save(number)
    assert "lack the part of some rank" in str(*writers[0].failures)
    assert len(files(run, "*.rank0.json")) == 9
    assert contents(run.checkpoints()[0].load(2)) == contents(chain(1, 2))

"""Saving and loading, sharing, and what happens when a write fails."""

import errno
import os
import shutil
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file
from stored import (
    RECORD,
    Recorder,
    chain,
    contents,
    data_size,
    files,
    noise,
    numbers,
    saved_run,
    snapshot,
    strays,
    tree,
)

from rewriter import messages
from rewriter.store import LoopSnapshot, Tensor, Writer, disk, list_runs, next_number, open_run, plan_run

BIG = 200_000


def test_what_is_loaded_is_what_was_submitted_and_safetensors_opens_it(tmp_path):
    arrays = {
        "odd": ("U8", np.arange(7, dtype="u1")),
        "matrix": ("F32", np.arange(15, dtype="f4").reshape(3, 5)),
        "scalar": ("I64", np.array(9)),
        "empty": ("F64", np.zeros((0, 3))),
        "größe": ("F16", np.ones(3, dtype="f2")),
        "long": ("F64", np.arange(1_300_000, dtype="f8")),
    }
    tensors = [Tensor(name, code, array.shape, memoryview(array)) for name, (code, array) in arrays.items()]
    tensors.append(Tensor("wide", "C128", (2,), memoryview(bytes(range(32)))))
    snapshots = [LoopSnapshot("a", {"count": 3}, b"pickle", tensors)]
    run = saved_run(tmp_path)
    Recorder(run).save(1, snapshots)

    (checkpoint,) = open_run(run.folder).checkpoints()
    loaded = checkpoint.load()
    assert contents(loaded) == contents(snapshots)
    assert checkpoint.meta == {"step": 1, "position": "batch 1"}
    assert all(np.frombuffer(t.data, arrays[t.name][1].dtype).flags.aligned for t in loaded[0].tensors[:-1])
    opened = load_file(*files(run, "*.safetensors"))
    for name, (_, array) in arrays.items():
        np.testing.assert_array_equal(opened[name], array, strict=True)


def test_loaded_tensors_are_mapped_and_writing_to_them_spares_the_file(tmp_path):
    checkpoint = saved_run(tmp_path, 1).checkpoints()[0]
    data = checkpoint.load()[0].tensors[0].data
    assert type(data.obj).__name__ == "mmap"
    data[0] ^= 1
    assert contents(checkpoint.load()) == contents(chain(1))


@pytest.mark.parametrize("gathering", ["short", "absent"])
def test_many_tensors_and_partial_writes(tmp_path, monkeypatch, gathering):
    if gathering == "short":
        monkeypatch.setattr(os, "writev", lambda descriptor, pieces: os.write(descriptor, b"".join(pieces)[:25]))
    else:
        monkeypatch.delattr(os, "writev")
    snapshots = [snapshot("a", **{f"t{index}": noise(index, 10) for index in range(1500)})]
    run = saved_run(tmp_path)
    Recorder(run).save(1, snapshots)
    assert contents(run.checkpoints()[0].load()) == contents(snapshots)


def test_submit_returns_before_the_write_and_the_next_one_waits(tmp_path, monkeypatch):
    run, gate, real = saved_run(tmp_path), threading.Event(), disk.sync
    monkeypatch.setattr(disk, "sync", lambda descriptor: (gate.wait(30), real(descriptor)))
    writer = Recorder(run)
    writer.start(1)
    assert numbers(run) == []
    gate.set()
    writer.start(2)
    assert writer.commits[0] == 1
    writer.wait()
    assert writer.commits == [1, 2]


def test_waiting_for_a_long_save_shows_its_progress_at_a_terminal(tmp_path, monkeypatch):
    run, shown, real, written = saved_run(tmp_path, 1), threading.Event(), disk.sync, []
    monkeypatch.setattr(disk, "sync", lambda descriptor: (shown.wait(30), real(descriptor)))
    monkeypatch.setattr(messages, "monotonic", iter(range(0, 999, 2)).__next__)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("sys.stderr.write", lambda text: (written.append(text), "50%" in text and shown.set()))
    Recorder(run).save(2, [snapshot("a"), snapshot("b")])
    assert "\rdetrain: saving the checkpoint: 50%" in written and written[-1] == "\r\033[K"


def test_files_are_synced_before_the_rename_and_the_folder_before_pruning(tmp_path, monkeypatch):
    writer = Recorder(saved_run(tmp_path), keep=0)
    writer.save(3)
    writer.save(4)
    calls = []
    for name in ("fsync", "replace", "unlink"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *arguments, real=real: (calls.append(real.__name__), real(*arguments)))
    writer.save(5)
    assert calls == ["fsync", "fsync", "replace", "fsync", "unlink", "unlink"]


def test_a_committed_parent_is_written_once_and_not_read_again(tmp_path):
    run, memory = saved_run(tmp_path), bytearray(noise(0, BIG))
    parent, writer = snapshot("parent", w=memory), Recorder(run)
    writer.save(1, [parent, snapshot("one")])
    memory[:] = bytes(BIG)
    writer.save(2, [parent, snapshot("two")])
    assert run.checkpoints()[0].load()[0].tensors[0].data == noise(0, BIG)
    assert data_size(run) < 1.1 * BIG


def test_a_loaded_parent_is_not_written_again(tmp_path):
    run = saved_run(tmp_path)
    Recorder(run).save(1, [snapshot("parent", w=noise(0, BIG)), snapshot("one")])
    parent = run.checkpoints()[0].load()[0]
    Recorder(run).save(2, [LoopSnapshot(parent.id, parent.meta, b"", []), snapshot("two")])
    assert contents(run.checkpoints()[0].load())[0] == contents([parent])[0]
    assert data_size(run) < 1.1 * BIG


def test_a_link_loaded_from_another_run_is_copied(tmp_path):
    snapshots = saved_run(tmp_path, 1).checkpoints()[0].load()
    other = saved_run(tmp_path)
    Recorder(other).save(1, snapshots)
    assert contents(other.checkpoints()[0].load()) == contents(chain(1))


def test_equal_bytes_are_stored_once_within_and_across_links_and_checkpoints(tmp_path):
    run, best = saved_run(tmp_path), noise(0, BIG)
    writer = Recorder(run)
    for number in (1, 2, 3):
        snapshots = [snapshot(f"p{number}", a=best, b=best), snapshot(f"c{number}", c=best, d=noise(number))]
        writer.save(number, snapshots)
        assert contents(run.checkpoints()[0].load()) == contents(snapshots)
    assert data_size(run) < 1.1 * BIG


def test_a_little_shared_data_does_not_keep_a_large_file_alive(tmp_path):
    run = saved_run(tmp_path)
    writer = Recorder(run, keep=0)
    for number in range(1, 6):
        writer.save(number, [snapshot(f"c{number}", steady=noise("steady", BIG // 10), moving=noise(number, BIG))])
    assert data_size(run) < 2.15 * BIG


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failure_at_any_call_is_reported_harms_nothing_and_is_made_good(tmp_path, monkeypatch, code):
    countdown = [-1]

    def failing(real):
        def call(*arguments):
            countdown[0] -= 1
            if countdown[0] == 0:
                raise OSError(code, os.strerror(code))
            return real(*arguments)

        return call

    for name in ("open", "write", "writev", "fsync", "replace"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for stage in range(1, 100):
        run = saved_run(tmp_path / str(stage))
        writer = Recorder(run)
        writer.save(2)
        before = tree(run.folder)
        parent, child = chain(3)
        countdown[0] = stage
        writer.save(3, [parent, child])
        reached, countdown[0] = countdown[0] <= 0, -1
        if not reached:
            break
        assert ([error.errno for error in writer.failures], writer.commits) == ([code], [2])
        if numbers(run) == [2]:
            assert tree(run.folder) == before
        else:  # Only the last sync failed.
            assert contents(run.checkpoints()[0].load()) == contents(chain(3))
        writer.save(4, [parent, chain(4)[1]])
        assert contents(run.checkpoints()[0].load()) == contents(chain(4))
        assert not strays(run)
    assert stage > 12


def test_a_run_that_could_not_be_created_appears_at_a_later_save(tmp_path):
    (tmp_path / "home").write_text("in the way")
    run = plan_run(tmp_path / "home", RECORD)
    assert run.acquire()
    writer = Recorder(run)
    writer.save(1)
    assert len(writer.failures) == 1
    (tmp_path / "home").unlink()
    writer.save(2)
    (found,) = list_runs(tmp_path / "home")
    assert (found.record, numbers(found), found.is_live()) == (RECORD, [2], True)
    run.release()


@pytest.mark.parametrize("reused", [False, True])
def test_a_deleted_folder_is_written_again_but_never_from_reused_memory(tmp_path, reused):
    run, memory = saved_run(tmp_path), bytearray(noise(0))
    parent, writer = snapshot("parent", w=memory), Recorder(run)
    writer.save(1, [parent, snapshot("one")])
    shutil.rmtree(run.folder)
    memory[0] ^= reused
    writer.save(2, [parent, snapshot("two")])
    if reused:
        assert "have gone" in str(*writer.failures)
        assert numbers(run) == []
    else:
        assert list_runs(tmp_path)[0].checkpoints()[0].load()[0].tensors[0].data == noise(0)


@pytest.mark.parametrize(
    "bad",
    [
        LoopSnapshot("a", {"not JSON": object()}, b"", []),
        LoopSnapshot("a", {}, b"", [Tensor("w", "F32", (3,), memoryview(b"1234"))]),
        LoopSnapshot("a", {}, b"", [Tensor("w", "U8", (1,), memoryview(b"1"))] * 2),
    ],
)
def test_a_malformed_link_is_reported_and_leaves_nothing(tmp_path, bad):
    run = saved_run(tmp_path)
    writer = Recorder(run)
    writer.save(1, [bad])
    assert (len(writer.failures), files(run), next_number(run)) == (1, [], 1)


def test_callbacks_that_raise_do_not_reach_training(tmp_path):
    def broken(*_):
        raise BrokenPipeError

    run = saved_run(tmp_path)
    writer = Writer(run, keep=0, on_failure=broken, on_commit=broken)
    for number in (1, 2, 3):
        writer.submit(number, chain(number), {})
    writer.wait()
    assert numbers(run) == [3, 2]

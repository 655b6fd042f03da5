"""Damage, newer formats and trust."""

import json
import os

import pytest
from stored import Recorder, chain, contents, files, flip, noise, numbers, saved_run, snapshot, tree

from rewriter.store import Damaged, NewerFormat, Untrusted, list_runs, open_checkpoint, reading, sealed


def own_files(run):
    """The manifest and the data that only checkpoint 5 needs."""
    return files(run, "00000005.*")


def test_every_byte_is_under_a_checksum(tmp_path):
    run = saved_run(tmp_path)
    Recorder(run).save(1, [snapshot("parent", w=noise(0, 9)), snapshot("child", w=noise(1, 64), b=b"x")])
    for path in files(run):
        for offset in range(path.stat().st_size):
            flip(path, offset, offset % 8)
            with pytest.raises(Damaged, match=path.name):
                run.checkpoints()[0].load()
            flip(path, offset, offset % 8)
    assert run.checkpoints()[0].load()


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize(
    "harm",
    [
        flip,
        os.unlink,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: path.write_bytes(path.read_bytes() + b" "),
    ],
    ids=["flipped", "missing", "empty", "cut short", "grown"],
)
def test_damage_is_named_and_the_checkpoint_before_serves(tmp_path, harm, which):
    run = saved_run(tmp_path, 5)
    victim = own_files(run)[which]
    harm(victim)
    newest, before, *_ = run.checkpoints()
    with pytest.raises(Damaged, match=victim.name):
        newest.load()
    assert contents(before.load()) == contents(chain(4))

    evidence = [path for path in own_files(run) if path.suffix == ".safetensors"]
    writer = Recorder(run)
    writer.discard_after(4)
    assert numbers(run) == [4, 1]
    writer.save(6, chain(5))
    assert contents(run.checkpoints()[0].load()) == contents(chain(5))
    assert all(path.exists() for path in evidence)
    assert not writer.failures


def test_damage_is_found_by_any_of_the_checking_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(reading, "_CHUNK", 1000)
    run = saved_run(tmp_path)
    Recorder(run).save(1, [snapshot("a", **{f"t{index}": noise(index) for index in range(8)})])
    seen = []
    run.checkpoints()[0].load(progress=lambda done, total: seen.append((done, total)))
    (path,) = files(run, "*.safetensors")
    assert seen == sorted(seen)
    assert seen[-1] == (path.stat().st_size,) * 2
    for offset in range(2000, 32000, 4096):
        flip(path, offset)
        with pytest.raises(Damaged):
            run.checkpoints()[0].load()
        flip(path, offset)


def test_a_manifest_copied_under_another_number_is_refused(tmp_path):
    run = saved_run(tmp_path, 1)
    path = run.checkpoints()[0].path
    path.with_name("00000009.rank0.json").write_bytes(path.read_bytes())
    with pytest.raises(Damaged, match="renamed"):
        run.checkpoints()[0].load()


def test_a_newer_format_is_refused_by_name_and_nothing_is_removed(tmp_path, monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr(sealed, "FORMAT", 3)
        folder = saved_run(tmp_path, 5).folder
    before = tree(tmp_path)
    (run,) = list_runs(tmp_path)
    assert run.record["key"] == "k"
    for use in (run.checkpoints, run.update, lambda: open_checkpoint(folder)):
        with pytest.raises(NewerFormat, match=r"format 3.*format 2.*upgrade"):
            use()
    writer = Recorder(run)
    writer.finish()
    assert isinstance(*writer.failures, NewerFormat)
    assert tree(tmp_path) == before


def test_one_newer_manifest_is_not_taken_for_damage_but_a_flipped_version_is(tmp_path):
    run = saved_run(tmp_path, 2)
    path = run.checkpoints()[0].path
    original = path.read_bytes()
    flip(path, original.index(b"2"), 2)
    assert run.checkpoints()[0].problem
    path.write_text(json.dumps(json.loads(original) | {"format": 7}))
    with pytest.raises(NewerFormat, match="format 7"):
        run.checkpoints()


def test_what_we_create_is_trusted_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        run = saved_run(tmp_path / "new", 2)
    finally:
        os.umask(before)
    run.checkpoints()[0].check_trust()
    assert not any(path.stat().st_mode & 0o022 for path in tmp_path.rglob("*"))


def test_anything_that_anyone_may_write_is_untrusted(tmp_path):
    run = saved_run(tmp_path, 1)
    (checkpoint,) = run.checkpoints()
    for path in (run.folder, *run.folder.rglob("*")):
        mode = path.stat().st_mode
        path.chmod(mode | 0o002)
        with pytest.raises(Untrusted, match=f"{path.name} may be written by anyone.*DETRAIN_RESUME"):
            checkpoint.check_trust()
        path.chmod(mode)
    checkpoint.check_trust()


def test_another_users_checkpoint_is_untrusted(tmp_path, monkeypatch):
    (checkpoint,) = saved_run(tmp_path, 1).checkpoints()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(Untrusted, match="another user"):
        checkpoint.check_trust()

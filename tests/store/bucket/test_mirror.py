"""Runs in a bucket, made without the runtime. Each `Machine` has a spool and a connection of its own."""

import itertools
import shutil
import time
from pathlib import Path

import pytest
from buckets import KEY_ID, SECRET, TOKEN, cloud_for, refusal
from chunked import CHUNK, Buffer
from harness import ROOT
from stored import RECORD, Recorder, chain, contents, files, flip, noise, numbers, snapshot

from rewriter.errors import DetrainError
from rewriter.store import Damaged, Run, create_run, list_runs, location, next_number, open_run, sealed
from rewriter.store.bucket import lease
from rewriter.store.bucket.spool import Spool
from rewriter.store.tensorfile import is_stub

BIG = 200_000


@pytest.fixture
def cloud(monkeypatch):
    monkeypatch.setattr(lease, "_machine", lambda: "")  # So that nobody can see whether a holder lives.
    with cloud_for(monkeypatch) as cloud:
        yield cloud
        cloud.proxy.fault = lambda method, path: None
        location.close_all()


@pytest.fixture
def machine(cloud, tmp_path):
    return lambda name, **options: Machine(cloud, tmp_path / name, **options)


class Machine:
    def __init__(self, cloud, folder, lease_seconds=6, patience=20):
        self.folder = folder
        self.spool = Spool(cloud.url, folder, lease_seconds=lease_seconds, patience=patience, view=False)
        location._spools[folder] = self.spool

    def start(self, **options):
        self.run = create_run(self.folder, RECORD)
        assert self.run.acquire()
        return Recorder(self.run, **options)

    def find(self):
        self.spool.refresh()
        [self.run] = list_runs(self.folder)
        return self.run

    def resume(self):
        assert self.find().acquire()
        return self.run.checkpoints()[0]

    def freeze(self):
        """Stop renewing and uploading in the background, as a machine does that is paused."""
        self.run.mirror._uploader.stop()
        self.run.mirror._uploader = None

    def die(self):
        self.freeze()
        self.run.mirror._sender = None
        self.run.release()
        location._spools.pop(self.folder).close()


def held_data(run):
    return [path for path in files(run, "*.safetensors") if not is_stub(path)]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_another_machine_finds_the_run_and_fetches_only_what_it_loads(cloud, machine):
    first, frozen = machine("first"), noise("frozen", BIG)
    writer = first.start(keep=1)
    for number in range(1, 7):
        writer.save(number, [snapshot(f"s{number}", frozen=frozen, w=noise(number, 30_000))])
        assert len(held_data(first.run)) <= 2, "the spool grows"
    first.run.release()
    assert not writer.failures
    assert cloud.traffic("PUT", ".safetensors") < BIG + 6 * 32_000, "unchanged data was uploaded again"
    assert len([key for key in cloud.objects() if key.endswith(".safetensors")]) == len(
        files(first.run, "*.safetensors")
    )

    cloud.proxy.fault = lambda method, path: "page"
    second = machine("second")
    assert numbers(second.find()) == numbers(first.run) == [6, 5, 4]
    assert second.run.checkpoints()[0].size() > BIG and not cloud.traffic("GET", ".safetensors")
    assert contents(second.resume().load()) == contents([snapshot("s6", frozen=frozen, w=noise(6, 30_000))])
    assert cloud.traffic("GET", ".safetensors") < BIG + 2 * 32_000


def test_only_changed_chunks_are_uploaded_and_another_machine_goes_on_from_them(cloud, machine):
    first, buffer = machine("first"), Buffer()
    writer = first.start(keep=0)
    for number in range(1, 9):
        buffer.change(number)
        writer.save(number, [buffer.snapshot(f"s{number}")])
    first.run.release()
    assert not writer.failures and cloud.traffic("PUT", ".safetensors") < (2 * 32 + 6 * 2 + 1) * CHUNK
    second = machine("second")
    resumed = second.resume()
    assert buffer.is_in(resumed)
    buffer.restore(resumed)
    writer, before = Recorder(second.run, keep=0), cloud.traffic("PUT", ".safetensors")
    for number in range(9, 13):
        buffer.change(number)
        writer.save(number, [buffer.snapshot(f"s{number}")])
    second.run.release()
    assert cloud.traffic("PUT", ".safetensors") - before < (32 + 3 * 2 + 1) * CHUNK
    assert not writer.failures and all(map(buffer.is_in, machine("third").find().checkpoints()))


def test_a_large_file_goes_in_parts_through_throttling(cloud, machine):
    first, count = machine("first"), itertools.count()
    cloud.proxy.fault = lambda method, path: refusal(503, "SlowDown") if "part" in path and next(count) < 2 else None
    large = [snapshot("large", w=noise(0, 1 << 20) * 17)]
    writer = first.start()
    writer.save(1, large)
    first.run.release()
    assert not writer.failures and next(count) > 2
    assert contents(machine("second").resume().load()) == contents(large)


def test_the_index_is_written_last_and_a_checkpoint_without_it_does_not_count(cloud, machine):
    first = machine("first", lease_seconds=1)
    writer = first.start()
    writer.save(1)
    cloud.proxy.fault = lambda method, path: refusal(400, "Bad") if method == "PUT" and "index" in path else None
    writer.save(2)
    first.die()
    cloud.proxy.fault = lambda method, path: None
    assert writer.failures
    assert machine("second").resume().number == 1


def test_a_live_holder_keeps_the_run_and_one_that_was_paused_is_fenced(cloud, machine):
    first, second = machine("first", lease_seconds=2), machine("second")
    writer = first.start(keep=0)
    writer.save(1)
    assert second.find().is_live() and not second.run.acquire()

    first.freeze()
    assert second.resume().number == 1
    for number in (2, 3, 4):  # It comes back, saves, and prunes the checkpoint that the other has resumed.
        writer.save(number, [snapshot(f"stale {number}")])
    first.run.update(state="finished")
    first.run.release()
    assert len(writer.failures) == 3 and "has taken over" in str(writer.failures[0])
    third = machine("third").find()
    assert numbers(third) == [1] and third.record["state"] == "unfinished"
    assert contents(third.checkpoints()[0].load()) == contents(chain(1))


@pytest.mark.parametrize("fault", [refusal(500, "InternalError"), refusal(429, "TooManyRequests"), "cut", "lose"])
def test_every_third_request_may_fail(cloud, machine, fault):
    count = itertools.count()
    cloud.proxy.fault = lambda method, path: None if next(count) % 3 else fault
    first = machine("first")
    writer = first.start()
    for number in (1, 2, 3):
        writer.save(number)
    first.run.release()
    assert not [failure for failure in writer.failures if isinstance(failure, lease.Fenced)]
    assert contents(machine("second").resume().load()) == contents(chain(3))


@pytest.mark.parametrize("fault", ["hang", refusal(400, "ExpiredToken")])
def test_an_outage_holds_up_no_save_and_the_newest_arrives_afterwards(cloud, machine, capsys, fault):
    first = machine("first", lease_seconds=1)
    writer = first.start()
    writer.save(1)
    cloud.proxy.fault = lambda method, path: fault
    for number in range(2, 20):
        writer.save(number)
        assert len(held_data(first.run)) <= 4, "the spool grows"
    assert numbers(first.run) == [19, 1]
    said = " ".join(map(str, writer.failures))
    assert ("is not available" if fault == "hang" else "have expired") in said
    assert not any(secret in said for secret in (TOKEN, SECRET, KEY_ID))

    cloud.proxy.fault = lambda method, path: None
    cloud.proxy.closing.set()
    second = machine("second")
    eventually(lambda: numbers(second.find())[0] == 19 and "again" in capsys.readouterr().err)
    assert contents(second.run.checkpoints()[0].load()) == contents(chain(19))


@pytest.mark.parametrize("overtaken", [False, True])
def test_what_was_never_uploaded_is_resumed_unless_another_machine_has_gone_on(cloud, machine, overtaken):
    first = machine("first", lease_seconds=1)
    writer = first.start()
    writer.save(1)
    cloud.proxy.fault = lambda method, path: refusal(403, "AccessDenied")
    writer.save(2)
    writer.save(3)
    (first.run.folder / "journal").mkdir()
    (first.run.folder / "journal" / "backup").write_text("the only copy")
    first.die()
    cloud.proxy.fault = lambda method, path: None
    expected = chain(3)
    if overtaken:
        second, expected = machine("second"), [snapshot("theirs")]
        second.resume()
        Recorder(second.run).save(next_number(second.run), [snapshot("theirs")])
        second.run.release()
    again = machine("first")
    assert contents(again.resume().load()) == contents(expected)
    again.run.release()
    assert contents(machine("third").resume().load()) == contents(expected)
    assert (again.run.folder / "journal" / "backup").exists() and not any("backup" in key for key in cloud.objects())


def test_deleting_the_spool_deletes_nothing_in_the_bucket(cloud, machine):
    first = machine("first")
    writer = first.start()
    (first.run.folder / "readings").mkdir()
    (first.run.folder / "readings" / "rank0.json").write_text("{}")
    writer.save(1)
    shutil.rmtree(first.folder)
    first.run.mirror.flush()
    writer.save(2, [snapshot("later")])
    first.run.release()
    second = machine("second")
    assert contents(second.resume().load()) == contents([snapshot("later")])
    assert contents(second.run.checkpoints()[1].load()) == contents(chain(1))
    assert (second.run.folder / "readings" / "rank0.json").exists()


def test_damage_in_the_spool_is_mended_and_damage_in_the_bucket_is_found(cloud, machine):
    first = machine("first")
    first.start().save(1, [snapshot("one")])
    flip(held_data(first.run)[0])
    assert contents(first.run.checkpoints()[0].load()) == contents([snapshot("one")])
    first.run.release()
    [key] = [key for key in cloud.objects() if key.endswith(".safetensors")]
    cloud.do("PUT", key, cloud.do("GET", key)[:-1] + b"?")
    with pytest.raises(Damaged, match="checksum"):
        machine("second").resume().load()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"files": {"../../escaped": ["key", 1, 1, "text"]}}, "outside its run"), ({"version": 2}, "later release")],
)
def test_an_index_that_cannot_be_used_is_left_alone(cloud, machine, capsys, tmp_path, change, complaint):
    body = {"version": 1, "epoch": "a", "serial": 1, "holder": None, "files": {}, "applied": {}}
    cloud.do("PUT", "runs/20260101-000000-host/index.json", sealed.seal(body | change))
    machine("first").spool.refresh()
    assert complaint in capsys.readouterr().err
    assert not list_runs(tmp_path / "first") and not list(tmp_path.rglob("escaped"))


def test_a_server_that_ignores_conditions_is_refused(cloud, machine):
    cloud.proxy.fault = lambda method, path: "heedless"
    with pytest.raises(DetrainError, match="ignores conditional writes"):
        machine("first").spool.bucket.probe()
    assert not cloud.objects()


def two_hosts(first, second):
    """Let rank 1 on another host into the run that `first` holds, and return both writers."""
    number = next_number(first.run)
    second.run = Run(second.folder / "runs" / first.run.folder.name, first.run.record, first.run.created)
    assert second.run.acquire(1, ticket=first.run.share(2))
    return [Recorder(each.run, rank=rank, ranks=2, attempt=number, keep=0) for rank, each in enumerate((first, second))]


def part(number, rank):
    return [snapshot(f"{number} of {rank}", replicated=noise(number, BIG), own=noise((number, rank)))]


def save_both(writers, number):
    for rank, writer in enumerate(writers):
        writer.start(number, part(number, rank))
    for writer in writers:
        writer.wait()


def test_ranks_with_separate_disks_upload_once_what_they_replicate(cloud, machine):
    first, second = machine("first"), machine("second")
    first.start()
    writers = two_hosts(first, second)
    for number in range(1, 7):
        save_both(writers, number)
    assert not writers[0].failures and not writers[1].failures
    assert cloud.traffic("PUT", ".safetensors") < 6 * 1.2 * BIG
    assert len(files(second.run, "*.rank1.json")) <= 4 and len(held_data(second.run)) <= 2
    first.run.release()
    second.run.release()

    third, fourth = machine("third"), machine("fourth")
    assert contents(third.resume().load(0)) == contents(part(6, 0))
    assert not any("rank1" in path.name for path in held_data(third.run))
    two_hosts(third, fourth)
    loaded = open_run(fourth.run.folder).checkpoints()[0].load(1, check_all_ranks=False)
    assert contents(loaded) == contents(part(6, 1))


def test_the_last_whole_checkpoint_stays_while_one_rank_cannot_upload(cloud, machine):
    first, second = machine("first", lease_seconds=2), machine("second")
    first.start()
    writers = two_hosts(first, second)
    save_both(writers, 1)
    cloud.proxy.fault = lambda method, path: refusal(403, "AccessDenied") if "rank1" in path else None
    for number in range(2, 7):
        save_both(writers, number)
    assert writers[1].failures and len(files(second.run, "*.rank1.json")) <= 3
    first.die()
    second.freeze()
    cloud.proxy.fault = lambda method, path: None
    third = machine("third")
    assert third.resume().number == 1
    with pytest.raises(lease.Fenced):  # The lost job's rank 1 comes back, and must not complete a checkpoint.
        second.run.mirror.flush()
    checkpoint = machine("fourth").find().checkpoints()[0]
    assert [contents(checkpoint.load(rank)) for rank in (0, 1)] == [contents(part(1, rank)) for rank in (0, 1)]


def test_the_sample_of_version_1_still_opens(cloud, machine):
    sample = ROOT / "fixtures" / "formats" / "bucket-1"
    for path in filter(Path.is_file, sample.rglob("*")):
        cloud.do("PUT", path.relative_to(sample).as_posix(), path.read_bytes())
    checkpoint = machine("first").resume()
    assert [bytes(checkpoint.load(rank)[0].tensors[0].data) for rank in (0, 1)] == [b"zero", b"one"]

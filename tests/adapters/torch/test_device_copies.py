"""What leaves a device at a save, with a stand-in that counts the bytes and does each copy as late as it may."""

import gc
import os

import pytest
import xxhash
from harness import ROOT
from worlds import bare_process, carried, difference

from rewriter.state.baseline import Baseline
from rewriter.state.copying import Buffers
from rewriter.state.restore import restore
from rewriter.state.snapshot import capture

pytestmark = pytest.mark.slow
MB, ROW, FINGERPRINT = 1 << 20, 1 << 16, 24


@pytest.fixture(autouse=True)
def _import_torch():
    """Not at collection, which `make quick` does too."""
    global torch, device_copies, device_fingerprints, models, tensors
    torch = pytest.importorskip("torch")
    from rewriter.adapters.torch import device_copies, device_fingerprints, models, tensors


@pytest.fixture
def device(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "fixtures" / "lib")
    from stand_in_device import StandIn

    monkeypatch.setattr(device_copies, "SLOT_BYTES", MB // 4)
    monkeypatch.setattr(device_fingerprints, "_PIECE_BYTES", 4 * ROW)
    with StandIn(monkeypatch.setattr) as device:
        yield device


@pytest.fixture
def process(device):
    process = bare_process(tensors, models)
    process.handlers.register(torch.UntypedStorage, device.handler)
    yield process
    process.patcher.undo()


def noise(size):
    raw = os.urandom(size)
    return raw, torch.frombuffer(bytearray(raw), dtype=torch.uint8).clone()


def set_up():
    torch.manual_seed(0)
    return {"frozen": [torch.randn(MB // 4 + 1) for _ in range(3)], "trained": [torch.randn(n) for n in (9, MB // 2)]}


def train(world):
    for tensor in world["trained"]:
        tensor.data.add_(1)


def test_only_what_changed_leaves_the_device_and_only_once(device, process):
    world, buffers = set_up(), Buffers()
    baseline = Baseline(process.state, world)
    baseline.fingerprint()
    locked = []
    for compared in (5, 3, 3):
        train(world)
        device.bytes = 0
        saved = capture(baseline, buffers)
        assert device.bytes == 36 + 2 * MB + compared * FINGERPRINT
        restore(Baseline(process.state, again := set_up()), saved.objects, saved.tensors)
        assert all(map(torch.equal, world["trained"], again["trained"]))
        buffers.give_back(saved.lent)
        locked.append(dict(device.locked))
    assert locked[0] == locked[2] and sorted(locked[0].values()) == [MB // 4, MB // 4, 2 * MB]


def test_one_bit_of_a_frozen_tensor_is_saved(process):
    def flip(world):
        world["frozen"][1].data.view(torch.int32)[-1] ^= -(1 << 31)

    first, second = carried(process, set_up, flip)
    assert all(map(torch.equal, first["frozen"], second["frozen"]))


@pytest.mark.parametrize("size", [1, 3, 24, ROW - 1, ROW, ROW + 1, 4 * ROW + 2, 9 * ROW])
def test_a_digest_is_that_of_the_same_bytes_anywhere_else(device, size):
    raw, data = noise(size)
    storage = data.untyped_storage()
    assert device.handler.digest(storage) == xxhash.xxh3_128_hexdigest(raw)
    assert device.handler.digest_part(storage, 1, size - 1) == xxhash.xxh3_128_hexdigest(raw[1:])
    digest = device.handler.digest(storage)
    for place in {0, size // 2, size - 1, min(ROW, size) - 1, min(4 * ROW, size - 1)}:
        for bit in (1, 128):
            data[place] ^= bit
            assert device.handler.has_digest(storage, digest) is False
            data[place] ^= bit
    assert device.handler.has_digest(storage, digest) is True
    assert device.handler.has_digest(storage, "another") is None
    data[0] ^= 1
    assert device.handler.digest(storage) == tensors.HOST.digest(storage) != digest


def test_a_fingerprint_is_the_sum_that_its_bound_is_proved_for():
    raw, data = noise(1001)
    words = memoryview(raw + bytes(3)).cast("i")
    keys = device_fingerprints._keys(0, data.device).tolist()
    wanted = [sum(map(int.__mul__, words, each)) % 2**64 for each in keys]
    assert [each % 2**64 for each in device_fingerprints.take(data)[1:]] == wanted


@pytest.mark.parametrize("width", [4, ROW, 4 * ROW])
def test_parts_that_change_places_or_signs_change_the_fingerprint(device, width):
    data = noise(8 * ROW)[1]
    swapped = data.view(-1, width).flip(0).flatten()
    negated = (data.view(torch.int32) ^ -(1 << 31)).view(torch.uint8)
    assert len({device_fingerprints.take(each) for each in (data, swapped, negated, data.clone())}) == 3


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(("name", "fault"), [("_sums", out_of_memory), ("_is_exact", lambda device: False)])
def test_a_device_that_cannot_make_a_fingerprint_is_compared_by_copy(process, monkeypatch, name, fault):
    def change(world):
        monkeypatch.setattr(device_fingerprints, name, fault)
        train(world)

    assert [len(each.data) for each in difference(process, set_up(), change).tensors] == [36, 2 * MB]


@pytest.mark.parametrize("refuses", [False, True])
def test_pinned_memory_is_bounded_and_given_back(device, process, monkeypatch, refuses):
    def change(world):
        for tensor in world["frozen"] + world["trained"]:
            tensor.neg_()

    monkeypatch.setattr(device_copies, "MOST_PINNED_BYTES", 2 * MB)
    device.refuses_to_lock = refuses
    saved = difference(process, world := set_up(), change)
    assert sorted(device.locked.values()) == ([] if refuses else [MB // 4, MB // 4, MB + 4])
    held = [bytes(tensor.numpy()) for tensor in world["frozen"] + world["trained"]]
    assert sorted(bytes(each.data) for each in saved.tensors) == sorted(held)
    del saved
    gc.collect()
    assert len(device.locked) == (0 if refuses else 2) and not device.strays


def test_a_copy_that_was_cut_short_never_arrives_later(device):
    def interrupt(at, piece):
        raise KeyboardInterrupt

    copies, (raw, data), got = device_copies.Copies(), noise(MB), []
    with pytest.raises(KeyboardInterrupt):
        copies.send(data, interrupt)
    copies.send(data, lambda at, piece: got.append(bytes(piece)))
    copies.settle()
    assert b"".join(got) == raw

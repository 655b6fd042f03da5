"""Take bytes off a device: on a stream of our own, through page-locked memory of bounded size that is reused.

CUDA starts a context, of some hundred megabytes, on the current device of whichever thread calls it. That is device 0
unless the script has chosen another on that thread, so we choose the tensor's own around our calls.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rewriter.plugin import address_of, allocate, debug

MOST_PINNED_BYTES = 2 << 30
"""Of the snapshots' buffers. The system cannot page such memory out, and each rank has its own."""
SLOT_BYTES = 16 << 20
_PINNED_FROM = 1 << 20
_PORTABLE = 1
"""`cudaHostRegisterPortable`: the memory counts as pinned for every device."""

Receiver = Callable[[int, memoryview], object]
"""Is given the pieces of a tensor in order, each with its offset. It may not keep one."""


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


def as_tensor(buffer: memoryview) -> Any:
    return torch.frombuffer(buffer, dtype=torch.uint8)


class Copies:
    """The copies from all devices. One may be left running until `settle`."""

    def __init__(self) -> None:
        self._lanes: dict[torch.device, _Lane] = {}
        self._busy: set[_Lane] = set()
        self._pinned: dict[int, int] = {}
        """The sizes of the snapshots' page-locked buffers, by address."""
        self._allocators: dict[torch.device, Callable[[int], memoryview]] = {}

    def allocator(self, device: torch.device) -> Callable[[int], memoryview]:
        """Return what makes a snapshot's buffers. It is always the same object, since they are reused by it."""
        return self._allocators.setdefault(device, functools.partial(self._allocate, device))

    def _allocate(self, device: torch.device, size: int) -> memoryview:
        """A device writes straight into large buffers, until the bound is reached."""
        if size < _PINNED_FROM or size + sum(self._pinned.copy().values()) > MOST_PINNED_BYTES:
            return allocate(size)
        buffer = _page_locked(size, device)
        self._pinned[address_of(buffer)] = size
        weakref.finalize(buffer, self._pinned.pop, address_of(buffer), None).atexit = False
        return buffer

    def fetch(self, source: Any, into: memoryview) -> None:
        """Copy a flat tensor of bytes."""
        if not has_streams(source.device):
            as_tensor(into).copy_(source)
        elif self._pinned.get(address_of(into)) == len(into):
            with self._lane(source.device) as lane:
                lane.copy(source, into)
        else:
            self.send(source, lambda at, piece: as_tensor(into[at : at + len(piece)]).copy_(as_tensor(piece)))

    def send(self, source: Any, receive: Receiver) -> None:
        """Hand over a flat tensor of bytes piece by piece, so that no buffer of its size is needed."""
        if has_streams(source.device):
            with self._lane(source.device) as lane:
                lane.send(source, receive)
            return
        slot = allocate(min(len(source), SLOT_BYTES))
        for at in range(0, len(source), SLOT_BYTES):
            piece = slot[: len(source) - at]
            as_tensor(piece).copy_(source[at : at + len(piece)])
            receive(at, piece)

    def settle(self) -> None:
        try:
            for lane in self._busy:
                lane.deliver()
        finally:
            self._stop()

    @contextlib.contextmanager
    def _lane(self, device: torch.device) -> Iterator[_Lane]:
        try:
            with torch.cuda.device(device):
                lane = self._lanes[device] = self._lanes.get(device) or _Lane(device)
                if lane not in self._busy:
                    torch.cuda.synchronize(device)  # The script may have written from any stream.
                    self._busy.add(lane)
                yield lane
        except BaseException:  # A piece that came later would land in a buffer that has another use by then.
            self._stop()
            raise

    def _stop(self) -> None:
        while self._busy:
            self._busy.pop().stop()


class _Slot:
    def __init__(self, device: torch.device) -> None:
        self.memory, self.used = _page_locked(SLOT_BYTES, device), 0
        self.filled = torch.cuda.Event()
        self.pieces: list[tuple[Receiver, int, memoryview]] = []


class _Lane:
    """One device's stream and two slots. The device fills one slot while the CPU empties the other."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._slots = [_Slot(device), _Slot(device)]

    def copy(self, source: Any, into: memoryview) -> None:
        with torch.cuda.stream(self._stream):
            as_tensor(into).copy_(source, non_blocking=True)

    def send(self, source: Any, receive: Receiver) -> None:
        at = 0
        while at < len(source):
            slot = self._slots[0]
            piece = slot.memory[slot.used : slot.used + len(source) - at]
            self.copy(source[at : at + len(piece)], piece)
            slot.pieces.append((receive, at, piece))
            slot.used += len(piece)
            at += len(piece)
            if slot.used == len(slot.memory):
                self._turn()

    def _turn(self) -> None:
        self._slots[0].filled.record(self._stream)
        self._slots.reverse()
        slot = self._slots[0]
        if slot.pieces:
            slot.filled.synchronize()
        for receive, at, piece in slot.pieces:
            receive(at, piece)
        slot.pieces, slot.used = [], 0

    def deliver(self) -> None:
        for _ in self._slots:
            self._turn()

    def stop(self) -> None:
        """Wait for the device, and drop what has not been delivered."""
        for slot in self._slots:
            slot.pieces, slot.used = [], 0
        self._stream.synchronize()


def _page_locked(size: int, device: torch.device) -> memoryview:
    """torch's own pinned memory would be rounded up to a power of two, and never given back."""
    pages = allocate(size)
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(address_of(pages), size, _PORTABLE)):
            # Ordinary memory only makes the copy slower. But CUDA keeps the error for the next kernel, so that is ours.
            with debug.suppress(Exception):
                torch.ones(1, device=device)
            return pages
    # The pages must be unlocked before they are unmapped, so the finalizer holds them.
    buffer = memoryview(pages)
    weakref.finalize(buffer, _unlock, torch.cuda, pages, device, os.getpid()).atexit = False
    return buffer


def _unlock(cuda: Any, pages: memoryview, device: torch.device, process: int) -> None:
    """This may run on any thread, such as the writer's. A forked worker may not touch a device."""
    if os.getpid() == process:
        with cuda.device(device):
            cuda.cudart().cudaHostUnregister(address_of(pages))

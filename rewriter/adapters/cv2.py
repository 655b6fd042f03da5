"""OpenCV: `randn`, `randu`, `randShuffle` and `kmeans` draw from an RNG of 64 bits that each thread keeps in C++.

Python can seed it with 32 bits, and cannot read it. So we find it in OpenCV's thread-local table, and prove the place
by seeding. It starts from a constant, so a script that uses it was repeatable already, and keeps its numbers.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any

import cv2

from rewriter.plugin import Host, PerThreadRng, Writer, debug, derive

_UNSEEDED = 0xFFFFFFFF
_PROOFS = (0x5EED1234, 0x1234F00D)
_MOST_SLOTS = 256
_WORD = struct.calcsize("P")
_DRAWING = ("randn", "randu", "randShuffle", "kmeans")

WRITERS = {"cv2": [Writer("imwrite", 0, "filename")]}


def install(host: Host) -> None:
    rng = _find()

    def seed(value: int) -> None:
        if rng:
            rng.set(derive(value, "cv2") % 2**63 | 1)  # Zero would stay zero for ever.
        else:
            cv2.setRNGSeed(derive(value, "cv2") % 2**31)

    if host.runs_tasks or host.seed_was_chosen:
        seed(host.seed)
    host.add_task_rng(PerThreadRng("cv2", seed))
    if rng:
        host.add_global_state("cv2", rng.read, rng.write, seed)
        return

    def draw(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if host.in_loop and not host.in_thread_task:
            text = f"cv2.{original.__name__} draws from an RNG that we cannot save with this build of OpenCV"
            host.warn("library-random", f"{text}; a resume may not be exact")
        return original(*args, **kwargs)

    for name in _DRAWING:
        host.wrap(cv2, name, draw)


class ThreadRng:
    """The calling thread's. A POSIX thread key leads to a vector of slots, one of which points to it."""

    def __init__(self, table_of: Callable[[int], int], key: int, slot: int) -> None:
        self._table_of, self._key, self._slot = table_of, key, slot

    def _state(self) -> ctypes.c_uint64 | None:
        """OpenCV makes a thread's table, and each slot, at the first use."""
        if not (table := self._table_of(self._key)):
            return None
        start, end = (ctypes.c_size_t * 2).from_address(table)
        slot = start + self._slot * _WORD
        address = slot < end and ctypes.c_size_t.from_address(slot).value
        return ctypes.c_uint64.from_address(address) if address else None

    def read(self) -> bytes:
        state = self._state()
        return struct.pack("<Q", _UNSEEDED if state is None else state.value)

    def write(self, saved: bytes) -> None:
        self.set(*struct.unpack("<Q", saved))

    def set(self, value: int) -> None:
        cv2.setRNGSeed(1)
        state = self._state()
        assert state is not None
        state.value = value


def _find() -> ThreadRng | None:
    """Return the RNG, with the state that it had, or None if it is not where we look."""
    if os.name != "posix":
        return None
    table_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_ulong)(("pthread_getspecific", ctypes.CDLL(None)))
    with _reader() as peek:

        def slots() -> dict[tuple[int, int], int]:
            found: dict[tuple[int, int], int] = {}
            for key in range(os.sysconf("SC_THREAD_KEYS_MAX")):
                start, end = peek(table_of(key), "PP") or (0, 0)
                count = (end - start) // _WORD
                for slot, address in enumerate(peek(start, f"{count}P") if 0 < count <= _MOST_SLOTS else ()):
                    found.update(((key, slot), value) for value in peek(address, "Q"))
            return found

        before = slots()
        places = None
        for proof in _PROOFS:
            cv2.setRNGSeed(proof)
            places = {place for place, value in slots().items() if value == proof and (not places or place in places)}
    if not places or len(places) > 1:
        cv2.setRNGSeed(0)  # It takes 0 to mean the state that it starts with.
        return None
    (place,) = places
    rng = ThreadRng(table_of, *place)
    rng.set(before.get(place, _UNSEEDED))
    return rng


@contextlib.contextmanager
def _reader() -> Iterator[Callable[[int, str], tuple[int, ...]]]:
    """Give a function that unpacks memory. It goes through a pipe, so a bad address gives nothing, and no crash."""
    source, sink = os.pipe()

    def peek(address: int, layout: str) -> tuple[int, ...]:
        if not address:
            return ()
        try:
            copied = os.write(sink, (ctypes.c_char * struct.calcsize(layout)).from_address(address))
            return struct.unpack(layout, os.read(source, copied))
        except (OSError, struct.error):
            debug.swallowed()
            return ()

    try:
        yield peek
    finally:
        os.close(source)
        os.close(sink)

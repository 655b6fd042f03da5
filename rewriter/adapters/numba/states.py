"""Read, write and seed one thread's RNGs. Numba has no public way, and its private one drops a pending normal value."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import threading
from collections.abc import Iterator

from numba import _helperlib

from rewriter.plugin import REMEDY, Moved, require

_WORDS = 624
SEED_BYTES = 4 * _WORDS
"""How many bytes Numba asks the system for."""

Pair = list[bytes]
"""The states behind `random` and `np.random`. An empty one stands for one that has not been used."""


class _State(ctypes.Structure):
    _fields_ = (
        ("index", ctypes.c_int),
        ("words", ctypes.c_uint * _WORDS),
        ("has_gauss", ctypes.c_int),
        ("gauss", ctypes.c_double),
        ("is_initialized", ctypes.c_int),
    )


def key_for(*labels: object) -> bytes:
    return hashlib.shake_128(repr(labels).encode()).digest(SEED_BYTES)


class States:
    """Asking Numba where an RNG lies would seed it. So a thread is known by the address of a third, unused RNG, from
    which the other two lie at the same distance in every thread."""

    def __init__(self) -> None:
        require(_helperlib, "c_helpers", "rnd_get_py_state_ptr", "rnd_get_np_state_ptr", "rnd_get_state", "rnd_seed")
        self._unused = ctypes.PYFUNCTYPE(ctypes.c_ssize_t)(_helperlib.c_helpers["get_internal_random_state"])
        self._locating: set[int | None] = set()
        addresses = _helperlib.rnd_get_py_state_ptr(), _helperlib.rnd_get_np_state_ptr()
        self._distances = [address - self._unused() for address in addresses]
        for address in addresses:
            state = _State.from_address(address)
            if _helperlib.rnd_get_state(address) != (state.index, list(state.words)) or state.is_initialized != 1:
                raise Moved("this release lays its RNGs out otherwise", REMEDY)

    @contextlib.contextmanager
    def locating(self, thread: int | None) -> Iterator[None]:
        """Mark that this thread, or with None every thread, may ask for a seed for the unused RNG."""
        self._locating.add(thread)
        try:
            yield
        finally:
            self._locating.discard(thread)

    def is_locating(self) -> bool:
        return None in self._locating or threading.get_ident() in self._locating

    def locate(self) -> int:
        """Return the address that stands for the calling thread."""
        with self.locating(threading.get_ident()):
            return int(self._unused())

    def seed(self, seed: int) -> None:
        thread = self.locate()
        for number, distance in enumerate(self._distances):
            _helperlib.rnd_seed(thread + distance, key_for(seed, number)[:16])

    def read(self, thread: int) -> Pair:
        states = (_State.from_address(thread + distance) for distance in self._distances)
        return [bytes(state) if state.is_initialized else b"" for state in states]

    def write(self, thread: int, pair: Pair) -> None:
        size = ctypes.sizeof(_State)
        for distance, state in zip(self._distances, pair, strict=True):
            ctypes.memmove(thread + distance, state.ljust(size, b"\0"), size)

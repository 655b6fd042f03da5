"""A `memoryview` over bytes that are known only by their address, such as a tensor's storage."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from rewriter.cpython import switch

_WRITABLE = 0x200  # PyBUF_WRITE


def view_memory(address: int, size: int, owner: object = None) -> memoryview:
    """Return a writable view of raw memory. It keeps `owner` alive; without one, the caller must."""
    if not size:
        return memoryview(bytearray())
    if owner is None and switch.is_on():  # Quicker, since ctypes makes a class for each size of array.
        return _from_memory()(address, size, _WRITABLE)  # type: ignore[no-any-return]
    held: Any = (ctypes.c_ubyte * size).from_address(address)
    held.owner = owner
    return memoryview(held).cast("B")


@functools.cache
def _from_memory() -> Any:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
    return signature(("PyMemoryView_FromMemory", ctypes.pythonapi))

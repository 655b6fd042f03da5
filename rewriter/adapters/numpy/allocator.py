"""Make `np.ndarray(shape)` give zeros in set-up, for the reason that `np.empty` does.

A type's call cannot be wrapped, but NumPy lets its allocator be replaced (NEP 49). That slows every allocation a
little, so it is done only for a project whose source has such a call.
"""

from __future__ import annotations

import ctypes
import importlib
import re
import sys

from rewriter.plugin import Host

_CALL = re.compile(rb"ndarray\((?<!\wndarray\()")  # One that begins with a literal is far quicker to search for.
_GET_HANDLER, _SET_HANDLER = 305, 304
"""Places in NumPy's C API, from release 1.22."""
_NAME = b"mem_handler"
_Address, _Size = ctypes.c_void_p, ctypes.c_size_t
_Malloc = ctypes.PYFUNCTYPE(_Address, _Address, _Size)
_Calloc = ctypes.PYFUNCTYPE(_Address, _Address, _Size, _Size)


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", _Address),
        ("malloc", _Malloc),
        ("calloc", _Calloc),
        ("realloc", _Address),
        ("free", _Address),
    )


def install(host: Host) -> None:
    host.when_source_has(_CALL, lambda: _zero_until_a_loop(host))


def _zero_until_a_loop(host: Host) -> None:
    core = sys.modules.get("numpy._core._multiarray_umath") or importlib.import_module("numpy.core._multiarray_umath")
    if not host.in_set_up or not hasattr(core, "get_handler_name"):
        return
    pointer_in = ctypes.PYFUNCTYPE(_Address, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, _Address, ctypes.c_char_p, _Address)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    api = ctypes.cast(pointer_in(core._ARRAY_API, None), ctypes.POINTER(_Address))
    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(api[_SET_HANDLER])
    usual = ctypes.PYFUNCTYPE(ctypes.py_object)(api[_GET_HANDLER])()
    handler = _Handler.from_buffer_copy(_Handler.from_address(pointer_in(usual, _NAME)))
    calloc = handler.calloc
    handler.malloc = _Malloc(lambda context, size: calloc(context, size, 1))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((handler, _NAME)))  # Arrays use these until the interpreter's very end.

    before = [set_handler(capsule_of(ctypes.addressof(handler), _NAME, None))]

    def put_back() -> None:
        while before:
            set_handler(before.pop())

    host.observe(entered=put_back)
    host.on_undo(put_back)

"""Tell whether a code object has been called, at no cost to the call.

Before 3.12 the interpreter counts calls in the code object, to know when to optimise it. The self-test finds the
counter. Later releases have `sys.monitoring` instead, and there `available()` is false.
"""

from __future__ import annotations

import ctypes
import sys
from types import CodeType

from rewriter.cpython import switch

_offset, _unused = 0, b""
"""Where the counter lies in a code object, and its bytes before the first call."""


def was_called(code: CodeType) -> bool:
    """Ask `available()` first."""
    return ctypes.string_at(id(code) + _offset, len(_unused)) != _unused


def _self_test() -> bool:
    global _offset, _unused
    if sys.version_info >= (3, 12):
        return False
    first, second = (eval("lambda: None") for _ in range(2))

    def read(code: CodeType) -> bytes:
        return ctypes.string_at(id(code), CodeType.__basicsize__)

    first()  # Python 3.10 also keeps a frame from the first call, so the counter is what the second one changes.
    once = read(first.__code__)
    first()
    pairs = enumerate(zip(once, read(first.__code__), strict=True))
    (_offset,) = (at for at, (old, new) in pairs if old != new and at >= object.__basicsize__)
    _unused = read(second.__code__)[_offset : _offset + 2]
    for _ in range(300):  # It must not come round to its first value.
        second()
        if not was_called(second.__code__):
            return False
    return True


available = switch.after_self_test(_self_test)

"""Decides whether this package may touch the interpreter's memory."""

from __future__ import annotations

import ctypes
import sys
import sysconfig
from collections.abc import Callable

from rewriter import debug

UNAVAILABLE = "on this Python, or with DETRAIN_CPYTHON=0"
"""Ends a warning about what is not done for lack of this package."""

_NEWEST = (3, 14)
"""Later releases keep part of a list's iterator in a second slot of the frame, which is not an object."""


def _is_known() -> bool:
    return (
        sys.implementation.name == "cpython"
        and sys.version_info[:2] <= _NEWEST
        and not sysconfig.get_config_var("Py_GIL_DISABLED")
        and hasattr(ctypes, "pythonapi")
    )


_on = _is_known()


def turn(on: bool) -> None:
    """Apply the user's setting. On a Python that we do not know, the switch stays off."""
    global _on
    _on = on and _is_known()
    if not _on:
        debug.log(f"the interpreter's memory is left alone: {'this Python is unknown' if on else 'DETRAIN_CPYTHON=0'}")


def is_on() -> bool:
    return _on


def after_self_test(self_test: Callable[[], bool]) -> Callable[[], bool]:
    """Return a module's `available`. The test runs once, at the first need, and never while the switch is off."""
    passed: bool | None = None

    def available() -> bool:
        nonlocal passed
        if _on and passed is None:
            try:
                passed = self_test()
            except (LookupError, ValueError, AttributeError):
                debug.swallowed()
                passed = False
            debug.log(f"{self_test.__module__} is {'on' if passed else 'off: its self-test failed'}")
        return _on and bool(passed)

    return available

"""Keep Python's garbage collector off for a while. Its switch is one for all threads, so the pauses are counted.

There is no lock here. A collection could start under it, and run a finalizer that waits for a thread that waits for it.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_pausing: list[int] = []
"""A thread's id for each pause that has begun and not ended."""
_is_ours = False
"""We switched the collector off, and not the script."""


def pause() -> None:
    """Begin a pause, without allocating anything that could set off a collection. `resume` ends it."""
    _pausing.append(threading.get_ident())
    _switch()


def resume() -> None:
    _pausing.remove(threading.get_ident())
    _switch()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Surround work that makes many objects. With a framework loaded, a collection costs ten walks of the state."""
    pause()
    try:
        yield
    finally:
        resume()


def _switch() -> None:
    """In this order of lines, the collector is never left off with `_is_ours` false, however threads take turns."""
    global _is_ours
    while True:
        is_wanted_off = bool(_pausing)
        if is_wanted_off and gc.isenabled():
            gc.disable()
            _is_ours = True
        elif not is_wanted_off and _is_ours:
            _is_ours = False
            gc.enable()
        if is_wanted_off == bool(_pausing):
            return


def _forget_other_threads() -> None:
    _pausing[:] = [thread for thread in _pausing if thread == threading.get_ident()]
    _switch()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)

"""Make `np.empty` and `np.empty_like` give zeros.

An array that a checkpoint leaves out must be the same after each set-up, or the run is another experiment. Whatever
the allocator had left in a buffer that is not yet written would pass for changed data.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from rewriter.plugin import Host, above


def install(host: Host) -> None:
    def is_wanted(made: Any) -> bool:
        """Inside a loop, libraries make scratch arrays at every step and fill them at once."""
        if host.in_loop and not host.owns(above(3)):
            return False
        return isinstance(made, np.ndarray) and not made.dtype.hasobject

    def empty(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        # Unlike a fill, this leaves the pages of a large buffer unused until they are written.
        return np.zeros(*args, **kwargs) if is_wanted(made) else made

    def empty_like(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        if is_wanted(made) and (made.flags.forc or made.flags.owndata):  # Its elements have no gaps between them.
            ctypes.memset(made.__array_interface__["data"][0], 0, made.nbytes)
        return made

    for wrapper in (empty, empty_like):
        host.stand_in(np, wrapper.__name__, wrapper)

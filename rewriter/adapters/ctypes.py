"""The C library's `rand`, `random` and `drand48`, for a script that uses them through ctypes or its own C code.

They are saved only then, because other libraries' threads draw from them at moments that follow the clock. They start
from constants, so such a script was repeatable already, and keeps its numbers.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any

from rewriter.plugin import Host, debug, derive

State = dict[str, bytes]

_BINARY = getattr(os, "O_BINARY", 0)
_NAMES = "s?rand|s?random|[dlms]rand48"
_SYMBOL = re.compile(f"\0_?({_NAMES})\0".encode())
_STATE_BYTES = (8, 32, 64, 128, 256)
"""By the type of RNG, which glibc keeps in the first word of the state."""


def install(host: Host) -> None:
    following: list[bool] = []

    def follow() -> None:
        if not following:
            following.append(True)
            _follow(host)

    def look_into(path: object) -> None:
        if isinstance(path, (str, os.PathLike)) and host.owns(os.fspath(path)):
            # Not by `open`, or the file would count as one that the script has read.
            with debug.suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | _BINARY), "rb") as file:
                if _SYMBOL.search(file.read()):
                    follow()

    def look_up(original: Callable[..., Any], library: Any, name: Any) -> Any:
        function = original(library, name)
        if isinstance(name, str) and re.fullmatch(_NAMES, name):
            host.exclude(function)  # Unlike other C functions, it hides no state from us.
            follow()
        return function

    def load(original: Callable[..., None], library: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        original(library, name, *args, **kwargs)
        look_into(name)

    def load_extension(original: Callable[..., Any], loader: Any, spec: Any) -> Any:
        look_into(loader.path)
        return original(loader, spec)

    host.wrap(ctypes.CDLL, "__getitem__", look_up)
    host.wrap(ctypes.CDLL, "__init__", load)
    host.wrap(ExtensionFileLoader, "create_module", load_extension)


def _follow(host: Host) -> None:
    if os.name != "posix" or not hasattr(libc := ctypes.PyDLL(None), "gnu_get_libc_version"):
        text = "the script uses the C library's RNG, which we can save only with glibc; a resume may not be exact"
        host.warn("library-random", text)
        return
    rngs = Glibc(libc)
    if host.runs_tasks:
        rngs.seed(host.seed)
    host.add_global_state("libc", rngs.read, rngs.write, rngs.seed)


class Glibc:
    """`setstate` and `seed48` each swap a state in, and return the one before. Swapping that back changes nothing."""

    def __init__(self, libc: ctypes.CDLL) -> None:
        self._libc = libc
        libc.setstate.restype = libc.seed48.restype = ctypes.c_void_p
        libc.setstate.argtypes = libc.seed48.argtypes = (ctypes.c_void_p,)
        self._blank = (ctypes.c_int32 * 64)()

    def _swap(self, saved: State | None) -> State:
        address = self._libc.setstate(self._blank)
        size = _STATE_BYTES[ctypes.c_int32.from_address(address).value % len(_STATE_BYTES)]
        before = {"rand": ctypes.string_at(address, size), "drand48": ctypes.string_at(self._libc.seed48(bytes(6)), 6)}
        state = saved or before
        if (
            len(state["rand"]) == size
        ):  # Otherwise the script has given `initstate` another buffer, which is its own state.
            ctypes.memmove(address, state["rand"], size)
        self._libc.setstate(address)
        self._libc.seed48(state["drand48"])
        return before

    def read(self) -> State:
        return self._swap(None)

    def write(self, saved: State) -> None:
        self._swap(saved)

    def seed(self, seed: int) -> None:
        self._libc.srand(derive(seed, "rand") % 2**31)
        self._libc.srand48(ctypes.c_long(derive(seed, "drand48") % 2**31))

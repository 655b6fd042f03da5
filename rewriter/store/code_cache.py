"""What is made from source and kept beside the runs, so that a start need not make it again. It may be deleted."""

from __future__ import annotations

import marshal
import os
import stat
import sys
from collections.abc import Callable
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import Any

import xxhash

import rewriter
from rewriter import debug
from rewriter.store import disk

_FORMAT = 1
_CHECKSUM_BYTES = 16


def cached(folder: Path, key: tuple[object, ...], make: Callable[[], tuple[Any, ...]], *, trust: bool) -> Any:
    """Return what `make` returned for this key, or call it now."""
    made = load(folder, key, trust=trust)
    if made is None:
        store(folder, key, made := make())
    return made


def load(folder: Path, key: tuple[object, ...], *, trust: bool) -> Any:
    """Return what was stored under this release of ours and of Python, or None.

    An entry that is damaged, or that somebody else could have written, is passed over.
    """
    name = _name(key)
    with debug.suppress(OSError):
        data = _read(folder / name, trust)
        if data[:_CHECKSUM_BYTES] == _checksum(name, data[_CHECKSUM_BYTES:]):
            debug.log(f"using the cached code in {folder / name}")
            return marshal.loads(data[_CHECKSUM_BYTES:])
    return None


def store(folder: Path, key: tuple[object, ...], made: tuple[Any, ...]) -> None:
    """A failure to write is passed over."""
    name = _name(key)
    with debug.suppress(OSError):
        folder.mkdir(disk.FOLDER_MODE, exist_ok=True)
        data = marshal.dumps(tuple(made))
        disk.replace(folder / name, _checksum(name, data) + data)


def _name(key: tuple[object, ...]) -> str:
    whole = (_FORMAT, rewriter.__version__, sys.version, MAGIC_NUMBER, sys.flags.optimize, key)
    return xxhash.xxh3_128_hexdigest(ascii(whole).encode())


def _checksum(name: str, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(name.encode() + data)


def _read(path: Path, trust: bool) -> bytes:
    """Loading an entry runs its code, so it must pass the test that a checkpoint does."""
    with os.fdopen(os.open(path, os.O_RDONLY | disk.BINARY | getattr(os, "O_NONBLOCK", 0)), "rb") as file:
        for status in (os.fstat(file.fileno()), os.stat(path.parent)) if hasattr(os, "geteuid") and not trust else ():
            if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
                raise PermissionError(f"somebody else may have written {path}")
        return file.read() or b""

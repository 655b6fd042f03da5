"""The files that a worker process holds open for writing across steps, such as an environment's log.

The main process may never hear of them, and could not move the worker's place in them. So one that the worker has
written from its first byte is part of the worker's state. One that it appends to is the main process's to roll back.
"""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterable
from typing import Any

from rewriter import debug
from rewriter.outputs import objects
from rewriter.process import Process
from rewriter.script.project import read_bytes

MOST_BYTES = 32 << 20
_CLASSES = (io.TextIOWrapper, io.BufferedWriter, io.FileIO)


class WorkerFiles:
    """Make it first thing in the worker: what is open by then is the parent's."""

    def __init__(self, process: Process) -> None:
        self._handler = objects.register(process, None)
        self._inherited = {_inode(int(name)) for name in (os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ())}
        self._files: list[Any] = []
        self.own: dict[str, Any] = {}
        """By their paths, those whose contents are saved here."""

    def find(self, state: Iterable[Any]) -> None:
        for file in (each for each in state if type(each) in _CLASSES and not each.closed and each.writable()):
            with debug.suppress(OSError, TypeError):  # It has no descriptor, or no name.
                if (inode := _inode(file.fileno())) and inode not in self._inherited:
                    self._files.append(file)
                    status = os.stat(path := os.path.realpath(file.name))
                    if file.mode[0] in "wx" and inode == (status.st_dev, status.st_ino):
                        self.own[path] = file

    def flush(self) -> None:
        for file in self._files:
            with debug.suppress(OSError, ValueError):  # It has been closed.
                file.flush()

    def read(self) -> list[bytes | None]:
        """Return the contents of each file in `own`, or None for one that is too large or gone."""
        self.flush()
        fits = {path: os.path.isfile(path) and os.path.getsize(path) <= MOST_BYTES for path in self.own}
        return [read_bytes(path) if fits[path] else None for path in self.own]

    def write(self, contents: list[bytes | None]) -> None:
        """Call this before the file objects are restored, which may close one, and `settle` afterwards."""
        for file, data in zip(self.own.values(), contents, strict=False):
            if data is not None and not file.closed:
                file.seek(0)
                file.truncate()
                with io.BufferedWriter(io.FileIO(file.fileno(), "w", closefd=False)) as raw:
                    raw.write(data)
                file.seek(0, os.SEEK_END)

    def settle(self) -> None:
        self._handler.settle()


def _inode(descriptor: int) -> tuple[int, int] | None:
    """Identify a regular file."""
    with debug.suppress(OSError):
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return status.st_dev, status.st_ino
    return None

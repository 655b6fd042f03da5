"""The files that the script holds open for writing: counting what they write, and pointing them at restored files."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from rewriter import debug
from rewriter.store import disk

Inode = tuple[int, int]


def raw_of(file: Any) -> Any:
    """Return the lowest layer of a file object."""
    buffer = file.buffer if isinstance(file, io.TextIOWrapper) else file
    return buffer.raw if isinstance(buffer, (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)) else buffer


def inode(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def writing_descriptors() -> Iterator[tuple[int, Inode]]:
    """List what this process holds open to write, C libraries and memory maps included. Windows does not tell."""
    with debug.suppress(OSError, ImportError):
        import fcntl

        for name in os.listdir("/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"):
            with debug.suppress(OSError):
                if fcntl.fcntl(int(name), fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                    yield int(name), inode(os.fstat(int(name)))


class Holder(Protocol):
    """A library's object that keeps a file open, and part of it in memory, as a database connection does."""

    def is_open(self) -> bool: ...

    def close(self) -> None: ...

    def has_changed(self) -> bool:
        """Tell whether the file may differ from what it was at the last call, or when it was opened."""

    def save(self, target: str) -> None:
        """Write to `target` what the file would hold if it were closed now."""

    def load(self, source: str) -> None:
        """Give the file the contents of `source`, and go on using it."""


def point(file: Any, path: str) -> None:
    """Make an open file object use the file that is now at `path`, from its end if it can write."""
    raw = raw_of(file)
    flags = os.O_RDONLY if not raw.writable() else os.O_CREAT | (os.O_RDWR if raw.readable() else os.O_WRONLY)
    descriptor = os.open(path, flags | disk.BINARY | (os.O_APPEND if "a" in raw.mode else 0), 0o666)
    try:
        os.dup2(descriptor, raw.fileno(), os.get_inheritable(raw.fileno()))
    finally:
        os.close(descriptor)
    file.seek(0, os.SEEK_END)  # Also drops what the object had read ahead.
    if not raw.writable():
        file.seek(0)


class OpenFile:
    """Hears of every write that leaves Python's buffers, before it reaches the disk.

    The buffered layers look `write` up on the raw file each time, so an attribute of the instance is enough, and the
    objects keep their exact types. The last flush may come while Python shuts down, so it uses no global name.
    """

    def __init__(
        self,
        file: Any,
        path: str,
        opaque: bool,
        on_write: Callable[[OpenFile, int | None, Any], None],
        on_close: Callable[[OpenFile], None],
    ) -> None:
        self.path: str | None = path
        self.opaque = opaque
        """A library wraps it in a format of its own, such as gzip, and keeps part of that in memory."""
        raw = raw_of(file)
        self.file, self._raw = weakref.ref(file), weakref.ref(raw)
        self.counted = isinstance(file, io.TextIOBase)
        """Every write comes through this object. `ndarray.tofile` and child processes go straight to the descriptor."""
        self.descriptor: int = raw.fileno()
        self.appends = "a" in raw.mode
        self.offset: int = raw.tell()
        """Where our last write ended. Another offset means that something wrote to the descriptor past us."""
        self._on_write, self._on_close = on_write, on_close
        self._process, self._process_now = os.getpid(), os.getpid
        self.heard = raw is not file
        """An unbuffered file is only watched: holding its methods would keep it open after the script drops it."""
        if self.heard:
            self._stock = raw.write, raw.truncate, raw.close, raw
            raw.write, raw.truncate, raw.close = self._write, self._truncate, self._close

    def is_open(self) -> bool:
        raw = self._stock[3] if self.heard else self._raw()
        return raw is not None and not raw.closed

    def tell(self) -> int:
        return os.lseek(self.descriptor, 0, os.SEEK_CUR)

    def flush(self) -> None:
        if (file := self.file()) is not None:
            with debug.suppress(OSError, ValueError, RuntimeError):  # The script meets the fault at its own flush.
                file.flush()

    def point(self, path: str | None) -> None:
        """Go on at the end of the file at `path`, or with None, of the one that is open."""
        if (file := self.file() or self._raw()) is not None:
            point(file, path) if path else file.seek(0, os.SEEK_END)
            self.offset = self.tell()

    def _is_ours(self) -> bool:
        return self.path is not None and self.is_open() and self._process_now() == self._process

    def _write(self, data: Any) -> Any:
        write, _, _, raw = self._stock
        if not self._is_ours():
            return write(data)
        self._on_write(self, None if self.appends else raw.tell(), data)
        written = write(data)
        self.offset = raw.tell()
        return written

    def _truncate(self, size: int | None = None) -> Any:
        _, truncate, _, raw = self._stock
        if self._is_ours():
            self._on_write(self, raw.tell() if size is None else size, None)
        return truncate(size)

    def _close(self) -> None:
        _, _, close, raw = self._stock
        try:
            if self._is_ours():
                self._on_close(self)
        finally:
            raw.__dict__.pop("close", None)
            raw.__dict__.pop("write", None)
            raw.__dict__.pop("truncate", None)
            close()

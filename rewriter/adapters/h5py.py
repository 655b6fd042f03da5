"""An HDF5 file that stays open across steps is flushed for each snapshot, and opened again after a restore.

Every call into h5py takes h5py's one lock, and holders are asked under ours. Two threads that took them in opposite
orders would wait for ever. So a holder answers from what `refresh` last saw, and `close` reports outside h5py's lock.
"""

from __future__ import annotations

import gc
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

import h5py

from rewriter.plugin import Host, Writer, copy_file

WRITERS = {"h5py": [Writer("File.__init__", 1, "name", how="update", held=True, empties="w")]}


class Archive:
    """The `FileHolder` for an open HDF5 file."""

    def __init__(self, file: Any, open_archives: set[Archive]) -> None:
        self._file, self._path = weakref.ref(file), os.path.realpath(file.filename)
        self._stamp = self._look()
        self._flush_error: Exception | None = None
        self._open_archives = open_archives
        open_archives.add(self)

    def refresh(self, flush: bool) -> None:
        """Ask h5py whether the file is still open, and have it written out if `flush` says so."""
        if not (file := self._file()):
            self._open_archives.discard(self)
        elif flush:
            try:
                file.flush()
                self._flush_error = None
            except Exception as error:
                self._flush_error = error.with_traceback(None)  # A traceback would keep the file open.

    def is_open(self) -> bool:
        return self in self._open_archives and self._file() is not None

    def close(self) -> None:
        if file := self._file():
            file.close()

    def has_changed(self) -> bool:
        if self._flush_error:
            raise self._flush_error
        before, self._stamp = self._stamp, self._look()
        return before is None or before != self._stamp

    def _look(self) -> tuple[int, int] | None:
        """A file that was written a moment ago could be written again with no change of its time."""
        status = os.stat(self._path)
        return (status.st_size, status.st_mtime_ns) if time.time() - status.st_mtime > 2 else None

    def save(self, target: str) -> None:
        copy_file(self._path, target)

    def load(self, source: str) -> None:
        """HDF5 cannot be told to read a file again, so each of the script's objects gets a new private `_id`."""
        file: Any = self._file()
        objects = [each for each in gc.get_objects() if issubclass(type(each), h5py.HLObject) and each]
        names = [(each, each.name) for each in objects if each is not file and each.id.fileno == file.id.fileno]
        file.close()
        copy_file(source, self._path)
        again = h5py.File(self._path, "r+")
        file._id, self._flush_error = again.id, None
        self._open_archives.add(self)
        for each, name in names:
            if name and name in again:
                each._id = again.id if isinstance(each, h5py.File) else again[name].id
                vars(each).get("_cache_props", {}).clear()


def install(host: Host) -> None:
    def begin(original: Callable[..., None], file: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        original(file, name, *args, **kwargs)
        if isinstance(name, (str, bytes, os.PathLike)) and file.mode != "r" and file.driver == "sec2":
            host.hold_file(name, Archive(file, open_archives))

    def refresh(flush: bool) -> None:
        for archive in tuple(open_archives):
            archive.refresh(flush)

    def close(original: Callable[..., None], file: Any) -> None:
        original(file)
        refresh(flush=False)
        host.release_files()

    def leave(original: Callable[..., None], file: Any, *error: Any) -> None:
        if file:
            file.close()  # The original would call it under h5py's lock.
        original(file, *error)

    open_archives: set[Archive] = set()
    host.register_external("h5py")
    if host.tracks_outputs:
        host.wrap(h5py.File, "__init__", begin)
        host.wrap(h5py.File, "close", close)
        host.wrap(h5py.File, "__exit__", leave)
        host.observe(flush=lambda: refresh(flush=True))

"""An HDF5 file that stays open across steps is flushed for each snapshot, and opened again after a restore."""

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

    def __init__(self, file: Any) -> None:
        self._file, self._path = weakref.ref(file), os.path.realpath(file.filename)
        self._stamp = self._look()

    def is_open(self) -> bool:
        return bool(self._file())

    def close(self) -> None:
        if file := self._file():
            file.close()

    def has_changed(self) -> bool:
        if file := self._file():
            file.flush()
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
        file._id = again.id
        for each, name in names:
            if name and name in again:
                each._id = again.id if isinstance(each, h5py.File) else again[name].id
                vars(each).get("_cache_props", {}).clear()


def install(host: Host) -> None:
    def begin(original: Callable[..., None], file: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        original(file, name, *args, **kwargs)
        if isinstance(name, (str, bytes, os.PathLike)) and file.mode != "r" and file.driver == "sec2":
            host.hold_file(name, Archive(file))

    def close(original: Callable[..., None], file: Any) -> None:
        original(file)
        host.release_files()

    host.register_external("h5py")
    if host.tracks_outputs:
        host.wrap(h5py.File, "__init__", begin)
        host.wrap(h5py.File, "close", close)

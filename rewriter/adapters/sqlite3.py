"""A SQLite database that stays open across steps is saved and restored through its connection."""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rewriter.plugin import PICKLED, External, Host, Writer, debug

_COMPANIONS = ("-journal", "-wal", "-shm")


def _database_file(name: Any) -> Any:
    """Return the file that SQLite would write for this name, or None."""
    text = os.fsdecode(name) if isinstance(name, (str, bytes, os.PathLike)) else ""
    if text.startswith("file:"):
        text, _, options = unquote(text).removeprefix("file:").removeprefix("//").partition("?")
        text = "" if any(word in options for word in ("mode=ro", "mode=memory", "immutable=1")) else text
    return None if text in ("", ":memory:") else text


_CONNECT = Writer("connect", 0, "database", ("", *_COMPANIONS), "update", held=True, path_of=_database_file)
WRITERS = {"sqlite3": [_CONNECT, _CONNECT._replace(function="dbapi2.connect")]}


class Database:
    """The `FileHolder` for a connection."""

    def __init__(self, connection: sqlite3.Connection, path: str) -> None:
        self._connection, self._path = weakref.ref(connection), os.path.realpath(path)
        self._stamp = self._look()

    def is_open(self) -> bool:
        try:
            return (connection := self._connection()) is not None and connection.total_changes >= 0
        except sqlite3.ProgrammingError as error:
            return "thread" in str(error)  # Only its text tells this from the error for a closed one.

    def close(self) -> None:
        with debug.suppress(sqlite3.Error):
            if connection := self._connection():
                sqlite3.Connection.close(connection)

    def has_changed(self) -> bool:
        before, self._stamp = self._stamp, self._look()
        return before != self._stamp

    def save(self, target: str) -> None:
        """Rows that are not committed yet are saved too, since the steps that added them are not done again."""
        connection = self._connection()  # The collector may have taken it since it was last asked about.
        try:
            if connection and connection.in_transaction and not hasattr(connection, "serialize"):
                raise OSError(errno.ENOTSUP, f"{self._path} has rows that are not committed; Python 3.11 can save them")
            if connection and connection.in_transaction:
                Path(target).write_bytes(connection.serialize())
                return
            source = sqlite3.Connection(self._path)  # The script's may be another thread's.
            with contextlib.closing(source), contextlib.closing(sqlite3.Connection(target)) as copy:
                copy.execute("pragma synchronous = off")
                source.backup(copy, progress=_refuse_to_wait)
        except sqlite3.Error as error:
            raise OSError(errno.EINVAL, f"{self._path}: {error}") from error

    def load(self, source: str) -> None:
        try:
            if (connection := self._connection()) and connection.in_transaction:
                connection.rollback()
            saved = sqlite3.Connection(f"{Path(source).as_uri()}?immutable=1", uri=True)
            with contextlib.closing(saved), contextlib.closing(sqlite3.Connection(self._path)) as target:
                saved.backup(target, progress=_refuse_to_wait)
        except sqlite3.Error as error:
            # A fault of the storage stops a resume. Python 3.10 gives no error code, so only the text tells.
            is_storage = "disk" in str(error) and "malformed" not in str(error)
            raise OSError(errno.EIO if is_storage else errno.EINVAL, f"{self._path}: {error}") from error

    def _look(self) -> list[Any]:
        stamp: list[Any] = []
        with debug.suppress(sqlite3.Error):
            stamp.append((connection := self._connection()) and connection.total_changes)
        for ending in ("", "-wal"):
            with debug.suppress(OSError):
                status = os.stat(self._path + ending)
                stamp += (status.st_size, status.st_mtime_ns) if status.st_size else ()
        return stamp


class CursorHandler(External):
    """One that has only written has no rows to step through, and so no position."""

    def unreadable(self, obj: Any) -> str | None:
        return None if obj.description is None else super().unreadable(obj)


def _refuse_to_wait(status: int, remaining: int, total: int) -> None:
    if status in (5, 6):  # SQLITE_BUSY and SQLITE_LOCKED, on which `backup` would try again for ever.
        raise sqlite3.OperationalError("another connection has locked it")


def install(host: Host) -> None:
    class Connection(sqlite3.Connection):
        """The stock class takes no weak reference, and does not tell when it is closed."""

        __module__, __qualname__ = "sqlite3", "Connection"

        def close(self) -> None:
            super().close()
            host.release_files()

    def connect(original: Callable[..., Any], database: Any, *args: Any, **kwargs: Any) -> Any:
        if (path := _database_file(database)) is None:
            return original(database, *args, **kwargs)
        if len(args) < 5:
            kwargs.setdefault("factory", Connection)
        connection = original(database, *args, **kwargs)
        if type(connection) is not sqlite3.Connection:
            host.hold_file(path, Database(connection, path), _COMPANIONS)
            on_disk.add(connection)
        return connection

    on_disk: weakref.WeakSet[sqlite3.Connection] = weakref.WeakSet()
    handle, cursor = External(), CursorHandler()
    if host.tracks_outputs:
        # A database in memory is state that we cannot save, and must be named as such.
        host.register(sqlite3.Connection, lambda each: handle if each in on_disk else PICKLED)
        host.register(sqlite3.Cursor, lambda each: cursor if each.connection in on_disk else PICKLED)
        host.wrap(sqlite3, "connect", connect)
        host.wrap(sqlite3.dbapi2, "connect", connect)

"""How readings are stored: as JSON, in a loop's mark and in a file of the run. docs/seeding.md has the format."""

from __future__ import annotations

import datetime
import time
from pathlib import Path
from typing import Any

from rewriter import debug
from rewriter.script.project import read_bytes
from rewriter.store import NewerFormat, disk, sealed

FORMAT = 1
FOLDER = "readings"

Readings = dict[str, list[Any]]
"""For each place in the code, the values that it got, in order."""


def encode(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, time.struct_time):
        return [*value, value.tm_zone, value.tm_gmtoff]
    return list(value) if isinstance(value, tuple) else str(value)


def decode(stored: Any, like: Any) -> Any:
    """Return a value of the same type as `like`. Raises ValueError or TypeError if an edited call wants another."""
    if isinstance(like, bytes):
        if len(value := bytes.fromhex(stored)) != len(like):
            raise ValueError("another number of bytes")
        return value
    if isinstance(like, datetime.datetime):
        moment = type(like).fromisoformat(stored)
        return moment.astimezone(like.tzinfo) if like.tzinfo else moment.replace(tzinfo=None)
    return type(like).fromisoformat(stored) if isinstance(like, datetime.date) else type(like)(stored)


def pack(readings: Readings) -> dict[str, Any]:
    return {"version": FORMAT, "places": {place: list(values) for place, values in readings.items()}}


def unpack(body: dict[str, Any] | None) -> Readings:
    if body and body["version"] > FORMAT:
        raise NewerFormat("this run's clock readings were stored by a newer release; upgrade detrain-rewrite")
    return body["places"] if body else {}


def write(path: Path, readings: Readings) -> None:
    disk.make_folder(path.parent)
    disk.replace(path, sealed.seal(pack(readings), indent=1))
    disk.sync_folder(path.parent)


def read(path: Path) -> Readings:
    try:
        return unpack(sealed.unseal(read_bytes(str(path)), path))
    except (FileNotFoundError, NotADirectoryError):
        debug.swallowed()
        return {}

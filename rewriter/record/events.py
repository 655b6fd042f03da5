"""`events.jsonl`: one JSON object to a line, only ever appended to."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.script.project import read_bytes
from rewriter.store import disk

NAME = "events.jsonl"
VERSION = 1


def append(folder: Path, event: str, /, **fields: object) -> None:
    line = json.dumps({"event": event, "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), **fields}).encode() + b"\n"
    descriptor = os.open(folder / NAME, os.O_RDWR | os.O_APPEND | os.O_CREAT | disk.BINARY, disk.FILE_MODE)
    try:
        # A full disk or a power cut may have left half a line, which must not spoil this one.
        if os.fstat(descriptor).st_size and os.lseek(descriptor, -1, os.SEEK_END) >= 0:
            line = line if os.read(descriptor, 1) == b"\n" else b"\n" + line
        disk.write_all(descriptor, line)
    finally:
        os.close(descriptor)


def read(folder: Path, *kinds: str) -> list[dict[str, Any]]:
    """Return the events of these kinds, or all, oldest first. A damaged line is passed over."""
    try:
        lines = read_bytes(str(folder / NAME)).splitlines()
    except FileNotFoundError:
        debug.swallowed()
        return []
    words = [f'"{kind}"'.encode() for kind in (*kinds, "version")] if kinds else [b""]
    found = []
    for line in lines:
        try:
            event = json.loads(line) if any(word in line for word in words) else None
        except ValueError:
            debug.swallowed()
            continue
        if not isinstance(event, dict):
            continue
        if isinstance(version := event.get("version"), int) and version > VERSION:
            raise DetrainError(f"{folder / NAME} has version {version}, which is newer; upgrade detrain-rewrite")
        if not kinds or event.get("event") in kinds:
            found.append(event)
    return found

"""`checks/rankN.jsonl` in a run's folder: some steps' digests, for a resume or a replay to compare with its own."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rewriter import debug
from rewriter.script.project import read_bytes
from rewriter.store import disk, names

VERSION = 1
_KEPT = 60
"""Steps. It is more than follow the last two checkpoints. Older ones stay while the one that they follow does."""

Digests = dict[str, str]


class _Line(NamedTuple):
    step: int
    digests: Digests
    after: int | None
    """The number of the checkpoint that the step follows, or 0 before the first."""

    def encoded(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}).encode() + b"\n"


class DigestLog:
    """It is not flushed to the disk, and may fail to be written: a line that is lost is one comparison fewer."""

    def __init__(self, run_folder: Path, rank: int) -> None:
        self._path, self._checkpoints = run_folder / "checks" / f"rank{rank}.jsonl", run_folder / names.FOLDER
        self._lines: list[_Line] = []
        self._most = 2 * _KEPT

    def read(self) -> dict[int, Digests]:
        return {line.step: line.digests for line in self._read()}

    def keep(self, is_wanted: Callable[[int], bool]) -> None:
        """Drop the steps that are not wanted. Call it before `append`."""
        self._lines = [line for line in self._read() if is_wanted(line.step)]
        if os.path.exists(self._path):
            self._write(self._lines, os.O_TRUNC)

    def append(self, step: int, digests: Digests, after: int) -> None:
        self._lines.append(_Line(step, digests, after))
        if len(self._lines) > self._most:
            there = {0}
            with debug.suppress(OSError):
                there.update(entry.number for entry in names.scan(self._checkpoints) if entry.kind == "json")
            self._lines[:-_KEPT] = [line for line in self._lines[:-_KEPT] if line.after in there]
            self._most = len(self._lines) + _KEPT
            self._write(self._lines, os.O_TRUNC)
        else:
            self._write(self._lines[-1:], os.O_APPEND)

    def _read(self) -> list[_Line]:
        found = []
        with debug.suppress(OSError):
            for line in read_bytes(str(self._path)).splitlines():
                with debug.suppress(ValueError, TypeError, KeyError):
                    entry = json.loads(line)
                    if entry["version"] == VERSION:
                        found.append(_Line(int(entry["step"]), dict(entry["digests"]), entry.get("after")))
        return found

    def _write(self, lines: list[_Line], mode: int) -> None:
        with debug.suppress(OSError):
            self._path.parent.mkdir(disk.FOLDER_MODE, exist_ok=True)
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | mode | disk.BINARY, disk.FILE_MODE)
            try:
                disk.write_all(descriptor, b"".join(line.encoded() for line in lines))
            finally:
                os.close(descriptor)

"""`checks/rankN.jsonl` in a run's folder: the digests of recent steps, which a resumed run compares with its own."""

from __future__ import annotations

import json
import os
from pathlib import Path

from rewriter import debug
from rewriter.script.project import read_bytes
from rewriter.store import disk

VERSION = 1
_KEPT = 60
"""Steps. It is more than follow the last two checkpoints, after which no step is done again."""

Digests = dict[str, str]


class DigestLog:
    """It is not flushed to the disk, and may fail to be written: a line that is lost is one comparison fewer."""

    def __init__(self, run_folder: Path, rank: int) -> None:
        self._path = run_folder / "checks" / f"rank{rank}.jsonl"
        self._lines: list[bytes] = []

    def read(self) -> dict[int, Digests]:
        found = {}
        with debug.suppress(OSError):
            for line in read_bytes(str(self._path)).splitlines():
                with debug.suppress(ValueError, TypeError, KeyError):
                    entry = json.loads(line)
                    if entry["version"] == VERSION:
                        found[int(entry["step"])] = dict(entry["digests"])
        return found

    def replace(self, steps: dict[int, Digests]) -> None:
        self._lines = [_line(*pair) for pair in steps.items()]
        if self._lines or os.path.exists(self._path):
            self._write(self._lines, os.O_TRUNC)

    def append(self, step: int, digests: Digests) -> None:
        self._lines.append(_line(step, digests))
        if len(self._lines) > 2 * _KEPT:
            del self._lines[:-_KEPT]
            self._write(self._lines, os.O_TRUNC)
        else:
            self._write(self._lines[-1:], os.O_APPEND)

    def _write(self, lines: list[bytes], mode: int) -> None:
        with debug.suppress(OSError):
            self._path.parent.mkdir(disk.FOLDER_MODE, exist_ok=True)
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | mode | disk.BINARY, disk.FILE_MODE)
            try:
                disk.write_all(descriptor, b"".join(lines))
            finally:
                os.close(descriptor)


def _line(step: int, digests: Digests) -> bytes:
    return json.dumps({"version": VERSION, "step": step, "digests": digests}).encode() + b"\n"

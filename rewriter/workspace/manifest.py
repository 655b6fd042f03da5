"""`inst.file`, which lists the rewritten files, and the hashes beside it, which say which backups are ours."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.workspace.paths import real
from rewriter.workspace.replace import sweep, write_whole

LIST_NAME = "inst.file"
HASHES_NAME = "inst.hashes.json"
VERSION = 1
BACKUP_SUFFIX = re.compile(r"\.orig[0-9]*")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of(path: Path) -> str | None:
    with debug.suppress(OSError):
        if path.is_file() and not path.is_symlink():
            return digest(path.read_bytes())
    return None


@dataclass
class Entry:
    """A rewritten file. While a rewrite is under way, its lists hold both what was and what will be."""

    path: Path
    root: Path
    written: list[str] = field(default_factory=list)
    backups: list[tuple[str, str]] = field(default_factory=list)  # suffix and hash, oldest first
    scripts: list[Path] = field(default_factory=list)  # those for whose sake it was rewritten

    def own_backups(self) -> dict[Path, str]:
        """A backup is ours while it has the name and the content that we gave it."""
        claimed = [(Path(f"{self.path}{suffix}"), content) for suffix, content in self.backups]
        return {path: content for path, content in claimed if digest_of(path) == content}

    def spell(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)


class Manifest:
    """Several projects may share one CKPT_DIR, so each entry knows its root."""

    def __init__(self, folder: Path) -> None:
        self.folder = real(folder)
        self.entries = {entry.path: entry for entry in self._read_entries()}
        self._adopted: set[Path] = set()
        known = {entry.spell(entry.path) for entry in self.entries.values()}
        try:
            lines = [os.fsdecode(line) for line in (self.folder / LIST_NAME).read_bytes().splitlines()]
        except (FileNotFoundError, NotADirectoryError):
            debug.swallowed()
            lines = []
        # DETrain's, or ours if the hashes are lost.
        self.unhashed = list(dict.fromkeys(line for line in lines if line.strip() and line not in known))

    def adopt(self, root: Path) -> None:
        """Take over the entries of a project that was moved or copied to `root`, away from its CKPT_DIR."""
        if root in self._adopted:
            return
        self._adopted.add(root)
        for entry in [entry for entry in self.entries.values() if entry.root != root]:
            path = root / entry.spell(entry.path)
            if path in self.entries or not os.path.isfile(path):
                continue
            scripts = [root / entry.spell(script) for script in entry.scripts]
            twin = Entry(path, root, list(entry.written), list(entry.backups), scripts)
            if digest_of(path) in entry.written or (twin.own_backups() and b"_detrain" in path.read_bytes()):
                self.entries[path] = twin
                if not entry.root.exists():
                    del self.entries[entry.path]

    def save(self) -> None:
        """The hashes are first to come and last to go, so that a kill never leaves a line of ours looking foreign."""
        listing, hashes = self.folder / LIST_NAME, self.folder / HASHES_NAME
        sweep([listing, hashes])
        lines = dict.fromkeys([*(entry.spell(entry.path) for entry in self.entries.values()), *self.unhashed])
        leaving = [entry for entry in self._read_entries() if entry.path not in self.entries]
        self._put(hashes, self._encode([*self.entries.values(), *leaving]))
        self._put(listing, b"".join(os.fsencode(line) + b"\n" for line in lines))
        if leaving:
            self._put(hashes, self._encode(list(self.entries.values())))

    @staticmethod
    def _put(path: Path, data: bytes) -> None:
        if not data:
            path.unlink(missing_ok=True)
        elif digest_of(path) != digest(data):
            write_whole(path, data)

    def _encode(self, entries: list[Entry]) -> bytes:
        files = [
            {
                "root": os.path.relpath(one.root, self.folder)
                if self.folder.is_relative_to(one.root)
                else str(one.root),
                "path": one.spell(one.path),
                "written": one.written,
                "backups": [{"suffix": suffix, "sha256": content} for suffix, content in one.backups],
                "scripts": [one.spell(script) for script in one.scripts],
            }
            for one in entries
        ]
        return json.dumps({"version": VERSION, "files": files}, indent=1).encode() + b"\n" if files else b""

    def _read_entries(self) -> list[Entry]:
        path = self.folder / HASHES_NAME
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > VERSION:
                raise DetrainError(f"{path} has version {stored['version']}, which is newer; upgrade detrain-rewrite")
            return [self._decode(item) for item in stored["files"]]
        except (FileNotFoundError, NotADirectoryError):
            debug.swallowed()
            return []
        except (ValueError, KeyError, TypeError):
            raise DetrainError(f"{path} is damaged; delete it, and `restore` will go by the files themselves") from None

    def _decode(self, item: dict[str, Any]) -> Entry:
        root = Path(os.path.normpath(self.folder / item["root"]))
        backups = [(backup["suffix"], backup["sha256"]) for backup in item["backups"]]
        if not all(BACKUP_SUFFIX.fullmatch(suffix) for suffix, _ in backups):
            raise ValueError("not the name of a backup")
        return Entry(root / item["path"], root, list(item["written"]), backups, [root / one for one in item["scripts"]])

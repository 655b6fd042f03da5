"""Copies of the project's modules, as they were before instrumenting."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path

from rewriter import credentials, debug
from rewriter.errors import DetrainError
from rewriter.process import Process
from rewriter.script.calls import ALIAS
from rewriter.script.project import Project, read_bytes
from rewriter.store import disk
from rewriter.workspace.project import checkpoint_folder

FOLDER = "sources"


def keep(process: Process, filename: str, run_folder: Path) -> tuple[str, str]:
    """Copy one file. Return its name and the copy's, which has a number added if the run has another version of it."""
    data, name = original(process.project, filename), process.project.relative(filename)
    if process.source_cache.has_keys(data):
        data = credentials.without_keys_in_source(data)
    inside = Path(name) if not os.path.isabs(name) else Path("_outside", *Path(name).parts[1:])
    first = run_folder / FOLDER / inside
    first.parent.mkdir(disk.FOLDER_MODE, parents=True, exist_ok=True)
    for copy in itertools.chain([first], (Path(f"{first}.{number}") for number in itertools.count(2))):
        if not copy.exists():
            # Whoever may not read the source may not read its copy.
            mode = os.stat(filename).st_mode & disk.FILE_MODE if os.path.exists(filename) else 0o600
            aside = Path(f"{copy}.{disk.token()}.tmp")
            with os.fdopen(os.open(aside, os.O_WRONLY | os.O_CREAT | disk.BINARY, mode | 0o600), "wb") as file:
                file.write(data)
            os.replace(aside, copy)
            break
        if read_bytes(str(copy)) == data:
            break
    return name, copy.relative_to(run_folder).as_posix()


def original(project: Project, filename: str) -> bytes:
    """Return a file's text without our calls, or as it is where they cannot be taken out."""
    data = project.sources[filename]
    if ALIAS.encode() in data:
        from rewriter.script.remove import strip

        with debug.suppress(DetrainError):
            bare = strip(data)
            return _from_backup(project.root, filename, data, bare) or bare
    return data


def _from_backup(root: Path, filename: str, data: bytes, bare: bytes) -> bytes | None:
    """The newest backup is the original, provided that the file has not been edited since it was made."""
    from rewriter.workspace.manifest import Manifest, digest

    with debug.suppress(DetrainError, OSError):
        entry = Manifest(checkpoint_folder(root)).entries.get(Path(os.path.realpath(filename)))
        if entry and entry.written[-1:] == [digest(data)] and (backups := list(entry.own_backups())):
            content = read_bytes(str(backups[-1]))
            # A later rewrite with --no-backup leaves an older one in place, so it must still be the same program.
            if ALIAS.encode() not in content and _words(content) == _words(bare):
                return content
    return None


def _words(data: bytes) -> list[bytes]:
    return re.findall(rb"[^\s()]", data)

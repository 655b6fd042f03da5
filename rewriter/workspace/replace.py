"""Replacing files so that each is whole at every moment, and several change together or not at all."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.workspace.paths import shown

_TEMPORARY = re.compile(r"\.(.+)\.detrain-[0-9]+\.(new|old)")


@dataclass(frozen=True)
class Replacement:
    path: Path
    before: bytes
    after: bytes
    backup: Path | None = None  # where `before` is kept
    make_room: Path | None = None  # where the file that now has the backup's name goes


def write_whole(path: Path, data: bytes) -> None:
    staged = _temporary(path, "new")
    try:
        _stage(staged, data)
        os.replace(staged, path)
    finally:
        staged.unlink(missing_ok=True)
    _sync_folder(path.parent)


def replace_all(replacements: Sequence[Replacement]) -> None:
    """Write everything beside its place first, so that only renames remain: they need no space, and can be undone."""
    renames: list[tuple[Path, Path]] = []
    current = None
    try:
        for current in replacements:
            _stage(_temporary(current.path, "old"), current.before, like=current.path)
            _stage(_temporary(current.path, "new"), current.after, like=current.path)
        for current in replacements:
            old = _temporary(current.path, "old")
            if current.backup:
                for source, target in ((current.backup, current.make_room), (old, current.backup)):
                    if target:
                        if os.path.lexists(target):
                            raise DetrainError(f"{shown(target)} has just appeared; run the command again")
                        os.rename(source, target)
                        renames.append((target, source))
        for folder in {one.path.parent for one in replacements if one.backup}:
            _sync_folder(folder)
        for current in replacements:
            if current.path.read_bytes() != current.before:
                raise DetrainError(f"{shown(current.path)} was edited just now; run the command again")
            os.replace(_temporary(current.path, "new"), current.path)
            renames.append((current.backup or _temporary(current.path, "old"), current.path))
    except BaseException as error:
        for source, target in reversed(renames):
            if os.path.lexists(source):
                os.replace(source, target)
        if isinstance(error, OSError) and current:
            raise DetrainError(
                f"cannot write {shown(current.path)} ({error.strerror}), so nothing was changed; "
                "free some space or mend the folder's permissions"
            ) from None
        raise
    finally:
        for one in replacements:
            for kind in ("old", "new"):
                with debug.suppress(OSError):
                    _temporary(one.path, kind).unlink()
    for folder in {one.path.parent for one in replacements}:
        _sync_folder(folder)


def sweep(paths: Iterable[Path]) -> None:
    """Delete what a killed command left staged beside these files. Call it only under the manifest's lock."""
    names = defaultdict(set)
    for path in paths:
        names[path.parent].add(path.name)
    for folder, wanted in names.items():
        with debug.suppress(OSError):
            for name in os.listdir(folder):
                if (match := _TEMPORARY.fullmatch(name)) and match[1] in wanted:
                    os.unlink(folder / name)


def _temporary(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.detrain-{os.getpid()}.{kind}")


def _stage(path: Path, data: bytes, like: Path | None = None) -> None:
    path.unlink(missing_ok=True)
    # Private until it has the mode of the file that it stands for, which may hold secrets.
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if like else 0o666)) as file:
        file.write(data)
        file.flush()
        if like:
            status = like.stat()
            if hasattr(os, "chown"):
                for owner in (status.st_uid, -1):  # only root may give a file away, but the group can still be kept
                    with debug.suppress(OSError):
                        os.chown(path, owner, status.st_gid)
                        break
            with debug.suppress(PermissionError):  # some mounts have no modes
                shutil.copystat(like, path)
                if path.suffix == ".new":
                    os.utime(path)  # or Python could take its cached bytecode for current
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    with debug.suppress(OSError):  # Windows and some network mounts cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

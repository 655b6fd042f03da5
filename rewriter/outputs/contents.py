"""What a path holds, described cheaply enough to be recorded at every change."""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

import xxhash

from rewriter import debug
from rewriter.store import disk

_SAMPLE = 32 << 10
READ_WHOLE = 3 * _SAMPLE
"""Up to this size a digest covers every byte. Of a larger file it covers three stretches, and the time is compared."""
_SYMLINK = "/->"


class Content(NamedTuple):
    """A regular file, a folder or a symbolic link. A path that holds nothing is described by None."""

    name: str
    """A file keeps its name, which is that of its backup, while it only grows or is moved. Other names begin with /."""
    size: int = 0
    digest: str = ""
    modified: int = 0
    """In nanoseconds, or 0 where it is not known."""
    mode: int = 0

    @property
    def is_file(self) -> bool:
        return not self.name.startswith("/")

    @property
    def is_folder(self) -> bool:
        return self.name == FOLDER.name

    @property
    def link_target(self) -> str | None:
        return self.name[len(_SYMLINK) :] if self.name.startswith(_SYMLINK) else None


FOLDER = Content("/")
UNKNOWN = Content("/?")
"""Something that cannot be put back, such as a pipe, or a file that a library was half way through writing."""


def symlink_to(target: str) -> Content:
    return Content(_SYMLINK + target)


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        debug.swallowed()
        return None


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def parents(path: str) -> list[str]:
    """Return the folders above a path, nearest first."""
    found = []
    while (above := os.path.dirname(path)) != path:
        found.append(path := above)
    return found


def digest(path: str, size: int) -> str:
    """Fingerprint the first `size` bytes of a file."""
    if not size:
        return ""
    found = xxhash.xxh3_64()
    try:
        descriptor = os.open(path, os.O_RDONLY | disk.BINARY)
    except (PermissionError, FileNotFoundError):
        debug.swallowed()
        return "unreadable"
    try:
        stretches = [(0, size)] if size <= READ_WHOLE else [(at, _SAMPLE) for at in (0, size // 2, size - _SAMPLE)]
        for start, length in stretches:
            os.lseek(descriptor, start, os.SEEK_SET)
            found.update(os.read(descriptor, length))
    finally:
        os.close(descriptor)
    return found.hexdigest()


def new_name(path: str) -> str:
    return f"{disk.token()}-{os.path.basename(path)[-50:]}"


def look(path: str) -> Content | None:
    """Describe what is at a path. A file gets a new name."""
    status = status_of(path)
    if status is None:
        return None
    mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISREG(status.st_mode):
        return Content(new_name(path), status.st_size, digest(path, status.st_size), status.st_mtime_ns, mode)
    if stat.S_ISDIR(status.st_mode):
        return FOLDER._replace(mode=mode)
    return symlink_to(os.readlink(path)) if stat.S_ISLNK(status.st_mode) else UNKNOWN


def same(one: Content | None, other: Content | None, *, times: bool = True) -> bool:
    """Tell whether two descriptions are of the same bytes. Without `times`, the files may have been copied."""
    if one is None or other is None or not (one.is_file and other.is_file):
        return (one and one.name) == (other and other.name)
    if (one.size, one.digest) != (other.size, other.digest):
        return False
    return one.size <= READ_WHOLE or not (times and one.modified and other.modified) or one.modified == other.modified


def extends(path: str, now: Content | None, before: Content | None) -> bool:
    """Tell whether the file at `path`, which `now` describes, is `before` with more bytes at its end."""
    if now is None or before is None or not (now.is_file and before.is_file) or now.size <= before.size:
        return False
    return digest(path, before.size) == before.digest

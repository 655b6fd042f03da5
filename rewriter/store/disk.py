"""Creating files so that they outlast a power cut, and so that only their owner may change them."""

import errno
import os
from pathlib import Path

from rewriter import debug

# A umask can only take bits away from these, so what we create always passes the trust check.
FILE_MODE = 0o644
FOLDER_MODE = 0o755
BINARY: int = getattr(os, "O_BINARY", 0)

_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


def token() -> str:
    """Return a fresh part for a file name, without disturbing any generator that the script can see."""
    return os.urandom(6).hex()


def create(path: Path) -> int:
    """Open an empty file for writing."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | BINARY, FILE_MODE)


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest.nbytes:
        rest = rest[os.write(descriptor, rest) :]


def sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE filesystems have no fsync. A checkpoint there is still better than none.
        if error.errno not in _CANNOT_SYNC:
            raise
        debug.swallowed()


def sync_folder(folder: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, data: bytes, *, durable: bool = True) -> None:
    descriptor = create(path)
    try:
        write_all(descriptor, data)
        if durable:
            sync(descriptor)
    finally:
        os.close(descriptor)


def replace(path: Path, data: bytes) -> None:
    """Give `path` new contents, all or nothing. The caller syncs the folder."""
    aside = path.with_name(f"{path.name}.{token()}.tmp")
    try:
        write(aside, data)
        os.replace(aside, path)
    except BaseException:
        with debug.suppress(OSError):
            os.unlink(aside)
        raise


def make_folder(folder: Path) -> None:
    """Create a folder and its missing parents, durably."""
    if folder.is_dir():
        return
    if folder.parent != folder:
        make_folder(folder.parent)
    folder.mkdir(FOLDER_MODE, exist_ok=True)
    sync_folder(folder.parent)


def remove(path: Path) -> None:
    """Delete a file that another rank may be deleting too."""
    with debug.suppress(FileNotFoundError):
        os.unlink(path)


def size_of(path: Path) -> int:
    try:
        return os.lstat(path).st_size
    except FileNotFoundError:
        debug.swallowed()
        return 0

"""One command at a time changes the files that a manifest lists."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.workspace.project import DEFAULT_FOLDER, prepare_checkpoint_folder

LOCK_NAME = "inst.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for the folder's lock. The system releases it if we are killed."""
    existed, path = folder.is_dir(), folder / LOCK_NAME
    try:
        descriptor = _acquire(path)
    except OSError as error:
        _tidy(folder, existed)
        raise DetrainError(f"cannot write in {folder} ({error.strerror}); mend that, or set CKPT_DIR") from None
    try:
        yield
    finally:
        with debug.suppress(OSError):
            path.unlink()
        _tidy(folder, existed)
        os.close(descriptor)


def _acquire(path: Path) -> int:
    while True:
        try:
            prepare_checkpoint_folder(path.parent)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except (FileNotFoundError, FileExistsError):
            is_blocked = os.path.lexists(path.parent) and not path.parent.is_dir()
            if is_blocked or path.is_symlink() or not os.access(path.parent.parent, os.W_OK):
                raise
            debug.swallowed()
            continue  # the last holder has just tidied the folder away
        _wait_for(descriptor)
        # The last holder unlinks the file, and a lock on that one would keep nobody out.
        with debug.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                prepare_checkpoint_folder(path.parent)
                return descriptor
        os.close(descriptor)


def _wait_for(descriptor: int) -> None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        # Some cluster mounts have no locks. Each file is still replaced whole, and only if it is as we read it.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        debug.swallowed()


def _tidy(folder: Path, existed: bool) -> None:
    """Leave no folder behind that holds nothing."""
    with debug.suppress(OSError):
        ignore = folder / ".gitignore"
        is_default = folder.name == DEFAULT_FOLDER and not folder.is_symlink()
        if is_default and os.listdir(folder) == [ignore.name] and ignore.read_bytes().strip() in (b"*", b""):
            ignore.unlink()
        if is_default or not existed:
            folder.rmdir()

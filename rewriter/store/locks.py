"""Which process is using a run: one lock file for each rank.

These are `lockf` locks, because a forked worker would keep its dead parent's `flock`. Their catch is that closing
any descriptor of the file drops the lock, so a file that this process holds is never opened again.
"""

import errno
import os
import re
import sys
from pathlib import Path

from rewriter import debug
from rewriter.store import disk
from rewriter.workspace.computer import host

LOCK_NAME = re.compile(r"rank(\d+)\.lock")
_BUSY = (errno.EACCES, errno.EAGAIN, errno.EDEADLK)

# Descriptors by process id and file. The id keeps a forked child from believing that it holds its parent's locks.
_held: dict[tuple[int, Path], int] = {}


def acquire(folder: Path, rank: int) -> bool:
    key = _key(folder, rank)
    if key in _held:
        return True
    try:
        descriptor = os.open(key[1], os.O_RDWR | os.O_CREAT, disk.FILE_MODE)
    except OSError:
        # A read-only or full folder can still be resumed from. The writer takes the lock once it can.
        debug.swallowed()
        return not is_held(folder, rank)
    try:
        _lock(descriptor)
    except OSError as error:
        if error.errno in _BUSY or _signer_lives(descriptor):
            debug.log(f"another process holds {key[1]} ({error.strerror})")
            os.close(descriptor)
            return False
        # A signature at least keeps processes on one host apart.
        debug.log(f"{folder} is on a filesystem without locks ({error.strerror}), so the lock file is signed")
        with debug.suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.lseek(descriptor, 0, os.SEEK_SET)
            os.write(descriptor, f"{os.getpid()} {host()}".encode())
    _held[key] = descriptor
    return True


def renew(folder: Path, rank: int) -> bool:
    """Like `acquire`, but notice that the file which we locked has been deleted."""
    key = _key(folder, rank)
    if key in _held and not key[1].exists():
        os.close(_held.pop(key))
    return acquire(folder, rank)


def release(folder: Path, rank: int) -> None:
    descriptor = _held.pop(_key(folder, rank), None)
    if descriptor is not None:
        with debug.suppress(OSError):
            os.ftruncate(descriptor, 0)
        os.close(descriptor)


def is_held(folder: Path, rank: int) -> bool:
    key = _key(folder, rank)
    if key in _held:
        return True
    try:
        descriptor = os.open(key[1], os.O_RDONLY)
    except OSError:
        debug.swallowed()
        return False
    try:
        _lock(descriptor, only_test=True)
    except OSError as error:
        return error.errno in _BUSY or _signer_lives(descriptor)
    finally:
        os.close(descriptor)
    return False


def path(folder: Path, rank: int) -> Path:
    return Path(os.path.realpath(folder), f"rank{rank}.lock")


def ranks_seen(folder: Path) -> list[int]:
    try:
        return sorted(int(match[1]) for match in map(LOCK_NAME.fullmatch, os.listdir(folder)) if match)
    except OSError:
        debug.swallowed()
        return []


def _key(folder: Path, rank: int) -> tuple[int, Path]:
    return os.getpid(), path(folder, rank)


def _lock(descriptor: int, *, only_test: bool = False) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        # Testing takes nothing, so a `status` never turns a starting run away.
        os.lockf(descriptor, os.F_TEST if only_test else os.F_TLOCK, 0)


def _signer_lives(descriptor: int) -> bool:
    process, _, where = os.read(descriptor, 512).decode(errors="replace").partition(" ")
    if sys.platform == "win32" or where != host() or not process.isdecimal():
        return False
    try:
        os.kill(int(process), 0)
    except OSError as error:
        return error.errno == errno.EPERM
    return True

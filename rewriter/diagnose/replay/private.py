"""Run a command in a private view of the files. It sees them all, and what it changes goes to a folder of ours.

This holds for any path and any writer, be it C code or a child process, because the kernel does it: in a mount
namespace of the command's own, each filesystem gets an overlay. It needs Linux, and no privileges from 5.11 on.
Whatever cannot be given an overlay is read-only in the view.
"""

from __future__ import annotations

import ctypes
import errno
import itertools
import json
import os
import re
import shutil
import signal
import stat
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from rewriter import debug
from rewriter.diagnose import child

UNAVAILABLE = 125
"""The exit status when no view can be made."""

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_KEPT_FLAGS = 2 | 4 | 8  # nosuid, nodev and noexec, which `statvfs` numbers as `mount` does.
_KERNELS = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"
# `volatile` skips syncs. With `metacopy` a file is moved without being copied, and with `redirect_dir` a folder.
_AS_ROOT, _AS_USER = ("volatile,redirect_dir=on,metacopy=on", "index=off"), ("volatile,userxattr", "userxattr")
_SMALL = 1 << 20


def command_in_view(command: Sequence[str], layers: Path, shared: Path, written: Collection[str]) -> list[str]:
    """Return the command that runs `command` in a view. With none, it only tries to make the view.

    The changes go to `layers`. Only the folder `shared` is the same inside and outside. `written` are files and
    folders that the command is likely to write to.
    """
    layers.mkdir()
    (layers / "written.json").write_text(json.dumps(list(written)))
    return child.calling(__name__, str(layers), str(shared), *command)


def remove(folder: Path) -> None:
    """Delete a folder with layers in it. The kernel leaves folders there that not even their owner may list."""
    for home, folders, _ in os.walk(folder):
        for path in (os.path.join(home, name) for name in folders):
            if not os.path.islink(path):
                with debug.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def main(layers: str, shared: str, *command: str) -> None:
    try:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "only Linux has them")
        _View(layers).enter(shared)
    except OSError as error:
        print(f"{error.filename}: {error.strerror}" if error.filename else error.strerror, file=sys.stderr)
        sys.exit(UNAVAILABLE)
    if command:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that.
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)


class _View:
    """Builds a second tree of mounts under `layers/root`, and makes it this process's root."""

    def __init__(self, layers: str) -> None:
        self._libc, self._layers = ctypes.CDLL(None, use_errno=True), layers
        self._root, self._memory = os.path.join(layers, "root"), os.path.join(layers, "memory")
        self._written = [os.path.realpath(each) for each in json.loads(Path(layers, "written.json").read_bytes())]
        self._numbers = itertools.count()
        self._options = _AS_ROOT
        self._mounts: dict[str, str] = {}

    def enter(self, shared: str) -> None:
        here = os.getcwd()
        writable = [path for path in (here, *self._written) if os.path.isdir(path) and os.access(path, os.W_OK)]
        self._unshare()
        self._mount(None, "/", None, _RECURSIVE | _PRIVATE)  # From here on, no mount shows outside.
        self._mounts = _read_mounts()
        for folder in (self._root, self._memory):
            os.mkdir(folder)
        self._mount("tmpfs", self._memory, "tmpfs", 0)
        self._cover("/")
        self._mount(shared, self._root + shared, None, _BIND)
        os.chroot(self._root)
        os.chdir(here)
        if stuck := next((path for path in writable if os.path.exists(path) and not os.access(path, os.W_OK)), None):
            raise OSError(errno.EROFS, "its filesystem takes no overlay", stuck)

    def _unshare(self) -> None:
        user, group = os.geteuid(), os.getegid()
        if self._libc.unshare(_NEW_MOUNTS) == 0:
            return
        if self._libc.unshare(_NEW_MOUNTS | _NEW_USER):
            raise OSError(ctypes.get_errno(), "user namespaces are switched off")
        self._options = _AS_USER
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)

    def _mount(self, source: str | None, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
        words = [None if word is None else os.fsencode(word) for word in (source, target, kind, options)]
        if self._libc.mount(*words[:3], ctypes.c_ulong(flags), words[3]):
            code = ctypes.get_errno()
            raise OSError(code, f"mounting is refused ({os.strerror(code)})", target.removeprefix(self._root) or "/")

    def _cover(self, path: str) -> None:
        """Show `path`, and all that is mounted below it, in the new tree. What is left out is missing there."""
        below = [each for each in self._mounts if each != path and _is_under(each, path)]
        if path in _KERNELS:
            self._mount(path, self._root + path, None, _BIND | _RECURSIVE)
            if _SHARED_MEMORY in below:
                self._overlay(_SHARED_MEMORY, [self._memory])
        elif self._mounts.get(path) == "autofs":  # To look into it would mount everything that it offers.
            self._rebuild(path, _first_parts(path, below))
        elif not os.path.exists(path):  # A later mount hides it, or its server has gone.
            return
        elif os.path.isdir(path) and self._overlay(path, [self._layers, self._memory]):
            for each in below:
                if not any(other != each and _is_under(each, other) for other in below):
                    with debug.suppress(PermissionError, FileNotFoundError):
                        self._cover(each)
        elif below:  # Only root may lay an overlay on a folder with mounts in it.
            self._rebuild(path, os.listdir(path) if os.access(path, os.R_OK) else _first_parts(path, below))
        else:
            self._read_only(path)

    def _overlay(self, path: str, homes: list[str]) -> bool:
        """Try to keep the changes in each of the `homes` in turn. An NFS folder, for one, cannot hold them."""
        for home, options in itertools.product(homes, self._options):
            upper, work = (os.path.join(home, f"{name}{next(self._numbers)}") for name in ("upper", "work"))
            for folder in (upper, work):
                os.mkdir(folder)
            self._prepare(path, upper)
            descriptors = [os.open(each, os.O_PATH) for each in (path, upper, work)]  # A name may hold a comma.
            names = "lowerdir={0}{1},upperdir={0}{2},workdir={0}{3}".format("/proc/self/fd/", *descriptors)
            try:
                self._mount("overlay", self._root + path, "overlay", 0, f"{names},{options}")
                return True
            except OSError:
                debug.swallowed()
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
        return False

    def _prepare(self, path: str, upper: str) -> None:
        """For a user, the kernel copies nothing into the layer that has another owner or group. So we do that."""
        _take_mode(path, upper)
        for written in self._written if self._options is _AS_USER else ():
            is_elsewhere = any(_is_under(written, each) for each in self._mounts if not _is_under(path, each))
            if is_elsewhere or not _is_under(written, path):
                continue
            source, target = path, upper
            with debug.suppress(OSError):
                for name in Path(written).relative_to(path).parts:
                    source, target = os.path.join(source, name), os.path.join(target, name)
                    status = os.stat(source)
                    if stat.S_ISDIR(status.st_mode) and not os.path.isdir(target):
                        os.mkdir(target)
                        _take_mode(source, target)
                    elif stat.S_ISREG(status.st_mode) and (status.st_uid, status.st_gid) != (os.getuid(), os.getgid()):
                        shutil.copy2(source, target)

    def _rebuild(self, path: str, names: Collection[str]) -> None:
        """Put a new folder in the place of this one, and cover each of its entries by itself."""
        os.mkdir(folder := os.path.join(self._layers, f"folder{next(self._numbers)}"))
        self._mount(folder, self._root + path, None, _BIND)
        for name in names:
            source, target = os.path.join(path, name), os.path.join(folder, name)
            with debug.suppress(PermissionError, FileNotFoundError):
                if self._mounts.get(source) == "autofs":
                    os.mkdir(target)
                elif os.path.islink(source):
                    os.symlink(os.readlink(source), target)
                    continue
                elif os.path.isfile(source) and (os.path.getsize(source) <= _SMALL or source in self._written):
                    shutil.copy2(source, target)
                    continue
                else:
                    os.mkdir(target) if os.path.isdir(source) else Path(target).touch()
                self._cover(source)

    def _read_only(self, path: str) -> None:
        flags = os.statvfs(path).f_flag & _KEPT_FLAGS
        self._mount(path, self._root + path, None, _BIND)
        try:
            self._mount(None, self._root + path, None, _REMOUNT | _BIND | _READ_ONLY | flags)
        except OSError as error:  # It is writable in the view now, so no caller may pass over this.
            raise OSError(errno.EROFS, "it cannot be made read-only", path) from error


def _read_mounts() -> dict[str, str]:
    """Return the type of filesystem at each mount point."""
    mounts = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind, *_ = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), point)
        mounts[os.fsdecode(point)] = kind.decode()
    return mounts


def _take_mode(source: str, target: str) -> None:
    status = os.stat(source)
    with debug.suppress(OSError):
        os.chown(target, status.st_uid, status.st_gid)
    os.chmod(target, stat.S_IMODE(status.st_mode) | 0o700)


def _first_parts(folder: str, paths: list[str]) -> set[str]:
    return {os.path.relpath(path, folder).split(os.sep)[0] for path in paths}


def _is_under(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))

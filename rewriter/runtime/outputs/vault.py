"""The files that are set aside. Each is there whole or not at all, and under a name that ends in its own."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import xxhash

from rewriter.runtime.outputs.ledger import Ledger
from rewriter.store import disk

ASIDE = "aside"
ELSEWHERE = ".detrain-aside-"
LARGE = 16 << 20
"""Above this a file is not copied to another filesystem, nor kept for the sake of old checkpoints."""

_SAMPLE = 32 << 10
_PARTIAL = ".partial"


def digest(path: str, size: int) -> str:
    """Fingerprint the first `size` bytes. Of a large file only three stretches are read, so that it stays cheap."""
    if not size:
        return ""
    found = xxhash.xxh3_64()
    descriptor = os.open(path, os.O_RDONLY | disk.BINARY)
    try:
        stretches = [(0, size)] if size <= 3 * _SAMPLE else [(at, _SAMPLE) for at in (0, size // 2, size - _SAMPLE)]
        for start, length in stretches:
            os.lseek(descriptor, start, os.SEEK_SET)
            found.update(os.read(descriptor, length))
    finally:
        os.close(descriptor)
    return found.hexdigest()


def new_name(path: str) -> str:
    return f"{disk.token()}-{os.path.basename(path)[-50:]}"


def beside(path: str) -> str:
    """Name the copy that is on its way to `path`."""
    return os.path.join(os.path.dirname(path), ELSEWHERE + os.path.basename(path)[-50:] + _PARTIAL)


class Vault:
    def __init__(self, ledger: Ledger) -> None:
        self.folder = ledger.folder / ASIDE
        self._ledger = ledger
        self.held: dict[str, str] = {}
        """Where each version lies. The disk is the authority on this, so the journal does not record it."""
        for folder in (str(self.folder), *self.other_folders()):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self.held.update((name, os.path.join(folder, name)) for name in os.listdir(folder))

    def other_folders(self) -> list[str]:
        return [self._ledger.expand(folder) for folder in self._ledger.notes.get("elsewhere", ())]

    def take(self, name: str, path: str) -> None:
        """Move a file in."""
        if not self._bring(name, path, os.rename):
            self.copy(name, path)
            os.unlink(path)

    def link(self, name: str, path: str) -> None:
        """Keep a file that is about to lose its name."""
        if not self._bring(name, path, os.link):
            self.copy(name, path)

    def copy(self, name: str, path: str) -> None:
        target = self._place(self.folder, name)
        if os.path.getsize(path) > LARGE and os.stat(path).st_dev != os.stat(self.folder).st_dev:
            target = self._place(self._near(path), name)
        _copy(path, target, target + _PARTIAL, None)
        self.held[name] = target

    def give(self, name: str, path: str) -> None:
        """Move a file out, to a path that is free."""
        try:
            _rename_to_free(self.held[name], path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self.give_copy(name, path, None)
            os.unlink(self.held[name])
        del self.held[name]

    def give_copy(self, name: str, path: str, size: int | None) -> None:
        _copy(self.held[name], path, beside(path), size)

    def drop(self, name: str) -> None:
        if name in self.held:
            disk.remove(Path(self.held.pop(name)))

    def tidy(self) -> None:
        """Remove copies that a kill cut short, and our folders on other filesystems once they are empty."""
        for name in [name for name in self.held if name.endswith(_PARTIAL) and name not in self._ledger.versions]:
            self.drop(name)
        for folder in self.other_folders():
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _bring(self, name: str, path: str, how: Callable[[str, str], None]) -> bool:
        for far in (False, True):
            target = self._place(self._near(path) if far else self.folder, name)
            try:
                how(path, target)
            except OSError as error:
                if error.errno == errno.EXDEV and os.path.getsize(path) > LARGE:
                    continue
                return False
            self.held[name] = target
            return True
        return False

    def _near(self, path: str) -> Path:
        """Choose a folder on the file's own filesystem, above those that the run made and may have to remove."""
        home = os.path.dirname(path)
        while (entry := self._ledger.entries.get(home)) and entry.origin is None:
            home = os.path.dirname(home)
        folder = os.path.join(home, f"{ELSEWHERE}{self._ledger.folder.parent.parent.name}-{self._ledger.folder.name}")
        if folder not in self.other_folders():
            self._ledger.note("elsewhere", [*self._ledger.notes.get("elsewhere", ()), self._ledger.shorten(folder)])
            self._ledger.sync()
        return Path(folder)

    def _place(self, folder: Path, name: str) -> str:
        disk.make_folder(folder)
        return os.path.join(folder, name)


def _rename_to_free(source: str, target: str) -> None:
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "another file has taken its place", target)
    os.rename(source, target)


def _copy(source: str, target: str, partial: str, size: int | None) -> None:
    try:
        if size != 0:
            shutil.copyfile(source, partial)
        else:
            disk.write(Path(partial), b"", durable=False)
        if size:
            os.truncate(partial, size)
        descriptor = os.open(partial, os.O_RDWR)
        try:
            disk.sync(descriptor)
        finally:
            os.close(descriptor)
        with contextlib.suppress(OSError):  # Not every filesystem has modes.
            shutil.copystat(source, partial)
        _rename_to_free(partial, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise

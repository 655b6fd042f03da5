"""The files that are set aside. Each is there whole or not at all, and under a name that ends in its own."""

from __future__ import annotations

import errno
import io
import os
import shutil
from pathlib import Path

from rewriter import debug
from rewriter.outputs.contents import Content, parents, status_of
from rewriter.outputs.journal import Journal
from rewriter.store import disk

ASIDE = "aside"
ELSEWHERE = ".detrain-aside-"
LARGE = 16 << 20
"""Above this a file is not copied to another filesystem, nor kept for the sake of old checkpoints."""
PARTIAL = ".detrain-partial"


def copy_into(source: str, target: str, size: int | None, *, start: int | None = None, durable: bool = True) -> None:
    """Make `target` hold the first `size` bytes of `source`, keeping its inode. With `start`, append those after it."""
    flags = os.O_WRONLY | os.O_CREAT | disk.BINARY | (0 if start is None else os.O_APPEND)
    with io.FileIO(source) as reading, io.FileIO(os.open(target, flags, 0o600), "w") as writing:
        left = (os.fstat(reading.fileno()).st_size if size is None else size) - reading.seek(start or 0)
        while left > 0 and (data := reading.read(min(left, 1 << 20))):
            disk.write_all(writing.fileno(), data)
            left -= len(data)
        if start is None:
            writing.truncate()
        if durable:
            disk.sync(writing.fileno())


def copy(source: str, target: str, size: int | None = None, *, durable: bool = True) -> None:
    """Put a copy at `target`, all or nothing."""
    partial = partial_of(target)
    try:
        copy_into(source, partial, size, durable=durable)
        with debug.suppress(OSError):  # Not every filesystem has modes.
            shutil.copystat(source, partial)
        os.replace(partial, target)
    except BaseException:
        with debug.suppress(OSError):
            os.unlink(partial)
        raise


def partial_of(target: str) -> str:
    return os.path.join(os.path.dirname(target), f".{os.path.basename(target)[-80:]}{PARTIAL}")


def begins_with(path: str, other: str) -> bool:
    """Tell whether a file begins with every byte of another."""
    with io.FileIO(path) as whole, io.FileIO(other) as part:
        while data := part.read(1 << 20):
            if whole.read(len(data)) != data:
                return False
    return True


class Backups:
    def __init__(self, journal: Journal) -> None:
        self.folder, self._journal = journal.folder / ASIDE, journal
        self.places: dict[str, str] = {}
        """Where each backup lies. The disk is the authority on this, so the journal does not record it."""
        for folder in (str(self.folder), *self.other_folders()):
            with debug.suppress(FileNotFoundError, NotADirectoryError):
                self.places.update((name, os.path.join(folder, name)) for name in os.listdir(folder))

    def other_folders(self) -> list[str]:
        """Return our folders on other filesystems. A project's copy leaves those outside it to the original."""
        journal = self._journal
        is_home = journal.notes.get("root") == journal.root
        names = [name for name in journal.notes.get("elsewhere", ()) if is_home or not os.path.isabs(name)]
        return [journal.expand(name) for name in names if os.path.basename(name) == self._far_name()]

    def has(self, content: Content, path: str) -> bool:
        """Tell whether `content` would survive anything that is done to `path`."""
        stored = status_of(self.places[content.name]) if content.name in self.places else None
        live = status_of(path)
        return stored is not None and stored.st_size >= content.size and not (live and os.path.samestat(stored, live))

    def add(self, name: str, path: str, how: str = "copy", *, durable: bool = True) -> None:
        """Keep the file at `path`: by a `copy`, by a `link` if it is about to lose its name, or by a `move`."""
        target = self.place_for(name)
        with debug.suppress(OSError):
            if os.path.samefile(target, path):  # A rename between two names of one file does nothing.
                os.unlink(target)
        if not self._bring(path, target, how):
            if os.path.getsize(path) > LARGE and (how != "copy" or os.stat(path).st_dev != os.stat(self.folder).st_dev):
                target = os.path.join(self._near(path), name)
            if not self._bring(path, target, how):
                copy(path, target, durable=durable)
                if durable:
                    disk.sync_folder(Path(target).parent)
                if how == "move":
                    os.unlink(path)
        if self.places.get(name, target) != target:
            self.drop(name)
        self.places[name] = target

    def place_for(self, name: str) -> str:
        disk.make_folder(self.folder)
        return self.places.get(name) or os.path.join(self.folder, name)

    def move_out(self, name: str, path: str) -> None:
        """Move a backup to a path that is free."""
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, "another file has taken its place", path)
        if not self._bring(self.places[name], path, "move"):
            copy(self.places[name], path)
            os.unlink(self.places[name])
        del self.places[name]

    def drop(self, name: str) -> None:
        if name in self.places:
            disk.remove(Path(self.places.pop(name)))

    def tidy(self) -> None:
        """Remove copies that a kill cut short, and our folders on other filesystems once they are empty."""
        for name in [name for name in self.places if name.endswith(PARTIAL)]:
            self.drop(name)
        for folder in self.other_folders():
            with debug.suppress(OSError):
                os.rmdir(folder)

    def _bring(self, source: str, target: str, how: str) -> bool:
        with debug.suppress(OSError):
            if how != "copy":
                (os.link if how == "link" else os.replace)(source, target)
                return True
        return False

    def _far_name(self) -> str:
        return f"{ELSEWHERE}{self._journal.run.name}-{self._journal.folder.name}"

    def _near(self, path: str) -> str:
        """Choose a folder on the file's own filesystem, above those that the run made and may have to remove."""
        journal = self._journal
        home = next(each for each in parents(path) if each not in journal.records)
        folder = os.path.join(home, self._far_name())
        if folder not in self.other_folders():
            journal.note("elsewhere", [*journal.notes.get("elsewhere", ()), journal.shorten(folder)])
            journal.check(durable=True)
        disk.make_folder(Path(folder))
        return folder

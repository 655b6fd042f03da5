"""Entering each change to a file before it is made, and keeping the contents that a checkpoint may need again."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection
from pathlib import Path

from rewriter.runtime.outputs import vault
from rewriter.runtime.outputs.handles import OpenFile, inode, open_descriptors
from rewriter.runtime.outputs.ledger import FOLDER, ORIGIN, SYMLINK, UNSETTLED, Cut, Entry, Ledger, Version, is_file

_WORTH_MOVING = 1 << 20
MOST_TO_COPY = 256 << 20
"""A larger file that is changed in place is left alone: it would have to be copied after every link."""


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _owner() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0


class Journal:
    """Callers hold the lock, and pass real paths."""

    def __init__(self, folder: Path, root: Path) -> None:
        self.ledger = Ledger(folder, root)
        self.vault = vault.Vault(self.ledger)
        self.entries, self.versions = self.ledger.entries, self.ledger.versions
        self.handles: list[OpenFile] = []
        self.head = ORIGIN
        self.at_head: dict[str, Cut | None] = {}
        self.dirty: set[str] = set()
        self.unsynced: set[str] = set()
        self.maybe_held: set[str] = set()
        """Files that a C library or a memory map may still be writing."""
        self.touched: dict[str, str] = {}
        """What this process has changed since it began, or since the last restore, and from where in the script."""
        self._unmarked: set[str] = set()
        self._displaced: set[str] = set()

    def enter(self, path: str, site: str, *, existed: bool = True) -> None:
        """Begin to follow a path."""
        origin = self.adopt(path) if existed else None
        status = status_of(path) if origin and is_file(origin.version) else None
        # Putting another file in its place would part it from its other names, or take it from its owner.
        shared = status is not None and (status.st_nlink > 1 or status.st_uid != _owner())
        self.ledger.set_entry(path, Entry(origin, origin and origin.version, site=site, shared=shared))
        self.at_head[path] = origin
        self._unmarked.add(path)

    def adopt(self, path: str, *, kept: bool = False) -> Cut | None:
        """Give a name to whatever is at a path."""
        status = status_of(path)
        if status is None:
            return None
        if not stat.S_ISREG(status.st_mode):
            return Cut(SYMLINK + os.readlink(path) if stat.S_ISLNK(status.st_mode) else FOLDER)
        cut = Cut(vault.new_name(path), status.st_size, vault.digest(path, status.st_size))
        self.ledger.set_version(cut.version, Version(cut.size, cut.digest, cut.size, kept=kept))
        return cut

    def will_replace(self, path: str, *, counted: bool = False) -> None:
        """The file is about to be made, or emptied."""
        before = self._current(path)
        self._announce(path, self._new(path, Version(limit=0 if counted else None)))
        if before is None or not self._is_needed(before):
            return
        status = os.stat(path)
        alone = status.st_nlink == 1 and not self.entries[path].shared and not self.handles_of(path)
        if status.st_size < _WORTH_MOVING or not alone:
            self.vault.copy(before, path)
            return
        self.vault.take(before, path)
        self._displaced.add(path)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        os.chmod(path, stat.S_IMODE(status.st_mode))

    def will_append(self, path: str) -> None:
        before = self._current(path)
        if before is None:
            self._announce(path, self._new(path, Version(limit=0, appended=True)))
        elif not (version := self.versions[before]).appended:
            limit = os.path.getsize(path) if version.limit is None else version.limit
            self.ledger.change_version(before, appended=True, limit=limit)

    def will_update(self, path: str) -> None:
        """Bytes that are there may be about to change."""
        before = self._current(path)
        if before is not None and self._is_needed(before) and os.path.getsize(path) > MOST_TO_COPY:
            self.ledger.change_entry(path, shared=True)
            return
        self._announce(path, self._new(path, Version()))
        if before is not None and self._is_needed(before):
            self.vault.copy(before, path)

    def will_become(self, path: str, state: str | None) -> None:
        """The name is about to be removed, or given to a folder, a symbolic link or another file."""
        before = self._current(path)
        self._announce(path, state)
        if before is not None and before != state and is_file(before) and self._is_needed(before):
            self.vault.link(before, path)

    def will_move(self, source: str, target: str | None) -> None:
        if target is None:
            self.will_become(source, None)
            return
        self.will_become(target, self._current(source))
        self._announce(source, None)

    def did_move(self, source: str, target: str | None) -> None:
        for handle in self.handles_of(source):
            handle.path = target
        if source in self.maybe_held and target:
            self.maybe_held.add(target)

    def done(self, path: str, *, moved: bool = False, failed: bool = False) -> None:
        """The announced change was made, or its call has raised."""
        if path not in self.entries:  # Another thread has deleted it.
            return
        if failed:
            self._take_back(path)
        self._displaced.discard(path)
        entry = self.entries[path]
        if entry.now is None and entry.origin is None and path in self._unmarked:
            self.ledger.set_entry(path, None)  # Temporary names would pile up.
            self.at_head.pop(path, None)
            self.touched.pop(path, None)
        elif entry.was is not None:
            self.ledger.change_entry(path, was=None)
        if not moved and entry.was in self.versions and entry.was != entry.now:
            self.forget(str(entry.was))

    def forget(self, name: str) -> None:
        """Drop the record of a version that has just ceased to exist, unless it was worth keeping."""
        if name not in self.vault.held and not self.is_wanted(name):
            self.ledger.set_version(name, None)

    def _take_back(self, path: str) -> None:
        """The script's call raised, before or after it had changed anything."""
        was = self.entries[path].was
        if path in self._displaced and was is not None and not os.path.getsize(path):
            os.unlink(path)
            self.vault.give(was, path)
        self._displaced.discard(path)
        self.identify(path)

    def will_write(self, handle: OpenFile, position: int | None, length: int) -> None:
        """A file object is about to write, at the end if `position` is None."""
        path = handle.path
        name = self.entries[path].now if path in self.entries else None
        if path is None or name not in self.versions or self.entries[path].shared:
            return
        assert name is not None
        self.dirty.add(path)
        if position is not None and position < self.versions[name].size:
            self.will_update(path)
            self.done(path)
            return
        self._count_bypass(handle, name)
        limit = self.versions[name].limit
        if limit is None:
            return
        if position is None:
            self.ledger.change_version(name, limit=limit + length)
        elif position + length > limit:
            self.ledger.change_version(name, limit=position + length if handle.text else None)

    def closing(self, handle: OpenFile) -> None:
        if handle.appends and handle.tell() != handle.offset:
            self.will_write(handle, None, 0)
        if handle in self.handles:
            self.handles.remove(handle)
        if handle.path in self.entries and handle.path not in self.maybe_held:
            self.dirty.add(str(handle.path))
            self.seal(str(handle.path))

    def seal(self, path: str) -> None:
        """Nothing writes the file any more, so any later change is somebody else's."""
        name, status = self.entries[path].now, status_of(path)
        if name and name in self.versions and status and not self.handles_of(path) and not self.versions[name].appended:
            size = status.st_size
            fields = {"size": size, "digest": vault.digest(path, size), "limit": size, "modified": status.st_mtime_ns}
            self.ledger.change_version(name, **fields)

    def identify(self, path: str) -> bool:
        """Bring an entry in line with the disk. False if the path holds what this run did not put there."""
        entry, status = self.entries[path], status_of(path)
        for state in (entry.was, entry.now) if status else ():
            if state is not None and status is not None and self._matches(path, status, state):
                self.vault.drop(state)  # A second copy, from a change that was never made.
                break
        else:
            state = FOLDER if status and stat.S_ISDIR(status.st_mode) and not is_file(entry.now) else None
            if status and state is None:
                return False
        if (entry.now, entry.was) != (state, None):
            self.ledger.change_entry(path, now=state, was=None)
        return True

    def held_by_libraries(self) -> set[str]:
        """Return the files that are open in a way that we can neither flush nor point elsewhere."""
        held = {handle.path for handle in self.handles if handle.opaque and handle.path}
        if self.maybe_held:
            ours = {handle.descriptor for handle in self.handles if handle.is_open()}
            inodes = {found for descriptor, found in open_descriptors() if descriptor not in ours}
            for path in tuple(self.maybe_held):
                if (status := status_of(path)) and inode(status) in inodes:
                    held.add(path)
                elif not self.handles_of(path):
                    self.maybe_held.discard(path)
                    if path in self.entries:
                        self.seal(path)
        return held

    def cut(self, path: str, *, settled: bool = True) -> Cut | None:
        name = self._current(path)
        if name is None or not is_file(name):
            return None if name is None else Cut(name)
        if not settled:
            return Cut(name, UNSETTLED)
        size = os.path.getsize(path)
        if size != self.versions[name].size:
            self.ledger.change_version(name, size=size, digest=vault.digest(path, size))
        return Cut(name, size, self.versions[name].digest)

    def mark(self) -> int:
        """Record the files as they are. Only those that were written since the last mark are looked at."""
        for handle in tuple(self.handles):
            if not handle.is_open():
                self.handles.remove(handle)
                self.maybe_held.update(filter(None, [handle.path]))
            elif handle.tell() != handle.offset:
                self.will_write(handle, None, 0)
        doubtful = set(self.maybe_held)
        held = self.held_by_libraries()
        paths = [path for path in self.dirty | doubtful | held if path in self.entries]
        cuts = {path: self.cut(path, settled=path not in held) for path in paths if not self.entries[path].shared}
        self.dirty, self._unmarked = held, set()
        if changes := {path: cut for path, cut in cuts.items() if cut != self.at_head.get(path)}:
            self.head = self.ledger.add_mark(self.head, changes)
            self.at_head.update(changes)
            self.unsynced.update(path for path, cut in changes.items() if cut and is_file(cut.version))
        return self.head

    def collect(self, marks: Collection[int], recent: Collection[int] | None = None) -> None:
        """Delete what only forgotten marks need, and large files that none of the `recent` ones needs."""
        self.ledger.keep_marks({self.head, *marks})
        spare = [name for name in self.vault.held if name in self.versions and not self.versions[name].kept]
        doomed = {name for name in spare if name not in self.ledger.uses}
        large = {name for name in spare if self.versions[name].size > vault.LARGE} - doomed
        if large and recent is not None:
            for mark in {ORIGIN, self.head, *recent} & {ORIGIN, *self.ledger.marks}:
                large -= {cut.version for cut in self.ledger.manifest(mark).values() if cut}
            doomed |= large
        for name in doomed:
            self.vault.drop(name)
            self.ledger.set_version(name, None)

    def _current(self, path: str) -> str | None:
        """Return what a path holds, noticing if it was deleted or replaced in a way that we do not see."""
        self.dirty.add(path)
        name, status = self.entries[path].now, status_of(path)
        if status is None:
            found = None
        elif name in self.versions and stat.S_ISREG(status.st_mode) and status.st_size >= self.versions[name].size:
            return name
        else:
            found = self.adopt(path)
        if (found and found.version) != name:
            self.ledger.change_entry(path, now=found and found.version)
        return found.version if found else None

    def _new(self, path: str, version: Version) -> str:
        name = vault.new_name(path)
        self.ledger.set_version(name, version)
        return name

    def _announce(self, path: str, state: str | None) -> None:
        self.ledger.change_entry(path, now=state, was=self.entries[path].now)

    def _is_needed(self, name: str) -> bool:
        return name in self.versions and name not in self.vault.held and self.is_wanted(name)

    def is_wanted(self, name: str) -> bool:
        return name in self.ledger.uses or self.versions[name].kept

    def handles_of(self, path: str) -> list[OpenFile]:
        return [handle for handle in self.handles if handle.path == path and handle.is_open()]

    def _count_bypass(self, handle: OpenFile, name: str) -> None:
        """Account for what went straight to the descriptor, as `ndarray.tofile` and child processes do."""
        moved, limit = handle.tell() - handle.offset, self.versions[name].limit
        handle.offset += moved
        if moved <= 0 or limit is None:
            return
        if not handle.appends:
            self.ledger.change_version(name, limit=None)
        elif not handle.text:  # In a text file the offset may have jumped over another run's lines.
            self.ledger.change_version(name, limit=limit + moved)

    def _matches(self, path: str, status: os.stat_result, state: str) -> bool:
        if stat.S_ISLNK(status.st_mode):
            return state == SYMLINK + os.readlink(path)
        if not stat.S_ISREG(status.st_mode) or state not in self.versions:
            return state == FOLDER and stat.S_ISDIR(status.st_mode)
        version, size = self.versions[state], status.st_size
        least = max(version.size, os.path.getsize(self.vault.held[state]) if state in self.vault.held else 0)
        if size < least or (version.limit is not None and size > version.limit):
            return False
        return vault.digest(path, version.size) == version.digest

"""Bringing the files to what they were at a mark.

Every step moves one file whole, after a durable record of it, so a kill leaves each at its path or set aside.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path

from rewriter.runtime.outputs import others, vault
from rewriter.runtime.outputs.journal import Journal, status_of
from rewriter.runtime.outputs.ledger import FOLDER, ORIGIN, SYMLINK, UNSETTLED, Cut, Version, is_file
from rewriter.store import disk

Manifest = dict[str, Cut | None]
FOUND = "found"
AWAY = "away"
"""An empty file that tells other runs, without their reading the journal, that files may be set aside."""


class Rewind:
    def __init__(self, journal: Journal, root: Path, streams: Callable[[str], bool] = lambda _: False) -> None:
        self.journal, self.ledger, self.vault = journal, journal.ledger, journal.vault
        self._root, self._is_stream = root, streams
        self.troubles: dict[str, list[str]] = defaultdict(list)
        """Paths that are not as they should be, by the kind of reason."""

    @property
    def is_away(self) -> bool:
        return FOUND in self.ledger.notes

    def found(self) -> Manifest:
        """Return the files as the last process to train left them."""
        return self.ledger.manifest(self.ledger.notes[FOUND])

    def begin(self) -> None:
        """Note the files as they lie, unless an earlier attempt to resume has done so and was killed on its way."""
        self.vault.tidy()
        for path in self.journal.entries if self.is_away else ():
            with contextlib.suppress(OSError):
                os.unlink(vault.beside(path))
        self.survey()
        disk.write(self.ledger.folder / AWAY, b"")
        if not self.is_away:
            cuts = {path: self.journal.cut(path) for path in list(self.journal.entries)}
            self.ledger.note(FOUND, self.ledger.add_mark(ORIGIN, cuts))

    def finish(self) -> int:
        """Keep for good what was found and is still set aside. Return how many files that is."""
        aside = [cut.version for cut in self.found().values() if cut and cut.version in self.vault.held]
        for name in aside:
            self.ledger.change_version(name, kept=True)
        self.ledger.note(FOUND, None)
        self.ledger.sync()
        disk.remove(self.ledger.folder / AWAY)
        return len(aside)

    def survey(self) -> None:
        """Find out what each path holds, and whether somebody else has a hand in it."""
        journal = self.journal
        files = {path for path in journal.entries if (status := status_of(path)) and not os.path.isdir(path)}
        busy = others.also_written(files, self.ledger.folder, self._root) if files else set()
        for path, entry in list(journal.entries.items()):
            if entry.shared or path in busy or (path in files and self._is_stream(path)):
                self._share(path)
            elif not journal.identify(path):
                self._rescue(path)
                self.pin(path, journal.adopt(path, kept=True))
                self.ledger.change_entry(path, now=(cut := journal.entries[path].pin) and cut.version, was=None)
                self.troubles["changed"].append(path)
            elif (version := journal.versions.get(name := str(journal.entries[path].now))) and not version.kept:
                status = status_of(path)
                if status and version.modified not in (0, status.st_mtime_ns) and not version.appended:
                    self.ledger.change_version(name, kept=True)  # An edit may lie between the digest's stretches.

    def pin(self, path: str, cut: Cut | None) -> None:
        self.ledger.change_entry(path, pin=cut, pinned_until=self.ledger.last_mark)

    def move_to(self, target: Manifest, stay: Collection[str] = ()) -> None:
        """Make the paths hold `target`, except those that `stay`. The caller has flushed, and surveyed."""
        journal = self.journal
        paths = [path for path in target if path not in stay and not journal.entries[path].shared]
        wanted = {path: self._attainable(path, target[path]) for path in paths}
        wanted = {path: cut for path, cut in wanted.items() if not self._holds(path, cut)}
        leaving = [path for path in wanted if journal.entries[path].now not in (None, FOLDER)]
        for path in leaving:
            self.ledger.change_entry(path, now=None, was=journal.entries[path].now)
        self.ledger.sync()
        self._each(leaving, self._withdraw)
        for path in sorted(wanted, reverse=True):
            if journal.entries[path].now == FOLDER:
                with contextlib.suppress(OSError):  # It holds files that are not ours to move.
                    os.rmdir(path)
                    self.ledger.change_entry(path, now=None)
        coming = {path: cut for path, cut in sorted(wanted.items()) if cut and journal.entries[path].now is None}
        for path, cut in coming.items():
            self._announce(path, cut)
        self.ledger.sync()
        self._each(coming, lambda path: self._place(path, coming[path]))

    def arrive(self, mark: int) -> None:
        """Go on from a mark. What could not be brought to it goes into the next one."""
        journal = self.journal
        journal.head, journal.at_head = mark, self.ledger.manifest(mark)
        held = {path: cut and cut.version for path, cut in journal.at_head.items()}
        journal.dirty = {path for path, entry in journal.entries.items() if entry.now != held[path]}
        # Later marks do not inherit a pin, so the next one must say for itself what the path holds.
        pinned = [path for path, entry in journal.entries.items() if mark <= entry.pinned_until]
        journal.at_head.update(dict.fromkeys(pinned, Cut("")))
        journal.dirty.update(pinned)
        journal.dirty.update(handle.path for handle in journal.handles if handle.path)

    def keep_lines(self, path: str) -> None:
        """Leave a file in place, and give it back the lines that were set aside."""
        self._rescue(path)
        self.ledger.change_entry(path, now=(cut := self.journal.adopt(path)) and cut.version, was=None)

    def _share(self, path: str) -> None:
        journal = self.journal
        if not journal.entries[path].shared:
            self._rescue(path)
        if not journal.identify(path) or not journal.entries[path].shared:
            cut = journal.adopt(path, kept=True)
            self.ledger.change_entry(path, now=cut and cut.version, was=None, shared=True)
        if not self._is_stream(path):
            self.troubles["shared"].append(path)

    def _rescue(self, path: str) -> None:
        """Another writer appended to the stand-in for a file that we had set aside. Neither's lines may be lost."""
        cut = self.found().get(path) if self.is_away else None
        if cut is None or cut.version not in self.vault.held or not self.journal.versions[cut.version].appended:
            return
        live = self.journal.versions.get(str(self.journal.entries[path].now), Version())
        with open(self.vault.held[cut.version], "rb") as source, open(path, "ab") as target:
            source.seek(live.inherited)
            shutil.copyfileobj(source, target)

    def _holds(self, path: str, cut: Cut | None) -> bool:
        entry = self.journal.entries[path]
        if cut is None or entry.now != cut.version:
            return cut is None and entry.now is None
        # What has been added to somebody else's file may be theirs too.
        return not is_file(cut.version) or cut == entry.pin or cut.size in (UNSETTLED, os.path.getsize(path))

    def _attainable(self, path: str, cut: Cut | None) -> Cut | None:
        """Where a version is gone, or is no longer what it was, fall back on the file that was found."""
        if cut is None or not is_file(cut.version):
            return cut
        if cut.size == UNSETTLED:
            self.troubles["unsettled"].append(path)
        if self._is_at_hand(path, cut):
            return cut
        self.troubles["missing"].append(path)
        found = self.found().get(path)
        if found and self._is_at_hand(path, found):
            return found
        return self.journal.cut(path)

    def _is_at_hand(self, path: str, cut: Cut) -> bool:
        entries, source = self.journal.entries, self.vault.held.get(cut.version)
        if source is None and cut.version in self.journal.versions:
            places = (each for each in (path, *(() if entries[path].now == cut.version else entries)))
            source = next((each for each in places if entries[each].now == cut.version), None)
        if source is None or cut.size == UNSETTLED:
            return source is not None
        with contextlib.suppress(OSError):
            return os.path.getsize(source) >= cut.size and vault.digest(source, cut.size) == cut.digest
        return False

    def _each(self, paths: Collection[str], step: Callable[[str], None]) -> None:
        for path in paths:
            try:
                step(path)
            except (OSError, KeyError):
                self.troubles["stuck"].append(path)
                self.journal.identify(path)

    def _withdraw(self, path: str) -> None:
        name = str(self.journal.entries[path].was)
        if is_file(name):
            self.vault.take(name, path)
        else:
            os.unlink(path)
        self.ledger.change_entry(path, was=None)

    def _announce(self, path: str, cut: Cut) -> None:
        name, source = cut.version, self.vault.held.get(cut.version)
        whole = cut.size == UNSETTLED or cut == self.journal.entries[path].pin
        if source is not None and not whole and os.path.getsize(source) != cut.size:
            appended = self.journal.versions[name].appended
            name = vault.new_name(path)
            self.ledger.set_version(name, Version(cut.size, cut.digest, cut.size, appended, inherited=cut.size))
        self.ledger.change_entry(path, now=name)

    def _place(self, path: str, cut: Cut) -> None:
        os.makedirs(path if cut.version == FOLDER else os.path.dirname(path), exist_ok=True)
        if cut.version.startswith(SYMLINK):
            os.symlink(cut.version[len(SYMLINK) :], path)
        elif is_file(cut.version):
            if self.journal.entries[path].now == cut.version:
                self.vault.give(cut.version, path)
            else:
                self.vault.give_copy(cut.version, path, cut.size)
            for handle in self.journal.handles_of(path):
                handle.point(path)

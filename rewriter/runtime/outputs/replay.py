"""A resumed process's way from the files as set-up first found them to the files at the checkpoint's last link."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rewriter.runtime.outputs import aliases, others, stamps, unclaimed
from rewriter.runtime.outputs.ghosts import has_successor
from rewriter.runtime.outputs.journal import Journal, status_of
from rewriter.runtime.outputs.ledger import FOLDER, ORIGIN, UNSETTLED, is_file
from rewriter.runtime.outputs.rewind import FOUND, Manifest, Rewind
from rewriter.runtime.outputs.watch import Watch


class Replay:
    def __init__(self, watch: Watch, journal: Journal, first_arguments: Sequence[str] = ()) -> None:
        self.watch, self.journal, self.process = watch, journal, watch.process
        self.rewind = Rewind(journal, self.process.root, watch.scope.is_stream)
        self.joined: dict[str, str] = {}
        self._at: Manifest = {}
        self._known = set(journal.entries)
        self._here = ""
        self._pairs: dict[str, str] = {}
        self._own_pairs: dict[str, str] = {}
        self._first_arguments = first_arguments
        """Those of the run whose checkpoint is resumed."""

    def begin(self) -> None:
        aliases.unlink(self.journal)
        self.rewind.begin()
        staying = unclaimed.staying(self.journal, self.rewind.found())
        self._go(ORIGIN, self.journal.ledger.manifest(ORIGIN) | staying, set())
        self.rewind.troubles.pop("missing", None)  # It matters only if the checkpoint's own files are missing too.

    def restore(self, mark: int | None, first_names: dict[str, Any], *, edited: bool) -> None:
        """With no mark, the link was saved without this journal, and the files are given back as they were found."""
        self.match(mark, edited=edited)
        self.join()
        self.arrive(mark, first_names, edited=edited)

    def match(self, mark: int | None, *, edited: bool) -> dict[str, str]:
        """Find what has been made under a new name, and return the folders among that."""
        self.rewind.survey()
        self._here = os.getcwd()
        self._pairs = aliases.match(self.journal, self._at, self._manifest(mark), edited=edited)
        self._own_pairs = dict(self._pairs)
        return {new: first for new, first in self._pairs.items() if os.path.isdir(new)}

    def heed(self, folders: dict[str, str]) -> None:
        """Take account of the folders that any rank has found."""
        aliases.move_own(self.journal, folders)
        self._own_pairs = {
            new: first for new, first in self._pairs.items() if new in folders or aliases.translate(new, folders) == new
        }
        self._pairs = self._own_pairs | folders

    def join(self) -> None:
        if self._own_pairs:
            aliases.join(self.journal, self._own_pairs)
            self.joined.update(self._own_pairs)

    def _manifest(self, mark: int | None) -> Manifest:
        return self.rewind.found() if mark is None else self.journal.ledger.manifest(mark)

    def arrive(self, mark: int | None, first_names: dict[str, Any], *, edited: bool) -> None:
        journal, ledger, pairs, here = self.journal, self.journal.ledger, self._pairs, self._here
        mark = ledger.notes[FOUND] if mark is None else mark
        aliases.follow(pairs, here)
        if edited:
            self._release_forsaken()
        target = ledger.manifest(mark)
        held = journal.held_by_libraries()
        for path in held - self.watch.mapped:
            if (cut := target.get(path)) and cut.version != journal.entries[path].now:
                self.rewind.troubles["held"].append(path)
            elif cut and cut.size == UNSETTLED:
                self.rewind.troubles["unsettled"].append(path)
        # An edited script may have files of its own, and an open file must go on existing.
        fresh = {path for path in journal.touched if path not in self._known and path not in pairs.values()}
        unknown = {path for path, cut in target.items() if not cut and (path in fresh or journal.handles_of(path))}
        self._go(mark, target, held | unknown)
        if self.process.ranks > 1 and (missing := self.rewind.troubles.pop("missing", None)):
            # The script had no more use for those that it deleted itself.
            deleted = others.deleted_by_ranks(ledger.folder, self.process.root)
            if missing := [path for path in missing if path not in deleted]:
                self.rewind.troubles["missing"] = missing
        for handle in journal.handles:  # Another rank may have moved a file that we share with it.
            status = status_of(handle.path) if handle.path and handle.is_open() else None
            if status and not handle.opaque and not os.path.samestat(status, os.fstat(handle.descriptor)):
                handle.point(str(handle.path))
        aliases.link(journal)
        if first_names or pairs:
            stamps.give_back(self.process, first_names, pairs, here, edited=edited)
        self._open_delayed_logs()

    def put_back(self, *, for_good: bool) -> None:
        """Give the files back as they were found. Unless it is `for_good`, the script goes on with what it has made."""
        journal = self.journal
        self.watch.ghosts.lay()
        aliases.unlink(journal)
        self.rewind.survey()
        stay = set() if for_good else {path for path in journal.touched if path in journal.entries}
        for path in stay:
            self.rewind.keep_lines(path)
        for handle in journal.handles if for_good else ():
            if handle.path in journal.entries and handle.is_open() and not journal.entries[handle.path].shared:
                if (name := str(journal.entries[handle.path].now)) in journal.versions and handle.text:
                    journal.ledger.change_version(name, kept=True)  # It may tell why set-up failed.
                handle.path = None
                handle.point(os.devnull)
        self.rewind.move_to(self.rewind.found(), stay)
        self.rewind.finish()

    def leave_files(self) -> None:
        """Begin afresh with the files where they lie. Set-up can still make its folders again."""
        journal = self.journal
        for path, entry in list(journal.entries.items()):
            if entry.now != FOLDER or entry.origin:
                journal.ledger.set_entry(path, None)
        journal.dirty = set(journal.entries)
        self.watch.ghosts.raise_up(set(journal.entries), set())

    def finish(self) -> int:
        return self.rewind.finish()

    def _go(self, mark: int, target: Manifest, stay: set[str]) -> None:
        journal = self.journal
        unmade = {path for path, cut in target.items() if cut is None and journal.entries[path].now == FOLDER} - stay
        # Another rank may have been quicker, and be using the folder already.
        standing = {path for path in unmade if self.process.ranks > 1 or has_successor(path)}
        with contextlib.suppress(OSError):
            standing.add(os.getcwd())
        self.rewind.move_to(target, stay | (standing & unmade))
        self.rewind.arrive(mark)
        journal.touched.clear()
        self._at = target
        ghosts = {path for path in unmade if journal.entries[path].now == FOLDER}
        # One that holds only a download must not send the script to fetch it again.
        homes = {parent for path in journal.entries if path not in unmade for parent in map(str, Path(path).parents)}
        self.watch.ghosts.raise_up(ghosts, {path for path in ghosts if path in homes or not os.listdir(path)})

    def _release_forsaken(self) -> None:
        """A run that was resumed with another output folder or name leaves the first one's files as they were."""
        journal, found = self.journal, self.rewind.found()
        used = [*self.joined.values(), *(aliases.translate(path, self.joined) for path in journal.touched)]
        dropped = _names_in(self._first_arguments) - _names_in(sys.argv[1:])
        named = re.compile("|".join(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])" for name in dropped) or "(?!)")
        for folder, entry in list(journal.entries.items()):
            is_named = named.search(journal.ledger.shorten(folder))
            forsaken = (is_named or entry.site.startswith("set-up")) and not self._at.get(folder) and found.get(folder)
            if forsaken and not any(aliases.is_under(path, folder) for path in used):
                for path in [path for path in journal.entries if aliases.is_under(path, folder)]:
                    self.rewind.pin(path, found.get(path))

    def _open_delayed_logs(self) -> None:
        """A logging handler that opens its file at the first message would now empty the restored one."""
        logging = sys.modules.get("logging")
        loggers = [logging.root, *logging.root.manager.loggerDict.values()] if logging else []
        for handler in (handler for logger in loggers for handler in getattr(logger, "handlers", ())):
            if logging and isinstance(handler, logging.FileHandler) and handler.stream is None and "w" in handler.mode:
                path = os.path.realpath(handler.baseFilename)
                if (cut := self._at.get(path)) and is_file(cut.version):
                    handler.mode = "a"


def _names_in(arguments: Sequence[str]) -> set[str]:
    """Return the values that could name an output. A number is as likely to be an epoch's."""
    values = (os.path.basename(word.rpartition("=")[2].rstrip("/")) for word in arguments)
    return {value for value in values if re.match(r"(?!-).*[^\W\d_]", value)}

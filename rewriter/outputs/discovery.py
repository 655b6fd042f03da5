"""Finding the files that child processes and C libraries write, of which no call tells us."""

from __future__ import annotations

import errno
import glob
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from rewriter import debug
from rewriter.outputs.backups import LARGE
from rewriter.outputs.contents import UNKNOWN, Content, extends, is_under, look, parents, same, status_of
from rewriter.outputs.journal import ANYHOW, REDONE, THEIRS
from rewriter.outputs.others import is_live, is_unfinished
from rewriter.outputs.scope import Scope
from rewriter.outputs.tracker import KEEP, REMOVE, UPDATE, Tracker
from rewriter.workspace.paths import is_environment

COMMON, USED, DECLARED = _USES = ("common", "used", "declared")
"""How the run uses a folder that it did not make: as everybody does, in passing, or for its outputs."""
MOST_ENTRIES = 20_000
"""A search goes through no more than this, so that a dataset does not slow every snapshot."""
TICK = 20_000_000
"""A file's time may lag the clock by so many nanoseconds."""
_MOST_NAMED = 200
_MOST_SPARE_BYTES = 100 << 20
_WORDS = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s;&|<>()='"]+)""")
_CODE = (".py", ".sh")


def walk(top: str, scope: Scope, *, deep: bool = True) -> Iterator[tuple[str, os.stat_result]]:
    """List what lies in a folder, nearest first, so that a dataset's files cannot crowd out the rest."""
    waiting, count = [top], 0
    for folder in waiting:
        with debug.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if (count := count + 1) > MOST_ENTRIES:
                    return
                if scope.admits(entry.path) and (status := status_of(entry.path)) and not scope.is_stream(entry.path):
                    yield entry.path, status
                    is_tool = entry.name in (".git", ".hg", ".detrain", "node_modules")
                    if deep and stat.S_ISDIR(status.st_mode) and not (is_tool or is_environment(Path(entry.path))):
                        waiting.append(entry.path)


@dataclass(eq=False)
class Child:
    """A process that the script has started, with the paths that its command names."""

    began: int
    existing: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)


class Discovery:
    """Searches the run's output folders, and backs up what a child process that is about to start could destroy."""

    def __init__(self, tracker: Tracker, scope: Scope) -> None:
        self._tracker, self._journal, self._scope = tracker, tracker.journal, scope
        self.since = tracker.began - TICK
        """A file that has not changed since then is not this process's."""
        self.run_began = tracker.began
        self.claimed: set[str] = set()
        """What set-up has looked for or tried to delete, in vain. It is an output if a child process makes it."""
        self._running: list[Child] = []
        self._bystanders: set[str] = set()
        self._passed_over: set[str] = set()
        self._has_searched = False
        self._downloaded: dict[str, int] = {}
        """The times of set-up's downloads, since the last of them may be too close to `since` to be told by it."""

    def use(self, folder: str, how: str) -> None:
        """Note a folder that was there already, with the names in it."""
        known = self._journal.folders.get(folder)
        if folder in self._tracker.records or folder in self._passed_over or not self._scope.admits(folder):
            return
        how = COMMON if self._scope.is_common(folder) else how
        if known is None and os.path.isdir(folder):
            with os.scandir(folder) as entries:
                names = [entry.name for entry in islice(entries, MOST_ENTRIES)]
            if len(names) < MOST_ENTRIES:
                self._journal.put("folder", folder, [how, names])
            else:
                self._passed_over.add(folder)
        elif known and _USES.index(how) > _USES.index(known[0]):
            self._journal.put("folder", folder, [how, known[1]])

    def scan(self, *, only_by_children: bool = False) -> None:
        """Take note of what has changed in the run's output folders."""
        tracker, had_children = self._tracker, "children" in self._journal.notes
        for child in self._running:
            self._take_named(child, is_running=True)
        folders: dict[str, tuple[str, list[str]]] = dict(self._journal.folders)
        if self._journal.rank:  # What rank 0 can find needs no second copy.
            folders = {folder: (USED, names) for folder, (how, names) in folders.items() if how != COMMON}
        for path, record in list(tracker.records.items()):
            if record.last and record.last.is_folder:
                folders[path] = (DECLARED if record.changed else USED, [])
            elif record.last and (record.unseen or had_children) and not only_by_children:
                status = status_of(path)
                if not status or (status.st_size, status.st_mtime_ns) != (record.last.size, record.last.modified):
                    tracker.dirty.add(path)
        new: dict[str, bool] = {}
        for folder, (how, names) in folders.items():
            is_open = how == DECLARED and not only_by_children
            if is_open and tracker.in_set_up and folder in self._scope.downloads:
                is_open, statuses = False, {path: status_of(path) for path in self._new_in(folder, True)}
                self._downloaded.update((path, status.st_mtime_ns) for path, status in statuses.items() if status)
            if how != COMMON and (is_open or had_children) and folder not in self._passed_over:
                found = [os.path.basename(path) for path in self._new_in(folder, is_open)]
                old = set(names).intersection(found) if found else set()
                new.update((os.path.join(folder, name), name in old) for name in found)
        journals = (*tracker.others.ranks(), *tracker.others.runs(self.since)) if new else ()
        for path, existed in new.items():
            claims = (each.records[path] for each in journals if path in each.records)
            if any((claim.last or claim.busy) and not claim.unseen for claim in claims):
                self._passed_over.add(path)
            elif not (existed and os.path.isdir(path)):
                self._adopt(path, origin=UNKNOWN if existed else None, unseen=True)

    def _new_in(self, folder: str, is_open: bool) -> Iterator[str]:
        """List what the run seems to have put in a folder. A subfolder counts only if a child process made it."""
        try:
            paths = {os.path.join(folder, name) for name in os.listdir(folder)}
        except OSError:
            debug.swallowed()
            return
        records = self._tracker.records
        paths = {path for path in paths - self._passed_over if path not in records or records[path].last is None}
        if len(paths) > MOST_ENTRIES:
            self._passed_over.add(folder)
            return
        for path in sorted(paths):
            status = status_of(path)
            if status is None or stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                continue
            is_recent = is_open and status.st_mtime_ns >= self.since and not stat.S_ISDIR(status.st_mode)
            is_recent = is_recent and self._downloaded.get(path) != status.st_mtime_ns
            is_ours = is_recent or self._tracker.is_childs(Content("", modified=status.st_mtime_ns))
            if is_ours and self._scope.admits(path) and not (path.endswith(_CODE) or self._scope.is_stream(path)):
                yield path

    def _adopt(self, path: str, **fields: object) -> None:
        """Begin to follow a path that has turned up, with all in it. What set-up unpacks is data, and is not listed."""
        tracker = self._tracker
        inside = walk(path, self._scope) if not tracker.in_set_up and not os.path.islink(path) else ()
        for each in (path, *(inner for inner, _ in inside)):
            if each in tracker.records and not (tracker.records[each].last or tracker.records[each].busy):
                self._journal.change(each, unseen=True)  # Made again, after the script or a resume had removed it.
                tracker.settle(each)
            elif each not in tracker.records:
                tracker.enter(each, changed=time.time_ns(), in_steps=not tracker.in_set_up, **fields)  # type: ignore[arg-type]
                tracker.dirty.add(each)
                if tracker.is_away:
                    tracker.note_found(each, None)

    def starting(self, words: list[str], folder: str) -> Child:
        """A child process is about to start. Back up what it may destroy."""
        tracker, child = self._tracker, Child(time.time_ns())
        for handle in tracker.handles:  # It may be the child's output.
            if handle.path in tracker.records and handle.is_open() and os.get_inheritable(handle.descriptor):
                self.lend(handle.descriptor)
        if tracker.in_set_up and not self._has_searched:
            self._has_searched = True
            if tracker.is_away:
                journals = (self._journal, *tracker.others.ranks())
                made = [path for each in journals for path, found in each.found.items() if found and found.is_folder]
                inside = [path for folder in made for path, _ in walk(folder, self._scope)]
                self.protect([*self._journal.found, *inside])
                used = [folder for folder, (how, _) in self._journal.folders.items() if how != COMMON]
                self.protect_recent([self._journal.root.rstrip(os.sep), os.getcwd(), *used], deep=True)
                self.protect((path for folder in used for path, _ in walk(folder, self._scope)), room=0)  # Moved in.
            else:
                rivals = filter(is_unfinished, tracker.others.runs())
                self.protect(path for rival in rivals for path, record in rival.records.items() if record.changed)
        self._running.append(child)
        for path in self._named(words, folder):
            if not os.path.lexists(path):
                child.absent.append(
                    next(each for each in (path, *parents(path)) if os.path.isdir(os.path.dirname(each)))
                )
                child.absent.append(path)
            elif not os.path.isdir(path):
                self._announce(child, path, UPDATE if os.path.getsize(path) <= LARGE else REMOVE)
            elif not self._scope.is_common(path):
                if tracker.is_away and self._scope.holds_runs(path) and any("rm" in word.split() for word in words):
                    raise OSError(errno.EBUSY, "set-up deletes the folder that holds it")
                self.use(path, USED)
                child.folders.append(path)
                inside = [path, *(each for each, _ in islice(walk(path, self._scope), _MOST_NAMED))]
                self.protect(inside if tracker.in_set_up else (), room=0)
                for each in inside if len(inside) <= _MOST_NAMED else ():
                    if each in tracker.records and not tracker.in_set_up:
                        self._announce(child, each, KEEP if os.path.isdir(each) else REMOVE)
        return child

    def lend(self, descriptor: int) -> None:
        """A child process gets this descriptor, so the writes to its file can no longer be counted."""
        for handle in self._tracker.handles:
            if handle.descriptor == descriptor and handle.is_open() and handle.path in self._tracker.records:
                handle.counted = False
                self._journal.change(str(handle.path), limit=None)

    def _announce(self, child: Child, path: str, how: str) -> None:
        if path not in child.existing and not self._tracker.is_held(path):
            child.existing.append(path)
            self._bystanders.discard(path)
            self._tracker.before(path, how, "child")

    def _named(self, words: Iterable[str], folder: str) -> Iterator[str]:
        found = ("".join(match) for word in words for match in (word, *_WORDS.findall(word)))
        for word in islice(dict.fromkeys(found), _MOST_NAMED):
            name = os.path.join(folder, os.path.expanduser(word))
            for each in islice(glob.iglob(name), _MOST_NAMED) if "*" in os.path.basename(word) else [name]:
                with debug.suppress(OSError, ValueError):
                    status = status_of(path := os.path.realpath(each))
                    is_data = status and stat.S_ISREG(status.st_mode) and not path.endswith(_CODE)
                    is_program = os.access(path, os.X_OK) and not path.startswith(self._journal.root)
                    if self._scope.admits(path) and not self._scope.is_stream(path):
                        yield from [path] if not status or os.path.isdir(path) or (is_data and not is_program) else ()

    def ended(self, child: Child) -> None:
        if child in self._running:
            self._running.remove(child)
            windows, now = self._journal.notes.get("children", []), time.time_ns()
            if (
                self._tracker.records
                or self._journal.folders
                or any(map(os.path.lexists, [*child.absent, *self.claimed]))
            ):
                self._journal.note("children", [*windows[-_MOST_NAMED:], [child.began - TICK, now]])
            for path in self.claimed:
                record, found = self._tracker.records.get(path), look(path)
                if found and self._tracker.is_childs(found) and not (record and record.last):
                    self._adopt(path, origin=None, unseen=True)
            self._take_named(child, is_running=False)

    def _take_named(self, child: Child, *, is_running: bool) -> None:
        tracker = self._tracker
        for path in child.existing:
            tracker.after(path)
            if is_running and path in tracker.records and tracker.records[path].changed > child.began:
                self._journal.change(path, unseen=True)
        child.existing = []
        for folder in child.folders if tracker.in_set_up else ():
            was_there = folder not in tracker.records or folder in self._bystanders
            if was_there and os.path.isdir(folder) and not os.listdir(folder):  # It was emptied.
                self._journal.put("folder", folder, [DECLARED, []])
        for path in filter(os.path.lexists, child.absent):
            if path in tracker.records:
                self._journal.change(path, busy=ANYHOW)
                tracker.settle(path)
            else:
                self._adopt(path, origin=None, unseen=is_running, cached=tracker.in_set_up, site="child")
            tracker.touched.setdefault(path, "child")
        child.absent, child.folders = [], []  # What appears beside a server that runs for days need not be its own.

    def protect_recent(self, folders: Iterable[str], *, deep: bool) -> None:
        """Back up what has come into these folders since the run began. The first set-up spared anything older."""
        found = [each for folder in dict.fromkeys(folders) for each in walk(folder, self._scope, deep=deep)]
        recent = (
            path
            for path, status in found
            if self.run_began <= status.st_ctime_ns and status.st_mtime_ns < self._tracker.began - TICK
        )
        self.protect(
            path
            for path in recent
            if deep or (path not in self._tracker.records and os.path.isfile(path) and not path.endswith(_CODE))
        )

    def protect(self, paths: Iterable[str], room: int = _MOST_SPARE_BYTES) -> None:
        """Back up files that set-up has no call for, but that its C code or children could destroy.

        Once the copies have filled `room`, a file gets a hard link, which saves it from deletion only.
        """
        tracker = self._tracker
        # A hidden file beside the script is likelier to be a credential than an output.
        paths = [p for p in paths if not (os.path.basename(p)[0] == "." and self._scope.is_common(os.path.dirname(p)))]
        sizes = {path: status.st_size for path in paths if (status := status_of(path))}
        busy = list(filter(is_live, tracker.others.runs())) if sizes else []
        taken = tracker.others.open_elsewhere(sizes).union(*(each.records for each in busy)) if sizes else set()
        for path in sorted(sizes, key=sizes.__getitem__):
            if path not in tracker.records and path not in taken and (os.access(path, os.R_OK) or os.path.islink(path)):
                tracker.enter(path, "bystander")
                self._bystanders.add(path)
                if tracker.is_away:
                    tracker.note_found(path, tracker.records[path].last)
            if path in tracker.records and not tracker.is_held(path):
                tracker.protect(path, UPDATE if (room := room - sizes[path]) > 0 else REMOVE)

    def leave_alone(self, top: str, is_saved: bool) -> None:
        """A library has said that a file or folder is its own. A copy of it may have been made, as of any other."""
        tracker, journal = self._tracker, self._journal
        if is_saved:
            if (found := journal.found.get(top)) and found.name in tracker.backups.places:
                tracker.keep(top, found, REDONE, written_again=True)  # The worker has emptied it.
            self._bystanders.discard(top)
            tracker.dirty.discard(top)
            self._forget(top)
            return
        journal.note("stores", sorted({*journal.notes.get("stores", ()), journal.shorten(top)}))
        for path in [path for path in self._bystanders if is_under(path, top) and path not in tracker.touched]:
            self._bystanders.remove(path)
            self._let_go(path, is_whole=True)

    def _let_go(self, path: str, *, is_whole: bool) -> None:
        tracker = self._tracker
        if path in tracker.records and (was := tracker.records[path].last):
            tracker.backups.drop(was.name) if is_whole else tracker.keep(path, was, THEIRS)
        self._forget(path)

    def _forget(self, path: str) -> None:
        if path in self._tracker.records:
            self._tracker.forget(path)
        if path in self._journal.found:
            self._journal.put("found", path, None)

    def release_bystanders(self) -> None:
        """Set-up is over. What it has deleted or emptied stays in the journal, and a file that is whole is let go."""
        tracker = self._tracker
        for path in self._bystanders.intersection(tracker.records).difference(tracker.touched):
            was, now = tracker.records[path].last, look(path)
            is_whole = same(now, was) or extends(path, now, was)
            is_emptied = was and now and now.size < was.size and not path.endswith(_CODE)  # Code is being edited.
            if was and is_emptied:
                tracker.keep(path, was, THEIRS)
            if was is None or now is None or is_emptied:
                tracker.settle(path, ours=True)
                continue
            self._let_go(path, is_whole=is_whole)
        self._bystanders.clear()

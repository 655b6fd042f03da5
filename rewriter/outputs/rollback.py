"""Bringing the files in line with a plan.

Every step moves one file whole, after a record of it, so a kill leaves each at its path or set aside. The ranks take
the steps together, and none begins one before all have finished the last.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from rewriter import debug
from rewriter.outputs import backups, contents
from rewriter.outputs.backups import Backups
from rewriter.outputs.contents import UNKNOWN, Content, digest, same, status_of
from rewriter.outputs.handles import inode, writing_descriptors
from rewriter.outputs.journal import ANYHOW, AWAY, OWED, REDONE, THEIRS
from rewriter.outputs.plans import Plan, Planner
from rewriter.outputs.tracker import UPDATE, Tracker

_STORAGE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE, errno.EROFS)


class Finder:
    """Finds bytes that are wanted back. Another rank or run that overwrote or moved them has them in its journal."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._live = {record.last.name: path for path, record in tracker.records.items() if record.last}
        self._by_name: dict[str, list[str]] | None = None
        self._by_size: dict[int, list[str]] = {}
        self._by_digest: dict[int, dict[str, list[str]]] = {}

    def find(self, path: str, content: Content) -> str | None:
        own = self._tracker.backups.places.get(content.name)
        if own and self._fits(own, content, is_own=True):
            return own
        if (live := self._live.get(content.name)) and self._fits(live, content, is_own=True):
            return live
        return next((each for each in self._candidates(path, content) if self._fits(each, content)), None)

    def _fits(self, source: str, content: Content, *, is_own: bool = False) -> bool:
        status = status_of(source)
        if status is None or status.st_size < content.size or digest(source, content.size) != content.digest:
            return False
        seen = content._replace(modified=status.st_mtime_ns)
        return is_own or status.st_size > content.size or same(seen, content, times=not self._tracker.journal.is_copy)

    def _candidates(self, path: str, content: Content) -> Iterator[str]:
        if self._by_name is None:
            self._by_name, tracker = {}, self._tracker
            for journal in (tracker.journal, *tracker.others.ranks(), *tracker.others.runs()):
                live = {each: each for each in journal.records if not tracker.is_held(each)}
                for place, name in (
                    live | {place: name[13:] for name, place in Backups(journal).places.items()}
                ).items():
                    if (
                        (status := status_of(place))
                        and stat.S_ISREG(status.st_mode)
                        and not place.endswith(backups.PARTIAL)
                    ):
                        self._by_name.setdefault(_stem(name), []).append(place)
                        self._by_size.setdefault(status.st_size, []).append(place)
        if content.size not in self._by_digest:
            self._by_digest[content.size] = {}
            for place in self._by_size.get(content.size, ()):
                self._by_digest[content.size].setdefault(digest(place, content.size), []).append(place)
        yield from self._by_digest[content.size].get(content.digest, ())
        yield from self._by_name.get(_stem(path), ())


def _stem(path: str) -> str:
    """A log that was rotated has a number added to its name."""
    return re.sub(r"\.\d+$", "", os.path.basename(path)[-50:])


class Rollback:
    """One rank's part in carrying out a plan. A fault of the storage raises OSError.

    With `giving_up` it does not: all that can be done is done, and a file that C code holds open is replaced too.
    """

    STEPS = 6

    def __init__(self, tracker: Tracker, planner: Planner, plan: Plan, *, giving_up: bool = False) -> None:
        self._tracker, self._journal, self._planner, self._goes_on = tracker, tracker.journal, planner, not giving_up
        self._plan, self.troubles = plan, planner.troubles
        self._coming: dict[str, Content] = {}
        self._alike: dict[str, Content] = {}
        """These have the right bytes, and lack only their mode or time."""
        self._in_place: set[str] = set()
        self._moves: dict[str, str] = {}
        self._changing: set[str] = set()

    def steps(self) -> list[Callable[[], None]]:
        return [self._decide, self._clear, self._remove_folders, self._copy_in, self._move_in, self._settle]

    def _decide(self) -> None:
        tracker, finder, wanted = self._tracker, Finder(self._tracker), Plan()
        paths = sorted(self._plan.keys() & self._planner.own)
        in_use = self._planner.in_use([path for path in paths if tracker.records[path].foreign >= 0])
        with_children = tracker.others.open_elsewhere(tracker.touched) if self._goes_on and tracker.touched else set()
        at_a_place = tracker.others.open_elsewhere(with_children, but_appenders=True) if with_children else set()
        ours = {handle.descriptor for handle in tracker.handles if handle.is_open()}
        held = {found for descriptor, found in writing_descriptors() if descriptor not in ours and self._goes_on}
        for path in paths:
            content, record, status = self._plan[path], tracker.records[path], status_of(path)
            is_raw = status is not None and inode(status) in held
            if content and content.is_file and not self._is_at_hand(path, content, finder):
                if tracker.fetch and record.last and not self._journal.found.get(path):
                    # It was not copied to this machine, so what set-up has made of it is the best that there is.
                    if not (
                        record.cached or is_raw or content == record.origin or same(content, record.last, times=False)
                    ):
                        self.troubles[path] = "missing"
                    continue
                if content != record.origin and not is_raw:  # A map's contents are in the checkpoint as an array.
                    self.troubles[path] = "missing"
                content = UNKNOWN
            if content == UNKNOWN:
                is_common = status is not None and (path in in_use or path in tracker.disturbed or is_raw)
                content = self._journal.found.get(path, record.last)
                if is_common or not (content is None or self._is_at_hand(path, content, finder)):
                    self._leave(path, is_raw)
                    continue
                if content is None and tracker.handles_of(path):
                    continue
            if same(content, record.last) and not tracker.has_changed(path):
                if content and record.last and content.is_file:
                    self._journal.change(path, last=record.last._replace(name=content.name))
                    tracker.needed.add(content.name)
                self._alike.update({path: content} if content and content != record.last else {})
            elif (
                (path in at_a_place and not tracker.handles_of(path))
                or tracker.is_unsettled(path)
                or (is_raw and record.unseen and not record.appended)
            ):  # We cannot move their place in it.
                self.troubles[path] = "held"
            elif tracker.holder_of(path) or not tracker.is_held(path):
                wanted[path] = content
                if content and content.is_file and status and record.last and record.last.is_file:
                    is_others = path in with_children or (hasattr(os, "getuid") and status.st_uid != os.getuid())
                    self._in_place.update([path] if is_raw or is_others or status.st_ino == record.linked else ())
        debug.log(f"rolling back {len(wanted)} paths; these cannot be: {self.troubles or None}")
        self._changing = set(wanted)
        self._coming = {path: content for path, content in wanted.items() if content}

    def _is_at_hand(self, path: str, content: Content, finder: Finder) -> bool:
        if not content.is_file or not content.size or same(content, self._tracker.records[path].last):
            return content != UNKNOWN
        source = finder.find(path, content)
        if source is None and self._goes_on and self._tracker.fetch:
            source = self._tracker.fetch(path, content)
        if source in self._tracker.records and (last := self._tracker.records[source].last):
            self._tracker.needed.add(last.name)
        return source is not None

    def _leave(self, path: str, is_raw: bool) -> None:
        """Leave a file that somebody wrote while the real one was set aside, and lose the lines of neither."""
        tracker, record, found = self._tracker, self._tracker.records[path], self._journal.found.get(path)
        if is_raw and tracker.is_unsettled(path):
            self.troubles[path] = "held"
        if found and record.last and record.last.name != found.name and found.name in tracker.backups.places:
            tracker.keep(path, found, THEIRS)
            if is_raw and path not in tracker.raw:
                self.troubles.setdefault(path, "held")
            if record.appended and not is_raw and path in tracker.disturbed:
                start = record.origin.size if record.origin else 0
                backups.copy_into(tracker.backups.places[found.name], path, found.size, start=start)
                tracker.settle(path, ours=True)
        tracker.note_found(path, tracker.records[path].last)

    def _clear(self) -> None:
        tracker = self._tracker

        def clear(path: str) -> None:
            last = tracker.records[path].last
            if path in self._in_place or tracker.is_held(path):
                if not tracker.is_held(path):
                    tracker.protect(path, UPDATE)
            elif last and not last.is_folder and os.path.lexists(path):
                if last.is_file and last.name in tracker.needed and not tracker.backups.has(last, path):
                    tracker.backups.add(last.name, path, "move")
                else:
                    os.unlink(path)

        for path, content in self._coming.items():
            self._journal.change(path, coming=content._replace(modified=0))
        for path in self._in_place:
            self._journal.change(path, busy=ANYHOW)
        if self._changing and self._goes_on:
            self._journal.check(durable=True)
        self._each(sorted(self._changing), clear)

    def _remove_folders(self) -> None:
        """Remove the empty folders that are to go. Every rank tries all, since one's may lie in another's."""
        here = _working_folder()
        for path in sorted(self._plan, reverse=True):
            content = self._coming.get(path) if path in self._changing else self._plan[path]
            if content != UNKNOWN and not (content and content.is_folder) and path != here:
                with debug.suppress(OSError):
                    os.rmdir(path)

    def _copy_in(self) -> None:
        tracker, finder = self._tracker, Finder(self._tracker)
        files = {path: content for path, content in self._coming.items() if content.is_file}
        sources = {path: finder.find(path, content) for path, content in files.items()}
        uses, names = Counter(sources.values()), {place: name for name, place in tracker.backups.places.items()}
        lasting = self._journal.lasting_names()

        def bring(path: str) -> None:
            content, source = self._coming[path], sources.get(path) or os.devnull
            os.makedirs(path if content.is_folder else os.path.dirname(path), exist_ok=True)
            if content.link_target is not None:
                os.symlink(content.link_target, path)
            elif content.is_file and content.size and source == os.devnull:
                self.troubles[path] = "missing"
            elif (holder := tracker.holder_of(path)) is not None:
                holder.load(source)
                holder.has_changed()
                self._journal.change(path, last=content)
            elif content.is_file:
                name, is_whole = names.get(source), os.path.getsize(source) == content.size
                # A file that changes without a call must not be its own only copy.
                is_safe = path not in self._in_place and not tracker.records[path].unseen and path not in tracker.raw
                if (
                    name
                    and is_whole
                    and is_safe
                    and uses[source] == 1
                    and (name == content.name or name not in lasting)
                ):
                    self._moves[path] = name
                    return
                stored = status_of(tracker.backups.places.get(content.name, ""))
                if stored and stored.st_size > content.size:  # The two would grow apart under one name.
                    self._journal.change(path, coming=content._replace(name=contents.new_name(path), modified=0))
                if path in self._in_place:
                    backups.copy_into(source, path, content.size)
                elif os.path.lexists(path):
                    raise FileExistsError(errno.EEXIST, "something else has taken its place", path)
                else:
                    backups.copy(source, path, content.size)

        self._each(sorted(self._coming), bring)

    def _move_in(self) -> None:
        self._each(list(self._moves), lambda path: self._tracker.backups.move_out(self._moves[path], path))

    def _settle(self) -> None:
        """Set modes and times, and point every open file object at what is now at its path."""
        tracker = self._tracker
        for path, content in (self._coming | self._alike).items():
            if path not in self.troubles and not tracker.is_held(path) and content.link_target is None:
                tracker.needed.add(content.name)
                with debug.suppress(OSError):
                    if content.mode:
                        os.chmod(path, content.mode)
                    if content.modified:
                        os.utime(path, ns=(content.modified, content.modified))
        changed = {
            inode(status) for path in self._in_place if not tracker.is_held(path) and (status := status_of(path))
        }
        for descriptor, found in writing_descriptors() if changed else ():
            if found in changed:
                os.lseek(descriptor, 0, os.SEEK_END)
        for handle in [handle for handle in tracker.handles if handle.path and handle.is_open() and not handle.opaque]:
            status = status_of(path := str(handle.path))
            if status is None:
                handle.path = None
            elif not os.path.samestat(status, os.fstat(handle.descriptor)):
                handle.point(path)
            elif path in self._in_place:
                handle.point(None)
        for path in (
            {*self._changing, *self._alike} | (tracker.records.keys() - self._planner.own)
        ) & tracker.records.keys():
            tracker.settle(path, ours=True)

    def _each(self, paths: Iterable[str], step: Callable[[str], None]) -> None:
        for path in paths:
            try:
                if self.troubles.get(path) != "stuck":
                    step(path)
            except OSError as error:
                if self._goes_on and error.errno in _STORAGE_FAULTS:
                    raise
                debug.swallowed()
                self.troubles[path] = "stuck"


def carry_out(rollbacks: list[Rollback]) -> None:
    """Do the parts of several ranks in one process."""
    for steps in zip(*(rollback.steps() for rollback in rollbacks), strict=True):
        for step in steps:
            step()


def come_back(tracker: Tracker, *, forced: bool = False) -> int:
    """End a resume: keep for good what was found and has not gone back. Return how many of the run's files that is."""
    journal, count = tracker.journal, 0
    for path, found in list(journal.found.items()):
        record = tracker.records.get(path)
        is_back = record is not None and same(record.last, found, times=not journal.is_copy)
        if found and found.name in tracker.backups.places and not is_back and found.name not in journal.kept:
            is_strangers = record is None or record.entered >= journal.notes.get(AWAY, 0)
            why = THEIRS if is_strangers else OWED if forced or (record and record.unseen) else REDONE
            tracker.keep(path, found, why)
            count += not is_strangers
        is_strangers = record is not None and record.entered >= journal.notes.get(AWAY, 0) and found == record.origin
        is_idle = not (tracker.handles_of(path) or tracker.is_held(path) or path in tracker.raw)
        if found and is_back and is_strangers and is_idle:
            tracker.forget(path)
            tracker.backups.drop(found.name)
    journal.come_back()
    tracker.disturbed.clear()
    tracker.index_kept()
    return count


def put_back(trackers: list[Tracker], *, keep_new: bool = True, but: Iterable[str] = ()) -> dict[str, str]:
    """Give up a resume, and leave the files as it found them. This needs no free space. Return what would not go."""
    rollbacks = []
    for tracker in trackers:
        planner, began = Planner(tracker), tracker.journal.notes.get(AWAY, 0)
        for path in planner.own.intersection(tracker.journal.found):
            with debug.suppress(OSError):
                os.unlink(backups.partial_of(path))
            found = tracker.journal.found[path]
            tracker.settle(path, ours=same(contents.look(path), found) if not tracker.is_held(path) else False)
            record = tracker.records[path]
            last = record.last if record.changed >= began and not same(record.last, found) else None
            if last and last.size and last.name not in tracker.journal.kept:  # It may tell why set-up failed.
                tracker.keep(path, last, REDONE, written_again=True)
        rollbacks.append(Rollback(tracker, planner, planner.as_found(keep_new=keep_new, but=set(but)), giving_up=True))
    carry_out(rollbacks)
    troubles = {path: kind for rollback in rollbacks for path, kind in rollback.troubles.items()}
    for tracker in trackers:
        come_back(tracker, forced=True)
        tracker.backups.tidy()
    return troubles


def _working_folder() -> str | None:
    with debug.suppress(OSError):
        return os.getcwd()
    return None

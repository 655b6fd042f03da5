"""Follows each change to a file: recorded before it is made, with a backup of whatever it would destroy.

`Tracker.protect` is the one place that decides whether contents may go.
"""

from __future__ import annotations

import io
import os
import time
import zlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from rewriter import debug
from rewriter.outputs import backups, contents
from rewriter.outputs.backups import Backups
from rewriter.outputs.contents import UNKNOWN, Content, extends, look, same, status_of
from rewriter.outputs.handles import Holder, OpenFile, inode, writing_descriptors
from rewriter.outputs.journal import (
    ANYHOW,
    AWAY,
    GROWING,
    ORIGIN,
    OWED,
    PASSING,
    REDONE,
    THEIRS,
    Change,
    Journal,
    Kept,
    Record,
)
from rewriter.outputs.others import Others, is_unfinished

# What a call is about to do to a path. KEEP leaves the bytes that are there: it makes, links, moves or appends.
KEEP, APPEND, UPDATE, REPLACE, REMOVE = "keep", "append", "update", "replace", "remove"
MOST_TO_COPY = 256 << 20
"""A larger file that is changed in place gets no backup: it would have to be copied after every snapshot."""
_MOST_HOLDERS = 100
_WORTH_MOVING = 1 << 20
_RANKS_APART = 60 * 10**9
"""How long after one rank another may come to the same snapshot."""


def explains(record: Record, path: str, now: Content | None, *, times: bool = True) -> bool:
    """Tell whether the run's own changes account for what is at a path. Where there is no file, none is at risk."""
    if now is None or now.is_folder or record.busy == ANYHOW or same(now, record.last, times=times):
        return True
    if record.coming and same(now, record.coming, times=times):
        return True
    if record.busy != GROWING or not extends(path, now, record.last):
        return False
    if record.limit != now.size or record.tail is None:
        return record.limit is None or now.size <= record.limit
    assert record.last
    crc = 0
    with io.FileIO(path) as file:
        file.seek(record.last.size)
        while data := file.read(1 << 20):
            crc = zlib.crc32(data, crc)
    return crc == record.tail


class Tracker:
    """One rank's journal, backups and open files. Callers hold the lock of `Hooks`, and pass real paths."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self.records = journal, journal.records
        self.backups, self.others = Backups(journal), Others(journal)
        self.began, self.in_set_up = time.time_ns(), True
        self.has_ranks = False
        self.handles: list[OpenFile] = []
        self.holders: dict[str, list[Holder]] = {}
        self.raw: dict[str, bool] = {}
        """Paths that a map, a bare descriptor or C code may be writing. True if a library keeps part in memory."""
        self.head, self.at_head = ORIGIN, dict[str, Change]()
        """The mark that the files were last at, and what they held there."""
        self.dirty: set[str] = set()
        """What may have changed since that mark."""
        self.unsynced: set[str] = set()
        self.touched: dict[str, str] = {}
        """What this process has changed since it began, or since the last restore, and from where."""
        self.disturbed: set[str] = set()
        """What somebody else has changed while files were out of their places."""
        self.needed = journal.lasting_names() | {content.name for content in journal.found.values() if content}
        """The names of the contents that must get a backup before they are destroyed."""
        self.companions: dict[str, str] = {}
        """Files that go with one that a holder has open, such as a database's own log."""
        self.fetch: Callable[[str, Content], str | None] | None = None
        """Brings a content from the checkpoint's copies into the backups, and returns its place."""
        self._in_flight: Counter[str] = Counter()
        self._displaced: set[str] = set()
        self._marked = set(self.records)
        self._taken_back: dict[str, list[str]] = {}
        self.index_kept()

    @property
    def is_away(self) -> bool:
        """Whether a resume is under way, so that nothing may be destroyed that has no backup."""
        return AWAY in self.journal.notes

    def enter(self, path: str, site: str = "", **fields: Any) -> None:
        """Begin to follow a path."""
        content, now = look(path), time.time_ns()
        origin = None if content and self.is_childs(content) else content
        record = Record(origin, content, site=site, entered=now, settled=now)._replace(**fields)
        if (origin := record.origin) and origin.is_file:
            if (status := status_of(path)) and status.st_nlink > 1:
                record = record._replace(linked=status.st_ino)
            self.needed.add(origin.name)
            if self.began < origin.modified <= now and not self.is_away:
                self.keep(path, origin, PASSING)
        self.journal.put("record", path, record)

    def before(self, path: str, how: str, site: str = "", *, was_read: bool = False) -> None:
        """Announce a change. `after` must follow, even if this raises OSError for a backup that cannot be made."""
        self._in_flight[path] += 1
        builds_on = was_read or how in (APPEND, UPDATE)
        if path not in self.records:
            self.enter(path, site)
            if builds_on and self.records[path].origin:
                self.journal.change(path, updated=True)
        elif not self.is_held(path):
            self.settle(path, builds_on=builds_on)
        self.touched.setdefault(path, site)
        self.dirty.add(path)
        last = self.records[path].last
        if (
            self.is_away
            and path not in self.journal.found
            and not any(path in each.found for each in self.others.ranks())
        ):
            self.note_found(path, last)
        if self.is_held(path) and how == UPDATE:
            return
        appended = how == APPEND or (how == KEEP and self.records[path].appended)
        busy = ANYHOW if how in (UPDATE, REPLACE) or (last is None and how != REMOVE) else self.records[path].busy
        self.journal.change(path, busy=busy, appended=appended, unseen=False)
        if how in (APPEND, UPDATE, REPLACE):
            self._protect_other_names(path, how)
        if how in (UPDATE, REPLACE, REMOVE):
            self.protect(path, how)

    def after(self, path: str, *, written: bool = False, failed: bool = False) -> None:
        """The announced change has been made, or its call has raised."""
        self._in_flight -= Counter([path])
        if path not in self.records:
            return
        last = self.records[path].last
        if failed and last and path in self._displaced and not os.path.getsize(path):
            os.unlink(path)
            self.backups.move_out(last.name, path)
        self._displaced.discard(path)
        self.settle(path, written=written and not failed)
        record = self.records[path]
        is_common = self.has_ranks and last is not None and last.is_folder  # Another rank's mark may have it.
        if record.origin is record.last is None and not (record.busy or is_common or path in self._marked):
            self.forget(path)  # Temporary names would pile up.

    def forget(self, path: str) -> None:
        self.journal.put("record", path, None)
        self.at_head.pop(path, None)
        self.touched.pop(path, None)

    def note_found(self, path: str, content: Content | None) -> None:
        self.journal.put("found", path, [content])
        self.needed.add(content.name if content else "")

    def protect(self, path: str, how: str, *, durable: bool = True) -> None:
        """Make sure of a backup, if anybody may still need what the path holds. Raises OSError where that fails."""
        content, status = self.records[path].last, status_of(path)
        if not (content and status and content.is_file and content.name in self.needed):
            return
        if self.is_away:
            self.journal.check()
        if self.backups.has(content, path) or (how == UPDATE and content.size > MOST_TO_COPY):
            return
        if how == REMOVE:
            self.backups.add(content.name, path, "link")
        elif how == REPLACE and content.size >= _WORTH_MOVING and self.is_replaceable(path, status):
            self.backups.add(content.name, path, "move")
            self._displaced.add(path)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            os.chmod(path, content.mode or 0o644)
        else:
            self.backups.add(content.name, path, durable=durable)
            self.unsynced.update(() if durable else [self.backups.places[content.name]])

    def is_replaceable(self, path: str, status: os.stat_result) -> bool:
        """Tell whether a file can be swapped for a new one: it is ours, has one name, and is not open."""
        is_own = not hasattr(os, "getuid") or status.st_uid == os.getuid()
        return is_own and status.st_nlink == 1 and not self.handles_of(path) and path not in self.raw

    def _protect_other_names(self, path: str, how: str) -> None:
        """Back up the other hard links of a file, since a write through one changes them all."""
        if (status := status_of(path)) is None or status.st_nlink == 1 or os.path.isdir(path):
            return
        for twin, record in list(self.records.items()):
            if twin != path and record.last and (other := status_of(twin)) and os.path.samestat(status, other):
                self.journal.change(twin, busy=ANYHOW)
                self.dirty.add(twin)
                self.protect(twin, UPDATE)
        for name, place in list(self.backups.places.items()) if how != APPEND else ():
            if (other := status_of(place)) and os.path.samestat(status, other):
                backups.copy(path, self.backups.places[name])

    def settle(self, path: str, *, written: bool = False, builds_on: bool = True, ours: bool = False) -> None:
        """Bring a record in line with the disk, noticing any change that is not the run's."""
        journal, record, handles = self.journal, self.records[path], self.handles_of(path)
        if self.is_held(path):
            journal.change(path, busy=ANYHOW, coming=None)
            return
        for handle in handles:
            handle.counted &= handle.tell() == handle.offset
        if not all(handle.counted for handle in handles):
            record = record._replace(limit=None)
        now, fields = self.identify(path), dict[str, Any](coming=None, limit=None, tail=None)
        if not (ours or explains(record, path, now, times=not journal.is_copy) or self._is_by_own_job(path, now)):
            assert now
            debug.log(f"somebody else has changed {path}, so it will not be rolled back past this point")
            fields |= {"foreign": journal.last_mark, "updated": builds_on}
            self._keep_foreign(path, now, builds_on)
        elif not ours and (written or not same(now, record.last)):
            fields |= {"changed": time.time_ns(), "in_steps": record.in_steps or not self.in_set_up}
            for name in self._taken_back.pop(path, ()):
                if name in journal.kept:
                    journal.put("kept", name, journal.kept[name]._replace(written_again=True))
        if now != record.last:
            self.dirty.add(path)
        is_free = path not in self.raw and self._in_flight[path] < 1 + (record.busy != ANYHOW)
        fields["busy"] = (GROWING if handles and now else "") if is_free else ANYHOW
        if record.unseen and not (ours or same(now, record.last)):  # Whatever has changed it will do so again.
            grown = bool(now and record.last and now.name == record.last.name)
            fields |= {"busy": GROWING if grown else ANYHOW, "appended": grown} if now and record.last else {}
        elif record.unseen and is_free and not handles:
            fields["appended"] = record.appended or bool(
                now and record.last and now.name == record.last.name and now.size > record.last.size
            )
            fields["busy"] = record.busy
        elif now and handles and all(handle.counted for handle in handles):
            is_waiting = (record.limit or 0) > now.size and not ours  # Another thread has announced a write.
            fields |= {"limit": record.limit} if is_waiting else {"limit": now.size, "tail": 0}
        journal.change(path, last=now, **fields)

    def look(self, path: str) -> Content | None:
        """Describe what is at a path: nothing, once a symbolic link has taken the place of a folder above it."""
        is_behind_link = any(each in self.records and os.path.islink(each) for each in contents.parents(path))
        return None if is_behind_link else look(path)

    def identify(self, path: str) -> Content | None:
        """Describe what is at a path, under the name that it had if it is the same file."""
        record, status = self.records[path], status_of(path)
        last = record.last if record.appended and record.busy != ANYHOW and not record.coming else None
        if last and status and (status.st_size, status.st_mtime_ns, status.st_mode & 0o7777) == (last.size, *last[3:]):
            return last  # A log that is opened for each line is not read each time.
        now = self.look(path)
        for known in filter(None, (record.coming, record.last)) if now and now.is_file else ():
            assert now
            if same(now, known, times=not self.journal.is_copy):
                # A map changes a file without changing its time, and perhaps between the digest's stretches.
                doubtful = record.busy == ANYHOW and now.size > contents.READ_WHOLE and self.backups.has(known, path)
                if not doubtful or backups.begins_with(self.backups.places[known.name], path):
                    return now._replace(name=known.name)
                with debug.suppress(OSError):
                    os.utime(path, ns=(time.time_ns(),) * 2)
                return look(path)
            elif (record.busy != ANYHOW or record.unseen) and extends(path, now, known):
                return now._replace(name=known.name)
        return now

    def is_childs(self, content: Content) -> bool:
        """Tell whether a file was last written while one of the script's own child processes ran."""
        return any(start <= content.modified <= end for start, end in self.journal.notes.get("children", ()))

    def _is_by_own_job(self, path: str, now: Content | None) -> bool:
        """Tell whether a child process or another rank made the change. Lines of two ranks cannot be told apart."""
        record = self.records[path]
        if now is None or record.unseen or self.is_childs(now):
            return True
        if record.appended and extends(path, now, record.last):
            return False
        if not any(path in rank.records and explains(rank.records[path], path, now) for rank in self.others.ranks()):
            return False
        self._keep_passing(path, now)
        return True

    def _keep_foreign(self, path: str, content: Content, builds_on: bool) -> None:
        if self.is_away:
            self.disturbed.add(path)
            self.keep(path, content, THEIRS)
        elif not builds_on:
            self._keep_passing(path, content)

    def _keep_passing(self, path: str, content: Content) -> None:
        """Keep another process's version of a file, if it is the first since the last mark. No later one is needed."""
        since = self.journal.marks[self.head].time if self.head in self.journal.marks else 0
        name = self.journal.shorten(path)
        if not any(kept.path == name and kept.time > since for kept in self.journal.kept.values()):
            self.keep(path, content, PASSING)

    def keep(self, path: str, content: Content, why: str, *, written_again: bool = False) -> None:
        """Have a backup made of these contents whenever they are about to go, although no mark needs them."""
        if content.is_file and not (why == PASSING and content.name in self.journal.kept):
            kept = Kept(self.journal.shorten(path), content, why, time.time_ns(), written_again)
            self.journal.put("kept", content.name, kept)
            self.needed.add(content.name)

    def index_kept(self) -> None:
        self._taken_back.clear()
        for name, kept in self.journal.kept.items():
            if kept.why in (REDONE, OWED) and not kept.written_again:
                self._taken_back.setdefault(self.journal.expand(kept.path), []).append(name)

    def will_write(self, handle: OpenFile, position: int | None, data: Any) -> None:
        """A file object is about to write, at the end if `position` is None. With no data it truncates."""
        path = str(handle.path)
        record = self.records.get(path)
        if record is None or record.last is None or record.busy == ANYHOW:
            return
        if position is not None and position < (record.limit or record.last.size):
            self.before(path, UPDATE)
            self._in_flight -= Counter([path])
        elif record.limit is not None:
            handle.counted &= handle.tell() == handle.offset and position in (None, record.limit)
            if handle.counted and data is not None:
                tail = None if record.tail is None else zlib.crc32(data, record.tail)
                self.journal.put("wrote", path, [record.limit + memoryview(data).nbytes, tail])
            elif not handle.counted:
                self.journal.change(path, limit=None)

    def closing(self, handle: OpenFile) -> None:
        if handle.path in self.records and (handle.tell() != handle.offset or not handle.counted):
            self.journal.change(str(handle.path), limit=None)
        if handle in self.handles:
            self.handles.remove(handle)
        self.release_raw(but=handle.descriptor, only=handle.path)
        if handle.path in self.records:
            self.settle(str(handle.path))

    def moved(self, source: str, target: str | None) -> None:
        """Whatever held one path open now holds another."""
        for handle in self.handles_of(source):
            handle.path = target
        for table in (self.raw, self.holders):
            if source in table and (held := table.pop(source)) is not None and target:
                table[target] = held  # type: ignore[assignment]

    def handles_of(self, path: str) -> list[OpenFile]:
        return [handle for handle in self.handles if handle.path == path and handle.is_open()]

    def hold(self, path: str, holder: Holder, companions: Collection[str] = ()) -> None:
        self.holders[path] = [*self.holders.get(path, ()), holder] if self.is_held(path) else [holder]
        del self.holders[path][1:-_MOST_HOLDERS]
        self.companions.update(dict.fromkeys(companions, path))
        for each in (path, *companions):
            self.raw.pop(each, None)
            if each in self.records:
                self.settle(each)

    def holder_of(self, path: str) -> Holder | None:
        return next((holder for holder in self.holders.get(path, ()) if holder.is_open()), None)

    def has_changed(self, path: str) -> bool:
        """Tell whether any holder may have changed a file since the last call. All are asked, which resets them."""
        holders = self.holders.get(path, [])
        answers = [not holder.is_open() or holder.has_changed() for holder in holders]
        holders[:] = [holder for holder in holders if holder.is_open()]
        return True in answers

    def is_held(self, path: str) -> bool:
        """Tell whether a holder has the file open. We never open such a file: closing it would drop their locks."""
        return bool(self.holders) and self.holder_of(self.companions.get(path, path)) is not None

    def release_holders(self, *, close: bool = False) -> None:
        for holder in (holder for each in self.holders.values() for holder in each if close and holder.is_open()):
            holder.close()
        for path in [path for path in self.holders if not self.is_held(path)]:
            del self.holders[path]
            for each in (path, *(each for each, main in self.companions.items() if main == path)):
                if each in self.records:
                    self.dirty.add(each)
                    self.settle(each)

    def release_raw(self, *, but: int | None = None, only: str | None = None) -> None:
        """Find out which files are no longer held by a descriptor."""
        paths = [path for path in self.raw if only in (None, path) and not self._in_flight[path]]
        held = {found for descriptor, found in writing_descriptors() if descriptor != but} if paths else ()
        for path in paths:
            self.dirty.add(path)
            if not ((status := status_of(path)) and inode(status) in held):
                del self.raw[path]

    def look_again(self) -> None:
        """Settle all that may have changed without a call."""
        self.dirty.update(handle.path for handle in self.handles if handle.path)
        self.handles[:] = [handle for handle in self.handles if handle.is_open()]
        self.release_holders()
        self.release_raw()
        for path in self.dirty & self.records.keys():
            self.settle(path)

    def is_unsettled(self, path: str) -> bool:
        """Tell whether the bytes on disk mean nothing without what a library or another thread has in memory."""
        return bool(self.raw.get(path) or self._in_flight[path] or any(each.opaque for each in self.handles_of(path)))

    def mark(self) -> int:
        """Record the files as they are. Only those that were written since the last mark are looked at."""
        self.look_again()
        changes = {}
        for path in (self.dirty | self.holders.keys()) & self.records.keys():
            content, record = self._for_mark(path), self.records[path]
            before = self.at_head.get(path, Change(record.origin, 0))
            if content != before.content or (self.has_ranks and record.changed > before.time):
                changes[path] = Change(content, record.changed)
                self.unsynced.update([path] if content and content.is_file else ())
        self._marked.update(changes)
        self.dirty = set(+self._in_flight)
        self.head = self.journal.add_mark(self.head, time.time_ns(), changes)
        self.at_head.update(changes)
        self.journal.note("children", None)
        return self.head

    def go_on_from(self, mark: int) -> None:
        """Note that the files have been rolled back to a mark. What could not be goes into the next one."""
        self.head, self.at_head, self.dirty = mark, self.journal.manifest(mark), set()
        self.touched.clear()
        ranks = self.others.ranks()
        for path, record in self.records.items():
            marked = self.at_head[path].content if path in self.at_head else record.origin
            is_common = any(path in rank.records for rank in ranks)  # Their marks may be the later ones.
            if record.last != marked and (not is_common or record.foreign >= mark):
                self.dirty.add(path)
            elif record.changed > (then := self.at_head[path].time if path in self.at_head else 0) and is_common:
                self.journal.change(path, changed=then)  # What was undone must not count as the latest change.

    def _for_mark(self, path: str) -> Content | None:
        """Return what the mark is to hold. What can change without a call gets its backup now."""
        record = self.records[path]
        if (holder := self.holder_of(path)) is not None:
            saved, is_small = UNKNOWN, (status := status_of(path)) and status.st_size <= MOST_TO_COPY
            is_safe = record.last and (record.last.name in self.backups.places or not is_small)
            if not self.has_changed(path) and is_safe:
                return record.last
            if is_small:
                name = contents.new_name(path)
                holder.save(place := self.backups.place_for(name))
                self.backups.places[name], saved = place, (look(place) or UNKNOWN)._replace(name=name)
                self.needed.add(name)
                self.unsynced.add(place)
            self.journal.change(path, last=saved, changed=time.time_ns(), in_steps=True)
            return saved
        if self.is_held(path):
            return None
        if self.is_unsettled(path):
            return UNKNOWN
        if record.last:
            self.needed.add(record.last.name)
            if record.busy == ANYHOW or (record.unseen and record.last.size <= _WORTH_MOVING):
                self.protect(path, UPDATE, durable=False)
        return record.last

    def collect(self, marks: Collection[int], recent: Collection[int] | None = None) -> None:
        """Delete what only forgotten marks need, and large files that none of the `recent` ones needs."""
        journal = self.journal
        journal.keep_marks({self.head, *marks})
        times = [journal.marks[mark].time if mark in journal.marks else None for mark in {self.head, *marks}]
        passed = [
            kept
            for kept in journal.kept.values()
            if kept.why == PASSING
            and not any(at is None or kept.content.modified - _RANKS_APART < at < kept.time for at in times)
        ]
        rivals = list(filter(is_unfinished, self.others.runs(self.began))) if passed else []
        for kept in passed:
            path = journal.expand(kept.path)
            if any(path in rival.records for rival in rivals) and kept.content.name in self.backups.places:
                self.keep(path, kept.content, THEIRS)
                continue
            journal.put("kept", kept.content.name, None)
            if (record := self.records.get(path)) and record.origin == kept.content and not record.appended:
                journal.change(path, origin=UNKNOWN)
        if not self.backups.places:
            return
        self.needed = journal.lasting_names()
        lasting = {record.origin.name for record in self.records.values() if record.origin}.union(journal.kept)
        for mark in {self.head, *(marks if recent is None else recent)} & journal.marks.keys():
            lasting.update(change.content.name for change in journal.manifest(mark).values() if change.content)
        for name, place in list(self.backups.places.items()):
            if name not in lasting and (name not in self.needed or os.path.getsize(place) > backups.LARGE):
                self.backups.drop(name)

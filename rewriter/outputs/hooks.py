"""The script's calls that change files or start processes, each announced to the tracker first."""

from __future__ import annotations

import contextlib
import errno
import glob
import io
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from rewriter import collector, debug
from rewriter.outputs import calls
from rewriter.outputs.contents import parents, status_of
from rewriter.outputs.discovery import COMMON, DECLARED, USED, Child, Discovery
from rewriter.outputs.handles import OpenFile
from rewriter.outputs.journal import ANYHOW
from rewriter.outputs.scope import Scope
from rewriter.outputs.tracker import APPEND, KEEP, REMOVE, REPLACE, UPDATE, Tracker
from rewriter.patching.patcher import Patcher

Call = Callable[..., Any]
Result = TypeVar("Result")

_READING = frozenset({"r", "rb", "rt", "br", "tr"})
_MOST_READS = 10_000


class Hooks:
    """The wrappers, and the lock under which they use the tracker. While there is no tracker they do nothing."""

    _installed: ClassVar[list[Hooks]] = []
    """Under `verify` there are two. The first hears what the second does to the files, but not the other way round."""

    def __init__(self, scope: Scope, on_failure: Callable[[Exception, str | None], None]) -> None:
        """`on_failure` gets our own error, and the path if the call would now destroy it. It may raise to stop that."""
        self.scope, self._on_failure = scope, on_failure
        self.tracker: Tracker | None = None
        self.discovery: Discovery | None = None
        self.on_new_site: Callable[[], None] = lambda: None
        self.standing: set[str] = set()
        """Folders that the run made and that could not be taken back. `mkdir` succeeds on each, once."""
        self.forgives_all = False
        """`mkdir` succeeds on every folder that exists, since no journal tells which the run made."""
        self.reads: dict[str, str] = {}
        """The files that were lately opened to read, by the last parts of their names."""
        self.read_in_set_up: dict[str, str] = {}
        self.lock, self._thread = threading.RLock(), threading.local()
        self._quiet_for = [self]
        self._descriptors: dict[int, str] = {}
        self._sites: set[str] = set()
        self._children: weakref.WeakKeyDictionary[Any, Child] = weakref.WeakKeyDictionary()

    def install(self, patcher: Patcher, on_import: Callable[[str, Callable[[ModuleType], None]], None]) -> None:
        self._quiet_for += Hooks._installed
        patcher.insert(Hooks._installed, self)
        patcher.on_undo(self.stop)
        calls.stand_in(patcher, io, "open", self._open)
        table: dict[str, Call] = {"open": self._os_open, "mkdir": self._mkdir, "symlink": self._symlink}
        table |= dict.fromkeys(("remove", "unlink", "rmdir"), self._remove)
        table |= dict.fromkeys(("rename", "replace"), self._rename) | dict.fromkeys(("chmod", "utime"), self._touch)
        table |= {"truncate": self._truncate, "link": self._link, "system": self._system}
        for name, call in table.items():
            calls.stand_in(patcher, os, name, call)

        def follow_children(subprocess: ModuleType) -> None:
            patcher.wrap(subprocess.Popen, "__init__", self._start)
            for name in ("wait", "poll"):
                patcher.wrap(subprocess.Popen, name, self._wait)

        on_import("subprocess", follow_children)

    def follow(self, tracker: Tracker | None) -> None:
        self.tracker, self.discovery = tracker, Discovery(tracker, self.scope) if tracker else None

    def stop(self) -> None:
        """Follow nothing from now on, not even the writes to files that are open already."""
        with self.lock:
            if self.tracker:
                self.tracker.journal.close()
            self.follow(None)

    def forked(self) -> None:
        self.lock = threading.RLock()  # Another thread may have held it.
        self.follow(None)

    def is_quiet(self) -> bool:
        """Tell whether this thread's calls go through unrecorded."""
        return self.tracker is None or any(getattr(each._thread, "busy", False) for each in self._quiet_for)

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Hold the lock, and let our own calls through.

        No garbage is collected meanwhile. A finalizer may need a library's lock, whose holder may be waiting for ours.
        """
        with self.lock:
            collector.pause()
            before, self._thread.busy = getattr(self._thread, "busy", False), True
            try:
                yield
            finally:
                self._thread.busy = before
                collector.resume()

    def attempt(self, work: Callable[[Tracker], Result], at_stake: str | None = None) -> Result | None:
        """Use the tracker, under the lock. An error goes to `on_failure`, and not into the script."""
        try:
            with self.own_work():
                return work(self.tracker) if self.tracker else None
        except Exception as error:
            self._on_failure(error, at_stake)
            return None

    @contextlib.contextmanager
    def changing(self, name: Any, how: str, verb: str = "open", folder: int | None = None) -> Iterator[str | None]:
        """Surround one change. Gives the real path if it is followed."""
        path = None if self.is_quiet() else resolve(name, folder, follow=verb == "open")
        site = path and self.attempt(lambda tracker: self._site(tracker, path, verb))
        if path is None or site is None:
            yield None
            return
        with self._announced([(path, how)], site):
            yield path

    @contextlib.contextmanager
    def _announced(self, changes: list[tuple[str, str]], site: str) -> Iterator[None]:
        def before(tracker: Tracker, path: str, how: str) -> None:
            is_new, name = path not in tracker.records, os.path.basename(path)
            read = self.reads.get(name) or self.read_in_set_up.get(name)
            if is_new and self.discovery and len(changes) < 3:
                self.discovery.use(
                    os.path.dirname(path), COMMON if site.endswith("mkdir") else USED if tracker.in_set_up else DECLARED
                )
            begun.append((path, how))
            tracker.before(path, how, site, was_read=read is not None and os.path.realpath(read) == path)
            if is_new and tracker.in_set_up and self.scope.is_cached(path):
                tracker.journal.change(path, cached=True)

        def after(tracker: Tracker) -> None:
            for path, how in begun:
                tracker.after(path, written=how in (REPLACE, REMOVE), failed=failed)

        begun, failed = list[tuple[str, str]](), True
        try:
            for path, how in changes:
                destroys = how in (UPDATE, REPLACE, REMOVE) and os.path.isfile(path)
                self.attempt(lambda tracker: before(tracker, path, how), path if destroys else None)  # noqa: B023
            yield
            failed = False
        finally:
            self.attempt(after)

    def _site(self, tracker: Tracker, path: str, verb: str) -> str | None:
        """Say from where the script changes a path, or return None if that is not followed."""
        status = status_of(path)
        if verb == "open" and status and (not stat.S_ISREG(status.st_mode) or self.scope.is_stream(path)):
            return None
        if path in tracker.touched and path in tracker.records:
            return tracker.touched[path]
        site = self.scope.site(path) if self.scope.admits(path) else None
        if site is None and path not in tracker.records:
            if debug.enabled:
                debug.log(f"{path} is not followed: it is ours, a library's own, or a download")
            return None
        site = f"{'set-up' if tracker.in_set_up else 'loop'} {site} {verb}"
        if site not in self._sites:
            self._sites.add(site)
            self.on_new_site()
        if self.standing:
            self.standing.difference_update(parents(path))
        return site

    @contextlib.contextmanager
    def library_call(self, name: Any, endings: tuple[str, ...], how: str, held: bool | None) -> Iterator[None]:
        """Surround a call that writes from C. `endings` are patterns to add to the name.

        `held` is None if the files are closed afterwards, and True if the library keeps part of them in memory.
        """
        stem = None if self.is_quiet() else resolve(name, None, follow=how != REMOVE)
        if stem is None or (site := self.attempt(lambda tracker: self._site(tracker, stem, "call"))) is None:
            yield
            return

        def matches() -> list[str]:
            found = [glob.glob(glob.escape(stem) + end) if "*" in end else [stem + end] for end in endings]
            paths = [path for each in found for path in each]
            return [each for path in paths for each in (_tree(path) if how in (REMOVE, REPLACE) else [path])]

        def after(tracker: Tracker) -> None:
            for path in matches():
                if path not in tracker.records:
                    tracker.enter(path, site, origin=None)
                    tracker.touched[path] = site
                if held is not None and not tracker.is_held(path) and not os.path.isdir(path):
                    tracker.raw[path] = held
                if path not in paths:
                    tracker.settle(path, written=True)
                    tracker.dirty.add(path)

        with self.own_work():
            paths = matches()
            missing = [each for each in parents(stem + endings[0]) if not os.path.lexists(each)]
        changes = [*((each, KEEP) for each in reversed(missing)), *((path, how) for path in paths)]
        with self._announced(changes, site):
            yield
            self.attempt(after)

    def _open(self, original: Call, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if type(mode) is not str or mode in _READING:
            if isinstance(file, (str, PurePath)):
                if len(self.reads) > _MOST_READS:
                    self.reads.clear()
                self.reads[str(file).rpartition(os.sep)[2]] = str(file)
            return original(file, mode, *args, **kwargs)
        if self.is_quiet():
            return original(file, mode, *args, **kwargs)
        if isinstance(file, int):
            return self.attach(original(file, mode, *args, **kwargs), self._path_of(file))
        how = APPEND if "a" in mode else REPLACE if "w" in mode else UPDATE if "b" in mode and "r" in mode else KEEP
        with self.changing(file, how) as path:
            nested, self._thread.opening = getattr(self._thread, "opening", None), path
            try:
                opened = original(file, mode, *args, **kwargs)
            finally:
                self._thread.opening = nested
            # `tempfile` names a folder, and opens a file of its own choosing in it.
            return self.attach(opened, path or self._path_of(opened.fileno()))

    def attach(self, file: Any, path: str | None, by_library: bool | None = None) -> Any:
        """Follow the writes of a file object."""

        def add(tracker: Tracker) -> None:
            assert path
            is_binary = "b" in file.mode
            opaque = is_binary and (self.scope.is_called_by_library() if by_library is None else by_library)
            handle = OpenFile(file, path, opaque, self._on_write, self._on_close)
            tracker.handles.append(handle)
            if not handle.heard or (is_binary and "+" in file.mode):  # It may be mapped.
                tracker.raw.setdefault(path, False)
            if by_library is not None:
                tracker.settle(path, ours=True)

        if path is not None:
            self.attempt(add)
        return file

    def _on_write(self, handle: OpenFile, position: int | None, data: Any) -> None:
        self.attempt(lambda tracker: tracker.will_write(handle, position, data), handle.path if position == 0 else None)

    def _on_close(self, handle: OpenFile) -> None:
        self.attempt(lambda tracker: tracker.closing(handle))

    def _path_of(self, descriptor: int) -> str | None:
        path = self._descriptors.pop(descriptor, None)
        with debug.suppress(OSError):
            if path and os.path.samestat(os.fstat(descriptor), os.lstat(path)):
                return path
        return None

    def _os_open(self, original: Call, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) or getattr(self._thread, "opening", None):
            return original(path, flags, mode, dir_fd=dir_fd)
        how = REPLACE if flags & os.O_TRUNC else APPEND if flags & os.O_APPEND else UPDATE
        with self.changing(path, KEEP if flags & os.O_EXCL else how, folder=dir_fd) as found:
            descriptor = original(path, flags, mode, dir_fd=dir_fd)
            if found and self.tracker:
                self._descriptors[descriptor] = found
                self.tracker.raw.setdefault(found, False)
        return descriptor

    def _truncate(self, original: Call, path: Any, length: int) -> Any:
        with self.changing(path, UPDATE):
            return original(path, length)

    def _touch(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        with self.changing(path, KEEP, folder=kwargs.get("dir_fd")) as found:
            original(path, *args, **kwargs)
            if found:
                self.attempt(lambda tracker: tracker.settle(found, ours=True))

    def _mkdir(self, original: Call, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        def declare(tracker: Tracker) -> bool:
            assert found and self.discovery
            stands = found in self.standing or self.forgives_all
            self.standing.discard(found)
            if (site := self._site(tracker, found, "mkdir")) is not None:
                self.discovery.use(found, DECLARED)
                tracker.touched.update({found: site} if stands else {})
            return stands

        found = None if self.is_quiet() else resolve(path, dir_fd, follow=False)
        if found and os.path.lexists(found):
            return None if os.path.isdir(found) and self.attempt(declare) else original(path, mode, dir_fd=dir_fd)
        with self.changing(path, KEEP, "mkdir", dir_fd):
            return original(path, mode, dir_fd=dir_fd)

    def _symlink(self, original: Call, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        with self.changing(dst, KEEP, "symlink", kwargs.get("dir_fd")):
            return original(src, dst, *args, **kwargs)

    def _link(self, original: Call, src: Any, dst: Any, **options: Any) -> Any:
        with (
            self.changing(dst, KEEP, "link", options.get("dst_dir_fd")) as found,
            self.changing(found and src, KEEP, "link", options.get("src_dir_fd")),  # It can now be changed as `dst`.
        ):
            return original(src, dst, **options)

    def _remove(self, original: Call, path: Any, *, dir_fd: int | None = None) -> Any:
        if (doomed := self._holding_runs(path, dir_fd)) is not None:
            self.standing.add(doomed)
            return
        with self.changing(path, REMOVE, "remove", dir_fd) as found:
            if found and self.discovery and self.tracker and self.tracker.in_set_up and not os.path.lexists(found):
                self.discovery.claimed.add(found)
            original(path, dir_fd=dir_fd)
            if found:
                self.attempt(lambda tracker: tracker.moved(found, None))

    def _holding_runs(self, name: Any, folder: int | None) -> str | None:
        """A set-up that empties the folder around `CKPT_DIR` must not take the checkpoints and backups with it."""
        path = (
            None
            if self.is_quiet() or not (self.tracker and self.tracker.in_set_up)
            else resolve(name, folder, follow=False)
        )
        return path if path and self.scope.holds_runs(path) and self.scope.site(path) else None

    def _rename(self, original: Call, src: Any, dst: Any, **folders: int | None) -> Any:
        def plan(tracker: Tracker) -> tuple[str, list[tuple[str, str]]] | None:
            old = resolve(src, folders.get("src_dir_fd"), follow=False)
            new = resolve(dst, folders.get("dst_dir_fd"), follow=False)
            if not (old and new and old != new and (status := status_of(old))):
                return None
            leaving, site = self._site(tracker, old, "rename"), self._site(tracker, new, "rename")
            if leaving is None and site is None:
                return None
            # A library's scratch file is not to come back. Anything else is the user's, wherever it lay.
            keeps_source = leaving is not None or (status.st_mtime_ns < tracker.began and self.scope.admits(old))
            pairs = [(path if keeps_source else "", new + path[len(old) :]) for path in _tree(old)]
            return site or leaving or "", [(one, other if self.scope.admits(new) else "") for one, other in pairs]

        def expect(tracker: Tracker) -> None:
            for source, target in moves:
                if target in tracker.records:
                    coming = tracker.records[source].last if source in tracker.records else None
                    tracker.journal.change(target, **{"coming": coming} if coming else {"busy": ANYHOW})

        def follow(tracker: Tracker) -> None:
            for source, target in moves:
                tracker.moved(target, None)
                tracker.moved(source, target or None)

        if self.tracker and self.tracker.is_away and (doomed := self._holding_runs(src, folders.get("src_dir_fd"))):
            self._on_failure(OSError(errno.EBUSY, "set-up moves the folder that holds it"), doomed)
        if self.is_quiet() or (planned := self.attempt(plan)) is None:
            return original(src, dst, **folders)
        site, moves = planned
        changes = [(target, REMOVE) for _, target in moves if target]
        changes += [(source, KEEP if target else REMOVE) for source, target in moves if source]
        with self._announced(changes, site):
            self.attempt(expect)
            original(src, dst, **folders)
            self.attempt(follow)

    def _starting(self, command: Any, folder: Any, streams: tuple[Any, ...] = ()) -> Child | None:
        def start(tracker: Tracker) -> Child | None:
            if self.discovery is None or self.scope.is_called_by_library():
                return None
            for stream in streams:
                with debug.suppress(AttributeError, OSError, ValueError):
                    self.discovery.lend(stream if isinstance(stream, int) else stream.fileno())
            parts = command if isinstance(command, (list, tuple)) else [command]
            words = [os.fsdecode(part) for part in parts if isinstance(part, (str, bytes, os.PathLike))]
            return self.discovery.starting(words, os.path.abspath(os.fsdecode(folder or ".")))

        return None if self.is_quiet() else self.attempt(start, "the files that a child process may change")

    def _ended(self, child: Child | None) -> None:
        if child is not None and (discovery := self.discovery):
            self.attempt(lambda _: discovery.ended(child))

    def _system(self, original: Call, command: Any) -> Any:
        child = self._starting(command, None)
        try:
            return original(command)
        finally:
            self._ended(child)

    def _start(self, original: Call, process: Any, args: Any, *rest: Any, **options: Any) -> None:
        child = self._starting(args, options.get("cwd"), (options.get("stdout"), options.get("stderr")))
        try:
            original(process, args, *rest, **options)
        except BaseException:
            self._ended(child)
            raise
        if child is not None:
            self._children[process] = child

    def start_process(self, original: Call, process: Any) -> None:
        child = self._starting((), None)
        original(process)
        if child is not None:
            self._children[process] = child

    def join_process(self, original: Call, process: Any, *args: Any, **kwargs: Any) -> None:
        original(process, *args, **kwargs)
        if process in self._children and process.exitcode is not None:
            self._ended(self._children.pop(process))

    def _wait(self, original: Call, process: Any, *args: Any, **kwargs: Any) -> Any:
        status = original(process, *args, **kwargs)
        if status is not None:
            self._ended(self._children.pop(process, None))
        return status


def _tree(top: str) -> list[str]:
    """Return a path and all that lies under it, folders first."""
    found = [top]
    for folder, folders, files in () if os.path.islink(top) else os.walk(top):
        found += (os.path.join(folder, name) for name in folders + files)
    return found


def resolve(name: Any, folder: int | None, *, follow: bool) -> str | None:
    """Return a real path, or None for a value that the script's own call will refuse or that is no local path."""
    try:
        path = os.fsdecode(name)
        if "://" in path or not path:
            return None
        if folder is not None:
            path = os.path.join(_folder_of(folder), path)
        home, last = os.path.split(path.rstrip(os.sep))
        if follow or last in ("", ".", ".."):
            path = os.path.realpath(path)
        else:
            path = os.path.join(os.path.realpath(home), last)
        status_of(path)
    except (TypeError, ValueError, OSError):
        debug.swallowed()
        return None
    return path


def _folder_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")

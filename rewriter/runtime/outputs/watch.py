"""The script's calls that change files, each entered in the journal first."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rewriter.runtime.outputs import aliases, calls
from rewriter.runtime.outputs.ghosts import Ghosts
from rewriter.runtime.outputs.handles import OpenFile
from rewriter.runtime.outputs.journal import Journal, status_of
from rewriter.runtime.outputs.ledger import FOLDER, SYMLINK
from rewriter.runtime.outputs.others import DELETED
from rewriter.runtime.outputs.scope import Scope

if TYPE_CHECKING:
    from rewriter.runtime.process import Process

Prepare = Callable[[Journal, str], None]
Call = Callable[..., Any]
_MOST_IN_A_MOVED_FOLDER = 2000


class Watch:
    def __init__(self, process: Process, on_new_site: Callable[[], None] = lambda: None) -> None:
        self.process, self.scope = process, Scope(process)
        self.journal: Journal | None = None
        self.lock = threading.RLock()
        self.ghosts = Ghosts(self.is_own_work)
        self.failure: Exception | None = None
        self.stage = "set-up"
        self.mapped: set[str] = set()
        """Files opened to read and write, as for a memory map, whose contents the checkpoint holds as an array."""
        self._thread = threading.local()
        self.began = time.time()
        self._descriptors: dict[int, str] = {}
        self._on_new_site, self._sites = on_new_site, set[str]()

    def install(self) -> None:
        patcher = self.process.patcher
        calls.stand_in_for_open(patcher, self._open)
        table: dict[str, Call] = {"open": self._os_open, "mkdir": self._mkdir, "symlink": self._symlink}
        table |= dict.fromkeys(("remove", "unlink", "rmdir"), self._remove)
        table |= {"rename": self._rename, "replace": self._rename, "truncate": self._truncate}
        for name, call in table.items():
            calls.stand_in(patcher, name, call)
        patcher.wrap(shutil, "rmtree", self._rmtree)
        self.process.kinds.register_plain(calls.StandIn)

    def is_own_work(self) -> bool:
        return getattr(self._thread, "busy", False)

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Hold the lock, and let our own calls through."""
        with self.lock:
            before, self._thread.busy = self.is_own_work(), True
            try:
                yield
            finally:
                self._thread.busy = before

    def attempt(self, work: Callable[[Journal], Any]) -> Any:
        """A failure of ours ends the journal, never the script's call. It is reported at the next link."""
        if self.journal is None:
            return None
        try:
            with self.own_work():
                return work(self.journal) if self.journal else None
        except Exception as error:
            self.journal, self.failure = None, error
            return None

    @contextlib.contextmanager
    def changing(self, name: Any, verb: str, prepare: Prepare, **how: Any) -> Iterator[str | None]:
        """Surround one change. Gives the file's real path if the journal follows it."""

        def before(journal: Journal) -> str | None:
            path = self._follow(journal, name, verb, **how)
            if path is not None:
                prepare(journal, path)
            return path

        path = None if self.journal is None or self.is_own_work() else self.attempt(before)
        if path is None:
            yield None
            return
        failed = True
        try:
            yield path
            failed = False
        finally:
            self.attempt(lambda journal: journal.done(path, failed=failed))

    def _follow(
        self, journal: Journal, name: Any, verb: str, folder: int | None = None, doomed: bool = False
    ) -> str | None:
        path = _resolve(name, folder, follow=verb == "open")
        if path is None:
            return None
        if (
            verb == "open"
            and (status := status_of(path))
            and not (stat.S_ISREG(status.st_mode) and os.access(path, os.W_OK))
        ):
            return None
        if path not in journal.touched:
            known = path in journal.entries
            site = self.scope.site() if known or self.scope.admits(path, folder=verb == "mkdir") else None
            if site is None and not known:
                if verb == "mkdir" and _is_scratch():
                    self.scope.excluded.append(path)
                return None
            journal.touched[path] = site = f"{self.stage} {site} {verb}"
            if "wrapped" not in journal.ledger.notes and (self.stage == "loop" or self.scope.has_wrapped_loops()):
                journal.ledger.note("wrapped", True)
            if site not in self._sites:
                self._sites.add(site)
                self._on_new_site()
            if not known:
                # What another rank or a C library wrote in this run, and is now deleted, was not there before it.
                unseen = doomed and (status := status_of(path)) is not None and status.st_mtime >= self.began
                journal.enter(path, site, existed=not unseen)
                if unseen and self.process.ranks > 1:
                    journal.ledger.note(DELETED + journal.ledger.shorten(path), True)
        self.ghosts.claim(os.path.dirname(path))
        return path

    def _open(self, original: Call, file: Any, mode: str, *args: Any, **kwargs: Any) -> Any:
        if self.journal is None or self.is_own_work():
            return original(file, mode, *args, **kwargs)
        if isinstance(file, int):
            return self.attach(original(file, mode, *args, **kwargs), self._path_of(file), mode)

        def prepare(journal: Journal, path: str) -> None:
            if "a" in mode:
                journal.will_append(path)
            elif "w" in mode or ("x" in mode and not os.path.lexists(path)):
                journal.will_replace(path, counted="b" not in mode)

        with self.changing(file, "open", prepare) as path:
            nested, self._thread.opening = getattr(self._thread, "opening", None), path
            try:
                opened = original(file, mode, *args, **kwargs)
            finally:
                self._thread.opening = nested
        # `tempfile` names a folder, and opens a file of its own choosing in it.
        return self.attach(opened, path or self._path_of(opened.fileno()), mode)

    def attach(self, file: Any, path: str | None, mode: str) -> Any:
        """Follow the writes of a file object."""

        def add(journal: Journal) -> None:
            assert path
            opaque = "b" in mode and self.scope.is_opened_by_library()
            journal.handles.append(OpenFile(file, path, opaque, self._on_write, self._on_close))
            if "+" in mode:
                journal.maybe_held.add(path)
                self.mapped.add(path)

        if path is not None:
            self.attempt(add)
        return file

    def _on_write(self, handle: OpenFile, position: int | None, length: int) -> None:
        self.attempt(lambda journal: journal.will_write(handle, position, length))

    def _on_close(self, handle: OpenFile) -> None:
        self.attempt(lambda journal: journal.closing(handle))

    def _path_of(self, descriptor: int) -> str | None:
        path = self._descriptors.pop(descriptor, None)
        with contextlib.suppress(OSError):
            if path and os.path.samestat(os.fstat(descriptor), os.lstat(path)):
                return path
        return None

    def _os_open(self, original: Call, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        if not flags & (os.O_WRONLY | os.O_RDWR) or getattr(self._thread, "opening", None):
            return original(path, flags, mode, dir_fd=dir_fd)

        def prepare(journal: Journal, found: str) -> None:
            exists = os.path.lexists(found)
            if exists and flags & os.O_EXCL:
                return
            if flags & os.O_TRUNC or (not exists and not flags & os.O_APPEND):
                journal.will_replace(found)
            elif flags & os.O_APPEND:
                journal.will_append(found)
            journal.maybe_held.add(found)

        with self.changing(path, "open", prepare, folder=dir_fd) as found:
            descriptor = original(path, flags, mode, dir_fd=dir_fd)
        if found:
            self._descriptors[descriptor] = found
        return descriptor

    def _truncate(self, original: Call, path: Any, length: int) -> Any:
        with self.changing(path, "open", Journal.will_update):
            return original(path, length)

    def _mkdir(self, original: Call, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        if self.ghosts.folders and not self.is_own_work():
            with self.own_work():
                found = _resolve(path, dir_fd, follow=False)
                if found and self.ghosts.claim(found) and os.path.isdir(found):
                    self.attempt(lambda journal: self._follow(journal, found, "mkdir"))
                    return None
        if dir_fd is None and isinstance(path, (str, os.PathLike)) and os.path.lexists(path):
            return original(path, mode)
        with self.changing(path, "mkdir", lambda journal, found: journal.will_become(found, FOLDER), folder=dir_fd):
            return original(path, mode, dir_fd=dir_fd)

    def _symlink(self, original: Call, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        def prepare(journal: Journal, path: str) -> None:
            if not os.path.lexists(path):
                journal.will_become(path, SYMLINK + os.fsdecode(src))

        with self.changing(dst, "symlink", prepare, folder=kwargs.get("dir_fd")):
            return original(src, dst, *args, **kwargs)

    def _remove(self, original: Call, path: Any, *, dir_fd: int | None = None) -> Any:
        def prepare(journal: Journal, found: str) -> None:
            journal.will_become(found, None)

        with self.changing(path, "remove", prepare, folder=dir_fd, doomed=True) as found:
            original(path, dir_fd=dir_fd)
        if found:
            self.attempt(lambda journal: journal.did_move(found, None))

    def _rmtree(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        """`TemporaryDirectory` holds its folder's new name, which is now our link to the first one."""
        name = None if self.is_own_work() else _resolve(path, kwargs.get("dir_fd"), follow=False)
        first = name and os.path.islink(name) and self.attempt(lambda journal: aliases.first_of(journal, name))
        return original(first or path, *args, **kwargs)

    def _rename(self, original: Call, src: Any, dst: Any, **folders: int | None) -> Any:
        def before(journal: Journal) -> list[tuple[str | None, str | None]]:
            old = _resolve(src, folders.get("src_dir_fd"), follow=False)
            new = _resolve(dst, folders.get("dst_dir_fd"), follow=False)
            moves = []
            for rest in _contents(old) if old and new and old != new and os.path.lexists(old) else ():
                source = self._follow(journal, f"{old}{rest}", "rename", doomed=True)
                target = self._follow(journal, f"{new}{rest}", "rename")
                if target and not source and os.lstat(f"{old}{rest}").st_mtime < self.began:
                    source = f"{old}{rest}"  # It is the user's, wherever it lay, and must be there again for set-up.
                    journal.enter(source, journal.touched[target])
                    journal.touched[source] = journal.touched[target]
                if source:
                    journal.will_move(source, target)
                elif target:
                    journal.will_become(target, (cut := journal.adopt(f"{old}{rest}")) and cut.version)
                moves.append((source, target))
            return moves

        def after(journal: Journal, failed: bool) -> None:
            for source, target in moves:
                for path in filter(None, (target, source)):
                    journal.done(path, moved=path == source and target is not None, failed=failed)
                if target and not failed:
                    journal.did_move(target, None)
                if source and not failed:
                    journal.did_move(source, target)

        moves = (None if self.is_own_work() else self.attempt(before)) or []
        try:
            original(src, dst, **folders)
        except BaseException:
            if moves:
                self.attempt(lambda journal: after(journal, True))
            raise
        if moves:
            self.attempt(lambda journal: after(journal, False))


def _is_scratch() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("rewriter.", "contextlib")):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "mkdtemp"


def _contents(path: str) -> list[str]:
    """Return the endings of the paths that move with this one."""
    found = [""]
    for folder, folders, files in () if os.path.islink(path) else os.walk(path):
        found += (os.path.join(folder, name)[len(path) :] for name in folders + files)
        if len(found) > _MOST_IN_A_MOVED_FOLDER:
            return []
    return found


def _resolve(name: Any, folder: int | None, *, follow: bool) -> str | None:
    try:
        path = os.fsdecode(name)
        if folder is not None:
            path = os.path.join(_folder_of(folder), path)
        home, last = os.path.split(path.rstrip(os.sep))
        if follow or last in ("", ".", ".."):
            path = os.path.realpath(path)
        else:
            path = os.path.join(os.path.realpath(home), last)
        status_of(path)
    except (TypeError, ValueError, OSError):
        return None  # The script's own call is about to say what is wrong with it.
    return path


def _folder_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")

"""Who else writes the run's files: the other ranks, other runs, and any process that holds one open."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.outputs.contents import status_of
from rewriter.outputs.journal import JOURNAL, LOG, Journal
from rewriter.store import disk, locks, open_run

CHECKOUTS = "checkouts"
"""A journal's note of the latest copies of the project that its rank ran in: host, root, and the script's times."""
_CHILDREN = "children"


def journal_folders(run: Path) -> list[Path]:
    """Return the folder of each rank's journal, in the order of the ranks."""
    folders = [folder for folder in (run / JOURNAL).glob("rank*") if folder.name[4:].isdigit()]
    return sorted(folders, key=lambda folder: int(folder.name[4:]))


def is_live(journal: Journal) -> bool:
    return locks.is_held(journal.run, journal.rank)


def is_unfinished(journal: Journal) -> bool:
    return _run_record(journal).get("state") != "finished"


def arguments(journal: Journal) -> list[object]:
    return [_run_record(journal).get(key) for key in ("args", "name", "array_index")]


def _run_record(journal: Journal) -> dict[str, object]:
    with debug.suppress(DetrainError):
        return open_run(journal.run).record
    return {}


def is_of_this_project(journal: Journal) -> bool:
    """Tell whether a journal is about our files. Several projects may share one `CKPT_DIR` that lies in none."""
    return journal.notes.get("root") == journal.root or os.path.realpath(journal.folder).startswith(journal.root)


def are_apart(notes: dict[str, Any], other: dict[str, Any]) -> bool:
    """Tell from their journals' notes whether two ranks each have a project folder of their own.

    Then one path in the project names two files. On a shared disk the script has the same times for every host.
    """
    ours, theirs = notes.get(CHECKOUTS), other.get(CHECKOUTS)
    if not (ours and theirs) or ours[-1][:2] == theirs[-1][:2]:
        return False
    return not any(one[2:] == another[2:] for one in ours for another in theirs)


def is_trusted(file: Path) -> bool:
    """Tell whether only this user can have written a journal or an index, which names files that we move."""
    status = status_of(str(file))
    return not (status and hasattr(os, "getuid")) or (status.st_uid == os.getuid() and not status.st_mode & 0o002)


class Others:
    """Reads other journals, and reads them again when they have changed. One that is damaged tells nothing."""

    def __init__(self, own: Journal) -> None:
        self._own = own
        self._read: dict[Path, tuple[tuple[int, int], Journal]] = {}

    def ranks(self) -> list[Journal]:
        """Return the other ranks' journals, without the files in a project folder that is not ours."""
        found = self._journals(folder for folder in journal_folders(self._own.run) if folder != self._own.folder)
        for journal in (journal for journal in found if are_apart(self._own.notes, journal.notes)):
            for table in (journal.records, journal.found):
                for path in [path for path in table if path.startswith(journal.root)]:
                    del table[path]
        return found

    def runs(self, since: int = 0) -> list[Journal]:
        """Return the journals of the other runs that have written a file since then."""
        runs = [self._own.run.with_name(name) for name in sorted(_listing(str(self._own.run.parent)))]
        folders = (folder for run in runs if run != self._own.run for folder in journal_folders(run))
        return list(filter(is_of_this_project, self._journals(folders, since)))

    def _journals(self, folders: Iterable[Path], since: int = 0) -> list[Journal]:
        found = []
        for folder in folders:
            with debug.suppress(FileNotFoundError, NotADirectoryError, PermissionError, DetrainError):
                status = (folder / LOG).stat()
                if status.st_mtime_ns >= since:
                    stamp = (status.st_mtime_ns, status.st_size)
                    if folder not in self._read or self._read[folder][0] != stamp:
                        self._read[folder] = (stamp, Journal(folder, Path(self._own.root)))
                    found.append(self._read[folder][1])
        return found

    def open_elsewhere(self, paths: Collection[str], *, but_appenders: bool = False) -> set[str]:
        """Return those of `paths` that the shell or another job holds open to write. Only Linux tells."""
        found, ours = set[str](), set[str]()
        for folder in journal_folders(self._own.run):
            with debug.suppress(OSError):
                ours.update((folder / _CHILDREN).read_bytes().decode().split())
        for process in filter(str.isdigit, _listing("/proc")):
            for descriptor in (
                ("1", "2")
                if process == str(os.getpid())
                else ()
                if process in ours
                else _listing(f"/proc/{process}/fd")
            ):
                link = f"/proc/{process}/fd/{descriptor}"
                with debug.suppress(OSError):
                    # In another mount namespace, such as a replay's, the same path may name another file.
                    path = os.readlink(link)
                    if path in paths and os.lstat(link).st_mode & 0o200 and os.path.samefile(link, path):
                        flags = Path(f"/proc/{process}/fdinfo/{descriptor}").read_bytes().split()[3]
                        found.update(() if but_appenders and int(flags, 8) & os.O_APPEND else [path])
        return found


def note_child(folder: Path) -> None:
    """Note this process as the run's own, so that a rank or a worker that outlives a kill is taken for no other job."""
    with debug.suppress(OSError):
        disk.make_folder(folder)
        descriptor = os.open(folder / _CHILDREN, os.O_WRONLY | os.O_CREAT | os.O_APPEND, disk.FILE_MODE)
        try:
            os.write(descriptor, b"%d\n" % os.getpid())
        finally:
            os.close(descriptor)


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        debug.swallowed()
        return []

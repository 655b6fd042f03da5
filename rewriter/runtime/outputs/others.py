"""Who else writes the run's files: other runs, the other ranks, and any process that holds one open."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from rewriter.errors import DetrainError
from rewriter.runtime.outputs.ledger import Ledger, is_file
from rewriter.store import disk, locks

JOURNAL = "journal"
DELETED = "deleted "
"""Begins the name of a note that this rank has deleted a file which it had not written."""
_CHILDREN = "children"
_PATIENCE_SECONDS = 60.0


def journal_folder(run: Path, rank: int) -> Path:
    return run / JOURNAL / f"rank{rank}"


def journals(runs: Path) -> Iterator[tuple[Path, int]]:
    """List every run's folder that has a journal, with the rank."""
    for folder in runs.glob(f"*/{JOURNAL}/rank*"):
        if folder.name[4:].isdigit():
            yield folder.parent.parent, int(folder.name[4:])


def note_child(folder: Path) -> None:
    """A forked worker inherits the open files and may outlive a kill. It must not be taken for another writer."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder / _CHILDREN, os.O_WRONLY | os.O_CREAT | os.O_APPEND, disk.FILE_MODE)
        try:
            os.write(descriptor, b"%d\n" % os.getpid())
        finally:
            os.close(descriptor)


def also_written(paths: Collection[str], own: Path, root: Path) -> set[str]:
    """Return those of `paths` that another rank or a live run has in its journal, or that a process holds to write."""
    found = _held_open(paths, own)
    own_run = own.parent.parent
    for run, rank in journals(own_run.parent):
        if journal_folder(run, rank) != own and (run == own_run or locks.is_held(run, rank)):
            with contextlib.suppress(DetrainError, OSError):
                theirs = Ledger(journal_folder(run, rank), root).entries
                found.update(path for path, entry in theirs.items() if entry.shared or is_file(entry.now))
    return found.intersection(paths)


def deleted_by_ranks(own: Path, root: Path) -> set[str]:
    found: set[str] = set()
    for ledger in _ledgers(own.parent, root):
        found.update(ledger.expand(name[len(DELETED) :]) for name in ledger.notes if name.startswith(DELETED))
    return found


def written_by(run: Path, root: Path) -> set[str]:
    """Return the paths in any rank's journal, relative to the project where they lie in it."""
    return {ledger.shorten(path) for ledger in _ledgers(run / JOURNAL, root) for path in ledger.entries}


def _ledgers(home: Path, root: Path) -> Iterator[Ledger]:
    """Read each rank's ledger, passing over those that cannot be read."""
    for folder in home.glob("rank*/"):
        with contextlib.suppress(DetrainError, OSError):
            yield Ledger(folder, root)


def wait_for_ranks(run: Path, rank: int, ranks: int) -> bool:
    """No rank's set-up may start before every rank has set its files aside. A held lock says that one has."""
    with contextlib.suppress(OSError):
        disk.make_folder(run / JOURNAL)
    locks.acquire(run / JOURNAL, rank)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    waiting = [other for other in range(ranks) if other != rank and journal_folder(run, other).is_dir()]
    while waiting := [other for other in waiting if not locks.is_held(run / JOURNAL, other)]:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _held_open(paths: Collection[str], own: Path) -> set[str]:
    """Only Linux tells, and only of this machine."""
    found: set[str] = set()
    ours = {str(os.getpid())}
    with contextlib.suppress(OSError):
        ours.update((own / _CHILDREN).read_text().split())
    for process in filter(str.isdigit, _listing("/proc")):
        for descriptor in () if process in ours else _listing(f"/proc/{process}/fd"):
            link = f"/proc/{process}/fd/{descriptor}"
            with contextlib.suppress(OSError):
                if (path := os.readlink(link)) in paths and os.lstat(link).st_mode & 0o200:
                    found.add(path)
    return found


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []

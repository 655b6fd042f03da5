"""Freeing the space of a run that is not running, at a person's request."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rewriter import debug
from rewriter.store import disk, locks, names, retention
from rewriter.store.manifests import Group, Survey, survey
from rewriter.store.names import JOURNAL
from rewriter.store.names import USERS_FOLDERS as USERS_FOLDERS
from rewriter.store.problems import Damaged, Unreadable
from rewriter.store.run import Checkpoint, Run

_RECORDS = ("sources", "events.jsonl", "readings", "checks", "outputs")
_LEFTOVER = re.compile(r"(run\.json|run\.spare\.json|journal)\.[0-9a-f]{12}\.tmp|rank\d+\.spool\.tmp")


@dataclass
class Pruned:
    """What went from one run, or would have."""

    run: Run
    freed: int = 0
    checkpoints: list[int] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)
    journal: bool = False
    spared: int = 0
    """How many files the journal was kept for."""
    users_folders: list[str] = field(default_factory=list)
    whole: bool = False
    left: list[str] = field(default_factory=list)
    uploads: int = 0
    """How many abandoned uploads there were in the bucket."""
    skipped: str | None = None


def prune(
    run: Run,
    *,
    keep: int,
    folders: Collection[str] = (),
    annexes: Collection[Path] = (),
    spared: Collection[Path] = (),
    then: Callable[[Path], object] = lambda run_folder: None,
    dry_run: bool = False,
) -> Pruned:
    """Keep the newest `keep` checkpoints that are sound, or with 0 remove the run.

    `folders` are of USERS_FOLDERS. `annexes` are the journal's folders outside the run's, which go when it does.
    While it holds `spared` files, the journal stays, and only its other backups go.
    `then` removes what only the checkpoints that went had needed.
    """
    result = Pruned(run)
    run.check_format()
    with _claim(run, really=not dry_run) as claimed:
        if not claimed:
            result.skipped = "it is running"
            return result
        found = survey(run.folder / names.FOLDER)
        if mirror := run.mirror:
            result.uploads, result.freed = mirror.clear_abandoned(really=not dry_run)
        try:
            kept = _sound(run, found, keep)
        except Unreadable as error:
            result.skipped = str(error)
            return result
        if keep and not kept and (found.aside or found.complete or any(group.problem for group in found.groups)):
            result.skipped = "none of its checkpoints is usable, so its files are kept"
            return result
        doomed = retention.surplus(found, kept, idle=True)
        result.kept = [group.number for group in kept]
        result.checkpoints = sorted({entry.number for entry in doomed if entry.kind in ("json", "aside")})
        result.users_folders = [name for name in folders if os.path.lexists(run.folder / name)]
        others = [*filter(_LEFTOVER.fullmatch, os.listdir(run.folder)), *result.users_folders]
        # An unfinished run needs its journal to put the script's files back when it resumes.
        if not keep or run.record.get("state") == "finished":
            result.journal, result.spared = os.path.lexists(run.folder / JOURNAL) and not spared, len(spared)
            if spared:
                backups = {path for home in (*run.folder.glob(f"{JOURNAL}/*/aside"), *annexes) for path in _files(home)}
                others += sorted(map(os.path.abspath, backups.difference(spared)))
            else:
                others += [*map(os.path.abspath, annexes), JOURNAL]
        if not keep:
            others += _RECORDS
            result.left = _what_stays(run, [*others, JOURNAL])
            # The record stays with logs, models and backups, so that they can still be found and pruned.
            result.whole = not (spared or set(result.left) & set(USERS_FOLDERS))
        if result.whole:
            others += [path.name for path in reversed(run.record_files())]
        result.freed += sum(disk.size_of(found.folder / entry.name) for entry in doomed)
        result.freed += sum(size_on_disk(run.folder / name) for name in others)
        if not dry_run:
            run.remove(found, doomed)
            then(run.folder)
            _remove_others(run, others, whole=result.whole)
    return result


def size_on_disk(path: Path) -> int:
    return sum(map(disk.size_of, _files(path)))


@contextlib.contextmanager
def _claim(run: Run, *, really: bool) -> Iterator[bool]:
    """Hold every rank's lock, so that the run cannot be resumed while its files go."""
    if run.is_live():
        yield False
        return
    try:
        yield not really or all(run.acquire(rank) for rank in {0, *locks.ranks_seen(run.folder)})
    finally:
        run.release()


def _sound(run: Run, found: Survey, count: int) -> list[Group]:
    """Read before deleting: the older checkpoints are all that there is to fall back on if the newest is damaged."""
    sound: list[Group] = []
    for group in found.complete:
        if len(sound) == count:
            break
        try:
            if run.mirror is None:
                Checkpoint(run, group).load()
            elif not run.mirror.is_intact(group):  # Reading would download it all, and an object is whole or absent.
                continue
            sound.append(group)
        except Unreadable:  # A read that fails now may not fail later.
            raise
        except Damaged:
            debug.swallowed()
            continue
    return sound


def _what_stays(run: Run, going: list[str]) -> list[str]:
    ours = {*going, names.FOLDER, *(path.name for path in run.record_files())}
    left = [name for name in os.listdir(run.folder) if name not in ours and not locks.LOCK_NAME.fullmatch(name)]
    with debug.suppress(FileNotFoundError):
        left += [f"{names.FOLDER}/{name}" for name in os.listdir(run.folder / names.FOLDER) if not names.parse(name)]
    return sorted(left)


def _remove_others(run: Run, others: list[str], *, whole: bool) -> None:
    for name in others:
        path = run.folder / name
        if path.is_symlink() or not path.is_dir():
            disk.remove(path)
            continue
        if name == JOURNAL:  # Half a journal must never be taken for a whole one.
            path = path.rename(path.with_name(f"{JOURNAL}.{disk.token()}.tmp"))
        shutil.rmtree(path)
    if whole:
        run.release()  # With its record gone nobody will look for it, and Windows cannot delete an open file.
        for rank in locks.ranks_seen(run.folder):
            disk.remove(locks.path(run.folder, rank))
        for folder in (run.folder / names.FOLDER, run.folder):
            with debug.suppress(OSError):  # It holds somebody else's files.
                folder.rmdir()


def _files(path: Path) -> Iterator[Path]:
    if path.is_symlink() or path.is_file():
        yield path
        return
    for folder, _, files in os.walk(path):
        yield from (Path(folder, name) for name in files)

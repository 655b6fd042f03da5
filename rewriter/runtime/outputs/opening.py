"""Opening a run's journal, and dealing with those of other runs at the start of a process."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from rewriter.errors import DetrainError
from rewriter.runtime.outputs import aliases, others
from rewriter.runtime.outputs.journal import Journal
from rewriter.runtime.outputs.ledger import LOG
from rewriter.runtime.outputs.rewind import AWAY, Rewind
from rewriter.runtime.outputs.vault import LARGE
from rewriter.store import Checkpoint, Run, disk, locks

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def open_journal(process: Process, run: Run, checkpoint: Checkpoint | None) -> Journal:
    folder, runs = others.journal_folder(run.folder, process.rank), run.folder.parent
    for stranded in () if process.rank else return_stranded(runs, run.folder, process.root):
        process.say(f"put back the files that {stranded} had set aside")
    if checkpoint and checkpoint.run.folder != run.folder and checkpoint.run.folder.parent == runs:
        inherit(others.journal_folder(checkpoint.run.folder, process.rank), folder)
    if (folder / LOG).exists() and not is_trusted(folder):
        raise DetrainError(f"{folder / LOG} is another user's, or anyone may write it")
    return Journal(folder, process.root)


def is_trusted(folder: Path) -> bool:
    """A journal names files to move, so it must be this user's alone."""
    status = (folder / LOG).stat()
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o002)


def return_stranded(runs: Path, own: Path, root: Path) -> list[Path]:
    """Put back the files of runs that were killed while they were resuming, and that may never be resumed again."""
    returned = []
    for run, rank in others.journals(runs):
        folder = others.journal_folder(run, rank)
        if run == own or not (folder / AWAY).exists() or not is_trusted(folder):
            continue
        if not locks.acquire(run, rank):
            continue
        try:
            with (
                contextlib.suppress(OSError, DetrainError),
                contextlib.closing((journal := Journal(folder, root)).ledger),
            ):
                rewind = Rewind(journal, root)
                if rewind.is_away and journal.ledger.notes.get("root") == os.path.join(os.path.realpath(root), ""):
                    aliases.unlink(journal)
                    rewind.begin()
                    rewind.move_to(rewind.found())
                    rewind.finish()
                    returned.append(run)
        finally:
            locks.release(run, rank)
    return returned


def inherit(source: Path, folder: Path) -> None:
    """A run that branches off an older checkpoint starts with a copy of that run's journal."""

    def copy(old: str, new: str) -> None:
        with contextlib.suppress(OSError):
            if os.path.getsize(old) > LARGE and os.path.basename(old) != LOG:
                return os.link(old, new)
        shutil.copy2(old, new)

    if (source / LOG).exists() and is_trusted(source) and not folder.exists():
        partial = folder.with_name(f"{disk.token()}.tmp")
        shutil.copytree(source, partial, copy_function=copy)
        partial.rename(folder)

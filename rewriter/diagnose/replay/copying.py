"""A copy of a run with one checkpoint in it, for a replay that cannot use the run where it lies."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from rewriter import debug
from rewriter.outputs import copies
from rewriter.outputs.journal import JOURNAL, journal_folder, write_log
from rewriter.store import Checkpoint, Damaged, Run, disk, names

_SMALL_PARTS = ("checks", "readings")


def fetch_records(run: Run) -> None:
    """If the run is in a bucket, download its digests and clock readings."""
    if mirror := run.mirror:
        mirror.describe()
        small = {path: entry for path, entry in mirror.index.files.items() if path.startswith(_SMALL_PARTS)}
        mirror.bucket.patiently(lambda: mirror.folder.fetch(small))


def copy_run(run: Run, checkpoint: Checkpoint | None, home: Path, local: Path) -> None:
    """Copy into `home`, which stands for `CKPT_DIR`. `local` is the folder in which this machine has run it.

    From a bucket, the checkpoint must have been loaded, which downloads it.
    """
    target = home / names.RUNS / run.folder.name
    disk.make_folder(target / names.FOLDER)
    indexes = _indexes(run, checkpoint)
    files = [*run.record_files(), *(checkpoint.files() if checkpoint else ())]
    for index in indexes.values():
        pieces = {piece.checksum for copy in index.copies.values() for piece in copy.pieces}
        files += [index.file, *map(index.file.with_name, pieces)]
    if mirror := run.mirror:
        wanted = {file.relative_to(run.folder).as_posix() for file in files}
        stored = mirror.index.files.items()
        rest = {path: entry for path, entry in stored if path.startswith(copies.FOLDER) and path in wanted}
        mirror.bucket.patiently(lambda: mirror.folder.fetch(rest))
    for file in files:
        disk.make_folder((place := target / file.relative_to(run.folder)).parent)
        with debug.suppress(FileNotFoundError):  # The script's process tells of damage.
            (shutil.copy if file.suffix == ".json" else _link)(file, place)
    for folder in (*(run.folder / name for name in _SMALL_PARTS), local / JOURNAL):
        with debug.suppress(FileNotFoundError, shutil.Error):  # A live run may be deleting its backups.
            shutil.copytree(folder, target / folder.name, symlinks=True)
    if checkpoint is None and not (target / JOURNAL).exists():  # Set-up must not find what the run has written.
        for rank, index in _indexes(run, next(iter(run.checkpoints()), None)).items():
            disk.make_folder(journal_folder(target, rank))
            write_log(journal_folder(target, rank), index.journal)


def _indexes(run: Run, checkpoint: Checkpoint | None) -> dict[int, copies.Index]:
    found = {}
    for rank, file in copies.index_files(run.folder, checkpoint.number).items() if checkpoint else ():
        with debug.suppress(Damaged):
            found[rank] = copies.Index.read(file)
    return found


def _link(source: Path, target: Path) -> None:
    """For a file that is never written to again."""
    try:
        os.link(source, target)
    except OSError:
        debug.swallowed()
        shutil.copy(source, target)

"""Whether checkpoints can be written where they are meant to go."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.store import list_runs, location
from rewriter.workspace.project import bucket_url, checkpoint_folder, spool_folder
from rewriter.workspace.settings import load_settings

LEAST_ROOM = 10**9


def examine_storage(root: Path) -> dict[str, Any]:
    """Try `CKPT_DIR`. For a bucket, `free_bytes` is the room for its spool."""
    url, report = None, None
    try:
        url = bucket_url()
        if url is None:
            return examine_folder(checkpoint_folder(root))
        report = examine_folder(
            spool_folder(url, root, load_settings(root).spool), "set DETRAIN_SPOOL to another folder"
        )
        with location.viewing(root, lists=False) as home:
            location.probe(home)
    except DetrainError as error:
        problem = {"problem": error.cause, "remedy": error.remedy or "try again later"}
        free, others = (report["free_bytes"], report["problems"]) if report else (None, [])
        path = url or "no usable URL"
        return {"path": path, "exists": False, "writable": False, "free_bytes": free, "problems": [problem, *others]}
    return report | {"path": url, "exists": True, "writable": True}


def examine_folder(folder: Path, elsewhere: str = "set CKPT_DIR to another folder") -> dict[str, Any]:
    """Try the folder, or the one in which it would be made. Nothing is left behind."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    problems = []
    try:
        with tempfile.TemporaryFile(dir=nearest, prefix=".detrain-doctor-") as trial:
            trial.write(bytes(4096))
            trial.flush()
        is_writable = True
    except OSError as error:
        is_writable = False
        problems.append((f"cannot write in {nearest}: {error.strerror}", f"make it a writable folder, or {elsewhere}"))
    free = shutil.disk_usage(nearest).free if nearest.is_dir() else None
    needed = max(LEAST_ROOM, _largest_run(folder))
    if free is not None and free < needed:
        problem = f"only {free / 1e9:.2f} GB is free, and a run may need {needed / 1e9:.2f} GB"
        problems.append((problem, f"free some with `detrain-rewrite checkpoints prune`, or {elsewhere}"))
    return {
        "path": str(folder),
        "exists": nearest == folder,
        "writable": is_writable,
        "free_bytes": free,
        "problems": [{"problem": problem, "remedy": remedy} for problem, remedy in problems],
    }


def _largest_run(folder: Path) -> int:
    try:
        sizes = [sum(file.stat().st_size for file in run.folder.glob("checkpoints/*")) for run in list_runs(folder)]
    except OSError:  # Unreadable, or a live run has just pruned a file.
        debug.swallowed()
        return 0
    return max(sizes, default=0)

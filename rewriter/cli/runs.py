"""What `status` and `restore` say of runs. They read JSON only, and never unpickle."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from rewriter.errors import DetrainError
from rewriter.workspace.project import SPOOLS

if TYPE_CHECKING:
    from rewriter.store import Run


def stored_runs(folder: Path) -> list["Run"]:
    """Return the runs in a checkpoint folder, and this machine's copies of those that it keeps in buckets."""
    homes = [home for home in (folder, *sorted((folder / SPOOLS).glob("*"))) if (home / "runs").is_dir()]
    if not homes:
        return []
    from rewriter.store import list_runs

    return [run for home in homes for run in list_runs(home)]


def is_finished(run: "Run") -> bool:
    return run.record.get("state") == "finished"


def title(run: "Run") -> str:
    from rewriter import credentials

    arguments = run.record.get("args")
    arguments = credentials.to_show(list(map(str, arguments)), os.environ) if isinstance(arguments, list) else []
    command = [run.record.get("script", "?"), *arguments]
    return f"{run.record.get('name') or run.folder.name} ({shlex.join(map(str, command))})"


def self_check(run: "Run") -> str | None:
    """Say what the run's resumes found when they did steps again. None if it was never resumed."""
    from rewriter.record import events

    try:
        course = events.read(run.folder, "resume", "check")
    except (DetrainError, OSError) as error:
        return f"its record cannot be read: {error}"
    resumes = sum(event["event"] == "resume" for event in course)
    if diverged := next((event for event in course if event.get("outcome") == "diverged"), None):
        where = f" on rank {diverged['rank']}" if diverged.get("rank") else ""
        names = ", ".join(map(str, diverged.get("variables", [])[:3]))
        return f"not exact: a resume diverged at step {diverged.get('step')}{where}, in {names}"
    matched, changed = (sum(event.get("outcome") == word for event in course) for word in ("matched", "changed"))
    counts = {"the redone steps matched": matched, "they differed after a forced change": changed}
    counts["nothing could be compared"] = resumes - matched - changed
    return "; ".join(f"{text} ({n} of {resumes} resumes)" for text, n in counts.items() if n > 0) or None


def prospects(run: "Run") -> str:
    """Say whether an unfinished run can be resumed."""
    try:
        newest = next((one for one in run.checkpoints() if not one.problem), None)
    except DetrainError as error:
        return str(error)
    saved = f"step {newest.meta.get('step')}" if newest else None
    if run.is_live():
        return f"running, last saved at {saved}" if saved else "running, not saved yet"
    return f"can be resumed from {saved}" if saved else "stopped with no usable checkpoint"

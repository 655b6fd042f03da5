"""What `status` and `restore` say of runs. They read JSON only, and never unpickle."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from rewriter.errors import DetrainError

if TYPE_CHECKING:
    from rewriter.store import Run


def stored_runs(folder: Path) -> list["Run"]:
    if not (folder / "runs").is_dir():
        return []
    from rewriter.store import list_runs

    return list_runs(folder)


def is_finished(run: "Run") -> bool:
    return run.record.get("state") == "finished"


def title(run: "Run") -> str:
    arguments = run.record.get("args")
    command = [run.record.get("script", "?"), *(arguments if isinstance(arguments, list) else [])]
    return f"{run.record.get('name') or run.folder.name} ({shlex.join(map(str, command))})"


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

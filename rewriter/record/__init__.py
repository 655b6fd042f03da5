"""The record of a run: what ran, on what, and each checkpoint and resume. docs/run-records.md describes it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rewriter.process import Process, current
from rewriter.record.recorder import Recorder
from rewriter.state.builtin.external import Recreated
from rewriter.workspace.project import checkpoint_folder, find_root, prepare_checkpoint_folder

if TYPE_CHECKING:
    from rewriter.record.board import Board, EventLog

__all__ = ["install", "log_folder", "model_folder", "tensorboard_writer"]


def install(process: Process) -> None:
    """Keep a record of the process's run. What an option needs is imported only if it is on."""
    recorder = Recorder(process)
    process.observers.append(recorder)
    if process.settings.tensorboard and process.rank == 0:
        from rewriter.record.scalars import Scalars

        process.observers.append(Scalars(recorder))
    if process.settings.profile:
        from rewriter.record.profiling import Profiling, parse_schedule

        if schedule := parse_schedule(process.settings.profile):
            process.observers.append(Profiling(recorder, schedule))


def log_folder() -> Path:
    """Return the run's folder for logs, which is the same after a resume. It exists."""
    return _folder("logs")


def model_folder() -> Path:
    """Return the run's folder for the models that the script saves, which is the same after a resume. It exists."""
    return _folder("models")


def tensorboard_writer() -> Board:
    """Return the run's TensorBoard writer. Where there is no run, it writes nothing."""
    from rewriter.record.board import Board

    if process := current():
        process.handlers.register(Board, Recreated(lambda _: (tensorboard_writer, ())))
    return Board(_events)


def _recorder() -> Recorder | None:
    process = current()
    return next((each for each in process.observers if isinstance(each, Recorder)), None) if process else None


def _events() -> EventLog | None:
    """Find the log. Each write does, since a spawned rank may have asked for its writer before it had a run."""
    from rewriter.record.board import EventLog

    recorder = _recorder()
    return EventLog.of(recorder) if recorder else None


def _folder(name: str) -> Path:
    if recorder := _recorder():
        recorder.has_lent_folder = True
        folder = recorder.users_home / name
    else:  # A script that asks must still work when it is not being saved.
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        home = checkpoint_folder(find_root(Path(script or ".")))
        prepare_checkpoint_folder(home)
        folder = home / "no-run" / name
    folder.mkdir(0o755, parents=True, exist_ok=True)
    return folder

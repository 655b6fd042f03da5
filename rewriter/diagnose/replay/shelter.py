"""Where the script runs for a replay, so that neither the run nor the user's files are changed."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rewriter import debug
from rewriter.diagnose import child
from rewriter.diagnose.replay import private
from rewriter.diagnose.replay.copying import copy_run
from rewriter.diagnose.replay.past import Start
from rewriter.diagnose.scratch import Scratch, scratch_for, undisturbed
from rewriter.errors import DetrainError
from rewriter.launch.config import LaunchConfig
from rewriter.launch.target import Target
from rewriter.outputs.discovery import walk
from rewriter.outputs.journal import Journal
from rewriter.outputs.others import journal_folders
from rewriter.outputs.scope import Scope
from rewriter.store import Run, location, names
from rewriter.workspace.paths import real
from rewriter.workspace.project import spool_folder
from rewriter.workspace.settings import load_settings


@dataclass(frozen=True)
class Subject:
    """The run that is replayed, and how its script is started."""

    run: Run
    root: Path
    target: Target
    config: LaunchConfig
    environment: dict[str, str]
    """What is set beside the user's variables."""

    @property
    def local_folder(self) -> Path:
        """The run's folder as its processes on this machine had it."""
        if spool := location.spool_at(self.run.folder.parent.parent):
            home = spool_folder(spool.url, self.root, load_settings(self.root).spool)
            return home / names.RUNS / self.run.folder.name
        return self.run.folder


@dataclass(frozen=True)
class Place:
    """All that is needed to start one job."""

    folder: Path
    command: list[str]
    environment: dict[str, str]


class Shelter:
    """Gives each job a private view of the files or, with a `scratch`, undoes its changes as `verify` does."""

    def __init__(self, subject: Subject, folder: Path, scratch: Scratch | None) -> None:
        self._subject, self._folder, self._scratch = subject, folder, scratch
        self._numbers = itertools.count(1)
        self.is_private = scratch is None

    @property
    def needs_copy(self) -> bool:
        return not self.is_private or self._subject.run.mirror is not None

    def place(self, start: Start) -> Place:
        """Without private views, the job before must have ended."""
        subject, number = self._subject, next(self._numbers)
        (folder := self._folder / f"job{number}").mkdir()
        home = folder / "home" if self.needs_copy else subject.run.folder.parent.parent
        if self._scratch:
            self._scratch.put_back()
        if self.needs_copy:
            copy_run(subject.run, start.checkpoint, home, subject.local_folder)
        ours = {**child.PLAINLY, **subject.environment, location.REPLAYED_HOME: str(home)}
        if self._scratch:
            return Place(folder, subject.target.command, self._scratch.environment(subject.config) | ours)
        layers = self._folder / f"layers{number}"
        command = private.command_in_view(subject.target.command, layers, folder, _written(subject))
        return Place(folder, command, subject.config.environment(os.environ) | ours)


@contextlib.contextmanager
def shelter_for(subject: Subject, tell: Callable[[str], None], *, in_place: bool) -> Iterator[Shelter]:
    if not shutil.which(program := subject.target.command[0]):
        raise DetrainError(f"there is no program {program!r}; check the command after `--`")
    with child.signals_as_interrupts():
        folder = real(Path(tempfile.mkdtemp(prefix="detrain-replay-")))
        try:
            obstacle = "--in-place was given" if in_place else _obstacle(subject, folder)
            if obstacle is None:
                yield Shelter(subject, folder, None)
                return
        finally:
            with undisturbed():
                private.remove(folder)
        if subject.run.is_live():
            raise DetrainError(
                f"the run is live, and the replay cannot have a private view of its files ({obstacle})",
                "wait for the run, or replay in a copy of the project",
            )
        tell(f"note: there is no private view of the files ({obstacle}), so they are put back afterwards")
        with scratch_for(subject.target, tell) as scratch:
            yield Shelter(subject, scratch.folder, scratch)


def _obstacle(subject: Subject, folder: Path) -> str | None:
    """Try to make a view, and say why that fails."""
    (shared := folder / "trial").mkdir()
    command = private.command_in_view([], folder / "trial-layers", shared, _written(subject))
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return None if done.returncode == 0 else (done.stderr.splitlines() or [child.how_it_ended(done.returncode)])[-1]


def _written(subject: Subject) -> list[str]:
    """Return what a resume of the run may write to: the project's folders, the run's records, and its outputs."""
    paths, run = {os.getcwd(), str(subject.root), tempfile.gettempdir()}, subject.local_folder
    for path, status in walk(str(subject.root), Scope(None, str(subject.root))) if os.name == "posix" else ():
        paths.update([path] if stat.S_ISDIR(status.st_mode) and status.st_gid != os.getegid() else ())
    for home, _, files in os.walk(run):
        paths.update([home, *(os.path.join(home, name) for name in files if Path(home).name != names.FOLDER)])
    for folder in journal_folders(run):
        with debug.suppress(DetrainError):
            paths.update(Journal(folder, subject.root).records)
    return sorted(paths)

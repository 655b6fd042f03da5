"""Running the user's script for our own ends, and leaving their files as they were.

Each of the script's processes keeps a journal in a scratch folder, as the ranks of a run do, and all are rolled back
to their start.
"""

import contextlib
import dataclasses
import os
import shutil
import signal
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rewriter import debug
from rewriter.diagnose import child
from rewriter.errors import DetrainError
from rewriter.launch.config import LaunchConfig
from rewriter.launch.target import Target
from rewriter.outputs import backups
from rewriter.outputs.contents import status_of
from rewriter.outputs.discovery import walk
from rewriter.outputs.journal import JOURNAL, Journal
from rewriter.outputs.others import journal_folders
from rewriter.outputs.plans import Planner
from rewriter.outputs.rollback import Rollback, carry_out
from rewriter.outputs.scope import Scope
from rewriter.outputs.tracker import Tracker, explains
from rewriter.store import list_runs, locks
from rewriter.workspace.paths import real, shown
from rewriter.workspace.project import DEFAULT_FOLDER, checkpoint_folder, find_root, prepare_checkpoint_folder

_PREFIX = "scratch-"
_MOST_NAMED = 5
_MOST_SPARES, _MOST_SPARE_BYTES = 2_000, 100 << 20


@contextlib.contextmanager
def scratch_for(target: Target, tell: Callable[[str], None]) -> Iterator["Scratch"]:
    """Yield a scratch folder inside CKPT_DIR, where there is room for checkpoints. Leave nothing that is not needed."""
    root = find_root(target.entry or Path.cwd())
    home = checkpoint_folder(root)
    _refuse_beside_live_run(home, root, target)
    for stale in stale_scratches(home):
        tell(
            f"warning: another `verify`, `trace` or `replay` is running, or was killed; {shown(stale)} has the files "
            "it changed, and `detrain-rewrite restore` puts them back"
        )
    missing = [folder for folder in (home, *home.parents) if not folder.exists()]
    prepare_checkpoint_folder(home)
    had_runs = (home / "runs").exists()
    (home / "runs").mkdir(exist_ok=True)  # By this, `status` and `restore` find the folder after a kill.
    with child.signals_as_interrupts():
        scratch = Scratch(real(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))), tell)
        try:
            locks.acquire(scratch.folder, 0)
            scratch.take_spares(real(root), real(home))
            yield scratch
        finally:
            with undisturbed():
                scratch.put_back()  # If this fails the folder stays, with the backups in it.
                scratch.name_changes()
                locks.release(scratch.folder, 0)
                shutil.rmtree(scratch.folder, ignore_errors=True)
                if not had_runs and not os.listdir(home / "runs"):
                    (home / "runs").rmdir()
                if missing and home.name == DEFAULT_FOLDER and os.listdir(home) == [".gitignore"]:
                    (home / ".gitignore").unlink()
                for folder in missing:
                    with debug.suppress(OSError):
                        folder.rmdir()


def stale_scratches(home: Path) -> list[Path]:
    return sorted(folder.parent for folder in home.glob(f"{_PREFIX}*/{JOURNAL}"))


def _refuse_beside_live_run(home: Path, root: Path, target: Target) -> None:
    for run in list_runs(home):
        is_same = target.entry is None or real(root / run.record.get("script", "")) == real(target.entry)
        if is_same and run.is_live():
            raise DetrainError(
                f"{run.record.get('script')} is running now, and putting its files back afterwards could undo what "
                "that run writes; wait for it, or work in a copy of the project"
            )


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back a second Ctrl-C until the files are whole again."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Scratch:
    """A private folder for our runs of the script, and the journals from which the user's files are put back."""

    def __init__(self, folder: Path, tell: Callable[[str], None]) -> None:
        self.folder, self._tell = folder, tell
        self._aside = folder.parent / f"set-aside-{time.strftime('%Y%m%d-%H%M%S')}"
        self._look: Callable[[], dict[str, tuple[int, int]]] = dict
        self._before: dict[str, tuple[int, int]] = {}
        self._spares: dict[str, str] = {}

    def environment(self, config: LaunchConfig) -> dict[str, str]:
        """Return the variables for a run with these settings, whose changes can be undone."""
        # These runs are no experiments, and must not appear among the user's.
        return dataclasses.replace(config, scratch=str(self.folder)).environment(
            {"WANDB_MODE": "offline", **os.environ}
        )

    def put_back(self) -> None:
        """Undo what the script has done so far. None of its processes may be alive."""
        with undisturbed():
            trackers = [Tracker(Journal(folder, Path(os.sep))) for folder in journal_folders(self.folder)]
            try:
                stuck = self._roll_back(trackers)
            except OSError as error:
                stuck = [f"{error.filename} ({error.strerror})"]
            finally:
                for tracker in trackers:
                    tracker.journal.close()
            if stuck:
                raise DetrainError(f"cannot put {stuck[0]} back as it was; the backups are in {self.folder / JOURNAL}")
            far = [Path(folder) for tracker in trackers for folder in tracker.backups.other_folders()]
            for folder in (self.folder / JOURNAL, *far):
                shutil.rmtree(folder, ignore_errors=True)

    def _roll_back(self, trackers: list[Tracker]) -> list[str]:
        rollbacks, doubtful, made = [], [], set()
        for tracker in trackers:
            planner = Planner(tracker)
            plan = planner.at_start()
            for path in sorted(planner.own):
                record, now = tracker.records[path], tracker.look(path)
                is_sure = (
                    len(planner.claims[path]) > 1 or explains(record, path, now) or (now and tracker.is_childs(now))
                )
                if now and now.is_file and not is_sure:  # It may be the user's edit.
                    backups.copy(path, str(self._place_aside(path)))
                    doubtful.append(path)
                tracker.settle(path, ours=True)
            made |= planner.made_folders()
            rollbacks.append(Rollback(tracker, planner, plan))
        known = {path for tracker in trackers for path in tracker.records}
        for path in (os.path.join(folder, name) for folder in sorted(made) for name in os.listdir(folder)):
            if path not in known and not any(each.is_file() or each.is_symlink() for each in _family(Path(path))):
                shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)  # Such as a killed worker's socket.
            elif path not in known:
                shutil.move(path, self._place_aside(path))
                doubtful.append(path)
        carry_out(rollbacks)
        if doubtful:
            self._tell(
                f"note: {shown(Path(doubtful[0]))} may not be the script's, and is kept under {shown(self._aside)}"
            )
        troubles = [item for rollback in rollbacks for item in rollback.troubles.items()]
        return [path for path, kind in troubles if kind == "stuck"]

    def _place_aside(self, path: str) -> Path:
        self._aside.mkdir(0o700, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._aside, prefix=""), os.path.basename(path))

    def take_spares(self, root: Path, left_out: Path) -> None:
        """Copy the files that were written last, which code that we do not hear of is likeliest to write again."""

        def look_around() -> dict[str, tuple[int, int]]:
            files = (each for each in walk(str(root), scope) if stat.S_ISREG(each[1].st_mode))
            return {path: (status.st_size, status.st_mtime_ns) for path, status in files}

        scope, room = Scope(None, str(root)), _MOST_SPARE_BYTES
        scope.excluded.append(str(left_out))
        self._look, self._before = look_around, look_around()
        for path, (size, _) in sorted(self._before.items(), key=lambda item: -item[1][1])[:_MOST_SPARES]:
            if size <= room:
                with debug.suppress(OSError):
                    backups.copy(path, spare := str(self.folder / f"spare-{len(self._spares)}"), durable=False)
                    self._spares[path], room = spare, room - size

    def name_changes(self) -> None:
        """Such a change may be the user's own in an editor, so it is never undone."""
        now = self._look()
        new = [path for path, (_, modified) in now.items() if path not in self._before and modified > self._began()]
        old = {path: (status := status_of(path)) and (status.st_size, status.st_mtime_ns) for path in self._before}
        changed = sorted([*new, *(path for path in old if old[path] != self._before[path])])
        for number, path in enumerate(changed):
            spare = self._spares.get(path)
            kept = f"; what it held is in {shown(Path(shutil.move(spare, self._place_aside(path))))}" if spare else ""
            if number < _MOST_NAMED:
                self._tell(f"warning: {shown(Path(path))} was changed, but not from Python, so it is left so{kept}")
        if len(changed) > _MOST_NAMED:
            self._tell(f"warning: so were {len(changed) - _MOST_NAMED} more files")

    def _began(self) -> int:
        return locks.path(self.folder, 0).stat().st_mtime_ns - 1


def _family(path: Path) -> list[Path]:
    return [path, *path.rglob("*")] if path.is_dir() and not path.is_symlink() else [path]

"""A scratch folder for the script's runs, and putting the user's files back after each."""

import contextlib
import dataclasses
import filecmp
import os
import shutil
import signal
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rewriter.diagnose import child
from rewriter.diagnose.launch.order import Order
from rewriter.diagnose.launch.target import Target
from rewriter.diagnose.undo import notes
from rewriter.diagnose.undo.bystanders import Bystanders
from rewriter.errors import DetrainError
from rewriter.store import list_runs
from rewriter.workspace.paths import real, shown
from rewriter.workspace.project import DEFAULT_FOLDER, checkpoint_folder, find_root, prepare_checkpoint_folder

_PREFIX = "scratch-"
_MOST_NAMED = 5


@contextlib.contextmanager
def scratch_for(target: Target, tell: Callable[[str], None]) -> Iterator["Scratch"]:
    """Yield a scratch folder inside CKPT_DIR, where there is room for checkpoints. Leave nothing that is not needed."""
    root = find_root(target.entry or Path.cwd())
    home = checkpoint_folder(root)
    _refuse_beside_live_run(home, root, target)
    for stale in home.glob(f"{_PREFIX}*/notes"):
        tell(f"warning: another `verify` or `trace` is running, or was killed; {shown(stale)} has the files it changed")
    missing = [folder for folder in (home, *home.parents) if not folder.exists()]
    prepare_checkpoint_folder(home)
    with child.signals_as_interrupts():
        scratch = Scratch(real(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))), tell)
        try:
            bystanders = Bystanders(real(root), real(home), scratch.folder / "spare")
        except BaseException:
            shutil.rmtree(scratch.folder)
            raise
        try:
            yield scratch
        finally:
            with _undisturbed():
                scratch.put_back()  # If this fails the folder stays, with the copies in it.
                scratch.name_changes(bystanders)
                shutil.rmtree(scratch.folder, ignore_errors=True)
                if missing and home.name == DEFAULT_FOLDER and os.listdir(home) == [".gitignore"]:
                    (home / ".gitignore").unlink()
                for folder in missing:
                    with contextlib.suppress(OSError):
                        folder.rmdir()


def _refuse_beside_live_run(home: Path, root: Path, target: Target) -> None:
    for run in list_runs(home):
        is_same = target.entry is None or real(root / run.record.get("script", "")) == real(target.entry)
        if is_same and run.is_live():
            raise DetrainError(
                f"{run.record.get('script')} is running now, and putting its files back afterwards could undo what "
                "that run writes; wait for it, or work in a copy of the project"
            )


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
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
    def __init__(self, folder: Path, tell: Callable[[str], None]) -> None:
        self.folder, self._tell = folder, tell
        self._notes = folder / "notes"
        self._notes.mkdir()
        self._aside = folder.parent / f"set-aside-{time.strftime('%Y%m%d-%H%M%S')}"
        self._has_told = False

    def environment(self, order: Order) -> dict[str, str]:
        """Return the variables for a run that follows the order, and whose changes can be undone."""
        # These runs are no experiments, and must not appear among the user's.
        return dataclasses.replace(order, scratch=str(self.folder)).environment({"WANDB_MODE": "offline", **os.environ})

    def put_back(self) -> None:
        """Undo what the script has done so far. None of its processes may be alive."""
        with _undisturbed():
            known = notes.read(str(self._notes))
            try:
                for path in sorted(known, reverse=True):
                    self._clear(path, known[path]["was"])
                for path in sorted(known):
                    _restore(known[path])
            except OSError as error:
                raise DetrainError(
                    f"cannot put {error.filename} back as it was: {error.strerror}; the copies are in {self._notes}, "
                    "where each .json names its file"
                ) from None
            shutil.rmtree(self._notes)
            self._notes.mkdir()

    def _clear(self, path: str, was: str) -> None:
        """Remove what is at the path, unless it is of the sort that was there."""
        if not os.path.lexists(path) or os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
            return  # The second is so where a link has taken the place of a folder above it.
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode) and was != "folder":
            # A file in it is not known to be the script's. Sockets, which killed workers leave, hold nothing.
            if any(inner.is_file() or inner.is_symlink() for inner in Path(path).rglob("*")):
                shutil.move(path, self._place_aside(path))
                self._tell_once(f"note: {shown(Path(path))} was new, and has been moved under {shown(self._aside)}")
            else:
                shutil.rmtree(path)
        elif not stat.S_ISDIR(mode) and not (stat.S_ISREG(mode) and was == "file"):
            os.unlink(path)

    def _place_aside(self, path: str) -> Path:
        self._aside.mkdir(0o700, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._aside, prefix=""), os.path.basename(path))

    def _tell_once(self, text: str) -> None:
        if not self._has_told:
            self._tell(text)
        self._has_told = True

    def name_changes(self, bystanders: Bystanders) -> None:
        changes = list(bystanders.changed())
        for number, (path, copy) in enumerate(changes):
            kept = f"; what it held is in {shown(Path(shutil.move(copy, self._place_aside(path))))}" if copy else ""
            if number < _MOST_NAMED:
                self._tell(f"warning: {shown(Path(path))} was changed, but not from Python, so it is left so{kept}")
        if len(changes) > _MOST_NAMED:
            self._tell(f"warning: so were {len(changes) - _MOST_NAMED} more files")


def _restore(note: notes.Note) -> None:
    path, was = note["path"], note["was"]
    if was == "link":
        os.symlink(note["target"], path)
    elif was == "folder":
        os.makedirs(path, exist_ok=True)
    elif was == "file" and not (os.path.exists(path) and _is_same(path, note["copy"])):
        if os.path.exists(path) and not os.access(path, os.W_OK):
            os.unlink(path)
        notes.copy_bytes(note["copy"], path)  # In place, so that its owner and its other names stay.
    if was in ("file", "folder"):
        with contextlib.suppress(PermissionError):  # It is another user's, which we may only write.
            if stat.S_IMODE(os.stat(path).st_mode) != note["mode"]:
                os.chmod(path, note["mode"])
            if was == "file":
                os.utime(path, ns=tuple(note["times"]))


def _is_same(path: str, copy: str) -> bool:
    filecmp.clear_cache()
    return filecmp.cmp(path, copy, shallow=False)

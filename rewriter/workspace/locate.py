"""Which manifest speaks for a file, or for the folder in which a command is given."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rewriter import debug
from rewriter.workspace.lock import locked
from rewriter.workspace.manifest import HASHES_NAME, LIST_NAME, Entry, Manifest
from rewriter.workspace.paths import is_environment, is_project, real
from rewriter.workspace.project import DEFAULT_FOLDER, SPOOLS, checkpoint_folder, find_root, named_folder

_MOST_FOLDERS_SEARCHED = 2000


def _in_use(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (LIST_NAME, HASHES_NAME, "runs", SPOOLS))


def folders_above(path: Path) -> list[Path]:
    """Return the checkpoint folders that may list `path`, nearest first.

    With no `.git` or `pyproject.toml`, the root is the folder of whichever script was named, so there may be several.
    """
    if named_folder():
        return [folder for folder in [real(checkpoint_folder(path))] if _in_use(folder)]
    found = []
    for folder in (path, *path.parents):
        if _in_use(folder / DEFAULT_FOLDER):
            found.append(folder / DEFAULT_FOLDER)
        if os.path.exists(folder / ".git"):
            break
    return found


def folders_here() -> list[Path]:
    """Return the checkpoint folders that a command with no path is about."""
    here = real(Path.cwd())
    root = find_root(here)
    above = folders_above(here)
    if named_folder():
        return above
    above = [folder for folder in above if folder.parent.is_relative_to(root)] if is_project(root) else above[:1]
    return above or _folders_below(root)


def _folders_below(root: Path) -> list[Path]:
    """`instrument sub/train.py` keeps its manifest in `sub`, if that is the script's root."""
    found, pending = [], [root]
    for folder in pending:
        if _in_use(folder / DEFAULT_FOLDER):
            found.append(folder / DEFAULT_FOLDER)
        with debug.suppress(OSError), os.scandir(folder) as listing:
            for _, entry in zip(range(_MOST_FOLDERS_SEARCHED), listing, strict=False):
                path = folder / entry.name
                if len(pending) < _MOST_FOLDERS_SEARCHED and entry.is_dir(follow_symlinks=False):
                    is_other = os.path.exists(path / ".git") or (is_project(path) and not is_project(root))
                    if not (entry.name.startswith(".") or is_other or is_environment(path)):
                        pending.append(path)
    return sorted(found)


def root_for(folder: Path, near: Path) -> Path:
    """Return the root against which a checkpoint folder's relative lines are read."""
    return real(find_root(near)) if named_folder() else real(folder.parent)


def entries_here(manifest: Manifest, root: Path) -> list[Entry]:
    """Return this project's entries, leaving those of others that share its CKPT_DIR."""
    manifest.adopt(root)

    def is_ours(other: Path) -> bool:
        if other == root or is_project(root):
            return other == root or (other.is_relative_to(root) and not os.path.exists(other / ".git"))
        return not is_project(other) and (other.is_relative_to(root) or root.is_relative_to(other))

    verdicts = {other: is_ours(other) for other in {entry.root for entry in manifest.entries.values()}}
    return [entry for entry in manifest.entries.values() if verdicts[entry.root]]


@contextlib.contextmanager
def opened(folders: Iterable[Path], *, lock: bool) -> Iterator[dict[Path, Manifest]]:
    """Read manifests, by the folder as given. Locks are taken in one order, so two commands never deadlock."""
    folders = list(folders)
    with contextlib.ExitStack() as stack:
        manifests = {}
        for folder in sorted(set(map(real, folders))):
            if lock:
                stack.enter_context(locked(folder))
            manifests[folder] = Manifest(folder)
        yield {folder: manifests[real(folder)] for folder in folders}

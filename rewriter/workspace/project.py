"""Where a project starts, and where we keep what belongs to it."""

import os
from pathlib import Path

DEFAULT_FOLDER = ".detrain"


def find_root(start: Path) -> Path:
    """Return the nearest folder at or above `start` with `.git` or `pyproject.toml`, else the folder of `start`."""
    start = Path(os.path.abspath(start))
    home = start if start.is_dir() else start.parent
    for folder in (home, *home.parents):
        if os.path.exists(folder / ".git") or os.path.isfile(folder / "pyproject.toml"):
            return folder
    return home


def checkpoint_folder(root: Path) -> Path:
    """Return the folder that holds `inst.file` and the runs. It may not exist yet."""
    named = os.environ.get("CKPT_DIR")
    return Path(os.path.abspath(os.path.expanduser(named))) if named else root / DEFAULT_FOLDER


def prepare_checkpoint_folder(folder: Path) -> None:
    """Create the folder. The default one ignores itself in git; one that the user named may hold their files too."""
    folder.mkdir(parents=True, exist_ok=True)
    ignore = folder / ".gitignore"
    if folder.name == DEFAULT_FOLDER and not ignore.exists():
        ignore.write_text("*\n")

"""Which files a command may touch, and how they are named to the user."""

import os
from pathlib import Path

from rewriter import debug

_INSTALLED = frozenset(("site-packages", "dist-packages", "__pypackages__"))


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def shown(path: Path) -> str:
    """Return the path relative to the working folder."""
    try:
        return os.path.relpath(path)
    except ValueError:  # on another drive
        debug.swallowed()
        return str(path)


def is_project(folder: Path) -> bool:
    return os.path.exists(folder / ".git") or os.path.isfile(folder / "pyproject.toml")


def is_environment(folder: Path) -> bool:
    return folder.name in _INSTALLED or os.path.isfile(folder / "pyvenv.cfg") or os.path.isdir(folder / "conda-meta")


def in_environment(path: Path, project: Path | None = None) -> bool:
    """Whether a file is installed rather than the user's. `python -m venv .` does not make a project so."""
    if not _INSTALLED.isdisjoint(path.parts):
        return True
    for folder in (path, *path.parents):
        if folder == project or is_project(folder):
            break
        if is_environment(folder):
            return path.relative_to(folder).parts[:1] in (("bin",), ("lib",), ("lib64",), ("Lib",), ("Scripts",))
    return False


def import_boundary(script: Path, root: Path) -> Path:
    """Return the folder beyond which imports are not followed: the repository, else the project, else where we are."""
    for folder in (root, *root.parents):
        if os.path.exists(folder / ".git"):
            return folder
    here = real(Path.cwd())
    return here if not is_project(root) and root.is_relative_to(here) and script.is_relative_to(here) else root


def is_python(name: str) -> bool:
    return name.endswith((".py", ".pyw"))

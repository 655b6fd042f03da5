"""What a script has left on disk."""

import os
from pathlib import Path


def tree(folder):
    """Map each path under `folder` to its bytes, its link's target, or None for a folder. Ours are left out."""
    found = {}
    for home, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in (".detrain", "__pycache__")]
        for path in (Path(home, name) for name in folders + files if not name.startswith("train.py")):
            content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
            found[path.relative_to(folder).as_posix()] = content
    return dict(sorted(found.items()))


def set_aside(folder):
    """Return the contents of every file that a run under `folder` has set aside."""
    return [path.read_bytes() for path in Path(folder).glob(".detrain/runs/*/journal/*/aside/*")]

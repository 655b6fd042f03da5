"""Lines that DETrain left in `inst.file`. They have no hashes, so nothing in them is taken on trust."""

import os
from pathlib import Path

from rewriter.workspace.paths import in_environment, real


def listed_path(line: str, root: Path) -> Path | None:
    """Return the file that a line names, unless it lies outside the project or is reached through a link that does."""
    if "\0" in line:
        return None
    path = real(root / line.strip())
    return path if path.is_relative_to(root) and not in_environment(path, root) else None


def legacy_backup(path: Path) -> Path | None:
    """Return DETrain's oldest copy of a file."""
    candidates = (Path(f"{path}{suffix}") for suffix in (".orig0", ".orig"))
    return next((one for one in candidates if os.path.isfile(one) and not os.path.islink(one)), None)

"""The commit that a run's code came from."""

from __future__ import annotations

from pathlib import Path

from rewriter import debug
from rewriter.script.project import read_bytes


def head(root: Path) -> dict[str, str | None] | None:
    """Return the commit and the branch. Reading git's files takes a hundredth of the time that starting it does."""
    folder = next((above / ".git" for above in (root, *root.parents) if (above / ".git").exists()), None)
    if folder is None:
        return None
    if folder.is_file():  # A worktree or a submodule.
        folder = folder.parent / _text(folder).removeprefix("gitdir:").strip()
    shared, head = folder / _text(folder / "commondir"), _text(folder / "HEAD")
    if not head.startswith("ref:"):
        return {"commit": head or None, "branch": None}
    reference = head.removeprefix("ref:").strip()
    if (shared / "reftable").is_dir():
        return {"commit": _ask_git(root, "HEAD"), "branch": _ask_git(root, "--abbrev-ref", "HEAD")}
    packed = (line.split()[0] for line in _text(shared / "packed-refs").splitlines() if line.endswith(f" {reference}"))
    return {"commit": _text(shared / reference) or next(packed, None), "branch": reference.removeprefix("refs/heads/")}


def _text(path: Path) -> str:
    try:
        return read_bytes(str(path)).decode(errors="replace").strip()
    except OSError:
        debug.swallowed()
        return ""


def _ask_git(root: Path, *question: str) -> str | None:
    import subprocess

    try:
        command = ["git", "-C", str(root), "rev-parse", *question]
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        debug.swallowed()
        return None

"""Where a run came from: its command, with secrets left out, and its commit."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rewriter.runtime.project import read_bytes

HIDDEN = "<hidden>"
_SECRET = re.compile(r"(?i)(.*[-_.])?(token|secret|passw(or)?d|credentials?|(api|access|secret|private)[-_]?key)")
_SECRET_VARIABLE = re.compile(r"(?i).*(token|secret|passw|credential|_key|apikey|auth).*")
_IN_ADDRESS = re.compile(r"(?<=://)([^/:@\s]*):[^/@\s]+(?=@)")
_SHORTEST_SECRET = 8


def without_secrets(words: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """A shell puts `--token $HF_TOKEN` into the arguments, so the environment's secrets are looked for there too."""
    secrets = [
        value for name, value in environment.items() if len(value) >= _SHORTEST_SECRET and _SECRET_VARIABLE.match(name)
    ]
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if equals and _SECRET.fullmatch(name):
            word = f"{name}={HIDDEN}"
        elif before.startswith("-") and _SECRET.fullmatch(before) and not word.startswith("-"):
            word = HIDDEN
        for secret in secrets:
            word = word.replace(secret, HIDDEN)
        shown.append(_IN_ADDRESS.sub(rf"\1:{HIDDEN}", word))
    return shown


def git_head(root: Path) -> dict[str, str | None] | None:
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
        return ""


def _ask_git(root: Path, *question: str) -> str | None:
    import subprocess

    try:
        command = ["git", "-C", str(root), "rev-parse", *question]
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None

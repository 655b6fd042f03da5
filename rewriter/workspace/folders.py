"""The files that a folder stands for."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rewriter import debug
from rewriter.workspace.paths import import_boundary, is_environment, is_python, real
from rewriter.workspace.project import DEFAULT_FOLDER, find_root

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_NEVER_ENTERED = frozenset(
    (
        ".git",
        ".hg",
        ".svn",
        ".tox",
        ".nox",
        ".eggs",
        ".ipynb_checkpoints",
        "__pycache__",
        "node_modules",
        DEFAULT_FOLDER,
    )
)


def walk(folder: Path, wanted: Callable[[str], bool] = is_python) -> Iterator[Path]:
    """Yield the wanted files below a folder, in order, leaving out links, environments and what git ignores."""
    folder = real(folder)
    top = import_boundary(folder, find_root(folder))
    above = [parent for parent in reversed(folder.parents) if parent.is_relative_to(top)]
    pending = [(folder, [rules for parent in above for rules in _ignore_rules(parent)])]
    while pending:
        current, inherited = pending.pop()
        rules = inherited + _ignore_rules(current)
        with os.scandir(current) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        below = []
        for entry in entries:
            path = current / entry.name
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _NEVER_ENTERED and not is_environment(path) and not _ignored(path, "/", rules):
                    below.append((path, rules))
            elif wanted(entry.name) and entry.is_file(follow_symlinks=False) and not _ignored(path, "", rules):
                yield path
        pending += reversed(below)


def _ignore_rules(folder: Path) -> list[tuple[Path, "GitIgnoreSpec"]]:
    found = []
    for file in (folder / ".git" / "info" / "exclude", folder / ".gitignore"):
        if os.path.isfile(file):
            from pathspec import GitIgnoreSpec

            lines = []
            for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
                try:
                    GitIgnoreSpec.from_lines([line])
                except ValueError:
                    debug.swallowed()
                    continue  # git, too, passes over a malformed pattern
                lines.append(line)
            found.append((folder, GitIgnoreSpec.from_lines(lines)))
    return found


def _ignored(path: Path, suffix: str, rules: list[tuple[Path, "GitIgnoreSpec"]]) -> bool:
    for folder, spec in reversed(rules):  # the nearest file with an opinion decides
        verdict = spec.check_file(path.relative_to(folder).as_posix() + suffix).include
        if verdict is not None:
            return verdict
    return False

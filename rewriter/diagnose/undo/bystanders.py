"""Changes that no note announced. They may be a program's that the script started, or the user's own in an editor.

Since we cannot tell, they are never undone. They are named, and small files are copied first, so that nothing is lost.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from rewriter.diagnose.undo.notes import copy_bytes
from rewriter.workspace.paths import is_environment

_MOST_FILES = 20_000
_MOST_COPIES = 2_000
_MOST_BYTES = 100 << 20
_PASSED_OVER = (".git", ".hg", "__pycache__", "node_modules")


class Bystanders:
    def __init__(self, root: Path, left_out: Path, spare: Path) -> None:
        self._root, self._left_out = root, left_out
        self._before, self._is_whole = self._look()
        self._copies: dict[str, Path] = {}
        room = _MOST_BYTES
        spare.mkdir()
        # What was written last is likeliest to be written again.
        for path, (size, _) in sorted(self._before.items(), key=lambda item: -item[1][1])[:_MOST_COPIES]:
            if size <= room:
                with contextlib.suppress(OSError):
                    copy_bytes(path, str(copy := spare / str(len(self._copies))))
                    self._copies[path], room = copy, room - size

    def changed(self) -> Iterator[tuple[str, Path | None]]:
        """Yield each file that is new, changed or gone, with the copy of what it was, if there is one."""
        now, _ = self._look()
        for path in sorted(self._before.keys() | (now.keys() if self._is_whole else ())):
            if self._before.get(path) != (now.get(path) or _mark(path)):
                yield path, self._copies.get(path)

    def _look(self) -> tuple[dict[str, tuple[int, int]], bool]:
        """Go through the nearest folders first, so that a dataset's files cannot crowd out the rest."""
        found, waiting = dict[str, tuple[int, int]](), [self._root]
        for folder in waiting:
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if len(found) + len(waiting) >= _MOST_FILES:
                        return found, False
                    if entry.is_dir(follow_symlinks=False):
                        path = Path(entry.path)
                        if entry.name not in _PASSED_OVER and path != self._left_out and not is_environment(path):
                            waiting.append(path)
                    elif mark := _mark(entry.path):
                        found[entry.path] = mark
        return found, True


def _mark(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    # The shell may have sent our own output to a file here.
    is_ours = any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (1, 2))
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) and not is_ours else None

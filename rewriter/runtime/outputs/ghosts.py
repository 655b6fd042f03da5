"""Folders that the run made and that cannot be removed for its set-up, which must still be able to make them."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable
from typing import Any

from rewriter.runtime.outputs.aliases import shape
from rewriter.runtime.outputs.calls import stand_in
from rewriter.runtime.patcher import Patcher


def has_successor(folder: str) -> bool:
    """Without `exp1`, a script that counts the folders to number the next one would pick another run's `exp2`."""
    home, name = os.path.split(folder)

    def order(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)]

    try:
        return bool(order(name)) and any(
            shape(each) == shape(name) and order(each) > order(name) for each in os.listdir(home)
        )
    except OSError:
        return False


class Ghosts:
    """Until the script makes such a folder again, `mkdir` succeeds on it and `stat` may not find it."""

    def __init__(self, is_own_work: Callable[[], bool]) -> None:
        self.folders: set[str] = set()
        self._unseen: set[str] = set()
        self._names: set[str] = set()
        self._is_own_work = is_own_work
        self._patcher = Patcher()

    def raise_up(self, folders: set[str], unseen: set[str]) -> None:
        self.lay()
        self.folders, self._unseen = folders, unseen
        self._names = {os.path.basename(folder) for folder in unseen}
        if unseen:
            stand_in(self._patcher, "stat", self._stat)

    def lay(self) -> None:
        self._patcher.undo()
        self.folders, self._unseen = set(), set()

    def claim(self, path: str) -> bool:
        """The script makes this path. Tell whether it is a ghost; the folders above it now exist in either case."""
        was = path in self.folders
        while self.folders and path != os.path.dirname(path):
            self.folders.discard(path)
            self._unseen.discard(path)
            path = os.path.dirname(path)
        return was

    def _stat(self, original: Callable[..., os.stat_result], path: Any, **options: Any) -> os.stat_result:
        status = original(path, **options)
        if self._unseen and not isinstance(path, int) and options.get("dir_fd") is None and not self._is_own_work():
            name = os.path.normpath(os.fsdecode(path))
            if os.path.basename(name) in self._names and os.path.realpath(name) in self._unseen:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        return status

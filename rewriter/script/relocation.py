"""Translating absolute paths between the machines that a run has been on."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

Places = dict[str, str]
"""The folders that a script derives its paths from, by role. Where two are the same folder, the later role counts."""

_SEQUENCES = (list, tuple, set, frozenset)


def places(root: Path, runs: Path | None = None, *, of_user: bool = True) -> Places:
    """Return where the project and its runs are now and, with `of_user`, the home and the temporary folder."""
    found: dict[str, str | Path | None] = {}
    if of_user:
        found = {"tmp": os.environ.get("TMPDIR") or "/tmp", "home": os.path.expanduser("~")}
    found |= {"runs": runs, "root": root}
    forms = (("", os.path.abspath), ("real ", os.path.realpath))
    return {prefix + role: str(form(path)) for role, path in found.items() if path for prefix, form in forms}


class Relocation:
    """Maps the places of earlier starts to the present ones. It is false if nothing has moved.

    A folder that `is_literal` stays: the script spells it out, and so means the same path on every machine.
    """

    def __init__(
        self,
        earlier: Iterable[Mapping[str, str]] = (),
        now: Mapping[str, str] | None = None,
        is_literal: Callable[[str], bool] = lambda folder: False,
    ) -> None:
        now = now or {}
        self._present = {folder: folder for folder in now.values()}
        self._starts: list[dict[str, str]] = []
        for then in earlier:
            pairs = {old: now[role] for role, old in then.items() if role in now and os.sep not in (old, now[role])}
            moves = {old: old if old == new or is_literal(old) else new for old, new in pairs.items()}
            if any(old != new for old, new in moves.items()) and moves not in self._starts:
                self._starts.append(moves)
        self._moves = self._present | {old: new for moves in self._starts for old, new in moves.items()}

    def __bool__(self) -> bool:
        return bool(self._starts)

    def forward(self, value: Any) -> Any:
        """Return a string, a path, or built-in containers of them, as they would read if they had been made here."""
        return _Translation(self._moves).of(value) if self else value

    def backward(self, value: Any) -> Iterator[Any]:
        """Yield the value as it would have read at each earlier start that was somewhere else."""
        for moves in self._starts:
            yield _Translation(self._present | {new: old for old, new in moves.items()}).of(value)


class _Translation:
    """Changes only a text that begins with a whole folder. A container with no such text is returned as it is."""

    def __init__(self, moves: dict[str, str]) -> None:
        self._moves, self._folders = moves, tuple(sorted(moves, key=len, reverse=True))

    def of(self, value: Any) -> Any:
        cls = type(value)
        if cls is str:
            return self._of_text(value)
        if issubclass(cls, PurePath):
            return value if (moved := self._of_text(text := str(value))) is text else cls(moved)
        if cls is not dict and cls is not deque and cls not in _SEQUENCES:
            return value
        before = list(value.items() if cls is dict else value)
        after = [self.of(item) for item in before]
        if all(new is old for new, old in zip(after, before, strict=True)):
            return value
        return deque(after, value.maxlen) if cls is deque else cls(after)

    def _of_text(self, text: str) -> str:
        for old in self._folders if text.startswith(self._folders) else ():
            if text.startswith(old) and text[len(old) : len(old) + 1] in ("", os.sep):
                return text if self._moves[old] == old else self._moves[old] + text[len(old) :]
        return text

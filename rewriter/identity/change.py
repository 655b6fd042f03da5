"""The reason why a start of the script is not the same run as an earlier one."""

from __future__ import annotations

from typing import Literal

Cause = Literal["command", "ranks", "seed", "variable", "code", "file"]


class Change(str):
    """A sentence for the user. Code that acts on the reason tests `cause`, and never the text."""

    cause: Cause

    def __new__(cls, cause: Cause, text: str) -> Change:
        change = super().__new__(cls, text)
        change.cause = cause
        return change

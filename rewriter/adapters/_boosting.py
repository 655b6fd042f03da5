"""What XGBoost and LightGBM share: both sample rows and columns from RNGs that lie in C++, out of any model file.

So a round that may follow a resume is seeded anew, from the model's own seed and the round's number. Those are the
rounds of a model that has been at a safe point. One that a library trains within a single step is left as it is.
"""

from __future__ import annotations

import weakref
from typing import Any

from rewriter.plugin import Host, derive, frames

RESTORED = -1


class Rounds:
    """Knows the step at which each of a library's models was first trained."""

    def __init__(self, host: Host, library: str) -> None:
        self._host, self._library = host, library
        self.first_steps = weakref.WeakKeyDictionary[Any, int]()
        self._has_told = False

    def may_follow_resume(self, booster: Any) -> bool:
        """Call this before each round."""
        host = self._host
        if self.first_steps.setdefault(booster, host.step) != host.step:
            return True
        return host.in_loop and not self._is_called_by_library()

    def _is_called_by_library(self) -> bool:
        for frame in frames():
            if self._host.owns(frame):
                break
            is_theirs = str(frame.f_globals.get("__name__")).startswith(f"{self._library.lower()}.")
            if is_theirs and frame.f_code.co_name in ("train", "cv"):
                return True
        return False

    def seed(self, own_seed: object, *labels: object) -> int:
        if not self._has_told:
            self._has_told = True
            self._host.say(
                f"{self._library}'s sampling is seeded anew for each round, so that it can be resumed; "
                "the model is not the one that the script gives without us"
            )
        return derive(str(own_seed), self._library, *labels) % 2**30

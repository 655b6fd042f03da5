"""Tell how the script ended. Python gives an exit handler neither the status nor the exception."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from rewriter.engine.session import Session
from rewriter.messages import Stop

_RETURNS = ("RETURN_VALUE", "RETURN_CONST")


def _operation(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def is_leaving(frame: FrameType) -> bool:
    """Tell whether a frame that drops a loop's iterator does so for a `break` or a `return`, and not to raise."""
    return _operation(frame) in ("POP_TOP", "POP_ITER", *_RETURNS)


class Ending:
    """Watches the script whose top-level frame is `main`."""

    def __init__(self, session: Session, main: FrameType) -> None:
        self._session, self._main = session, main
        self._statuses: list[Any] = []
        session.process.patcher.wrap(sys, "exit", self._exit)

    def _exit(self, original: Callable[..., Any], status: Any = None) -> None:
        self._statuses.append(status)
        original(status)

    def was_normal(self) -> bool:
        """Tell, in an exit handler, whether the script came to its end or exited with status 0."""
        if _operation(self._main) in _RETURNS and self._main.f_globals.get("__name__") == "__main__":
            return True
        if hasattr(sys, "last_value") or Stop.was_raised:
            return False
        if self._statuses:
            return self._statuses[-1] in (None, 0)
        # `raise SystemExit(main())` hides its status, so go by the way in which the training was left.
        session = self._session
        return not session.left_by_error and all(_operation(loop.frame) in _RETURNS for loop in session.active)

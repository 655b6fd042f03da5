"""Tell how the script ended. Python gives an exit handler neither the status nor the exception."""

from __future__ import annotations

import atexit
import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from rewriter.messages import Stop

if TYPE_CHECKING:
    from rewriter.engine.session import Session

_RETURNS = ("RETURN_VALUE", "RETURN_CONST")


def _operation(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def is_leaving(frame: FrameType) -> bool:
    """Tell whether a frame that drops a loop's iterator does so for a `break` or a `return`, and not to raise."""
    return _operation(frame) in ("POP_TOP", "POP_ITER", *_RETURNS)


def install(session: Session, main: FrameType | None) -> None:
    statuses: list[Any] = []

    def exit(original: Callable[..., Any], status: Any = None) -> None:
        statuses.append(status)
        original(status)

    def ended_normally() -> bool:
        if main is not None and _operation(main) in _RETURNS and main.f_globals.get("__name__") == "__main__":
            return True
        if hasattr(sys, "last_value") or Stop.was_raised:
            return False
        if statuses:
            return statuses[-1] in (None, 0)
        # `raise SystemExit(main())` hides its status, so go by the way in which the training was left.
        return not session.left_by_error and all(_operation(loop.frame) in _RETURNS for loop in session.active)

    def at_exit() -> None:
        if session.process.session is not session:
            return  # A forked child.
        signals = session.signals
        session.exited_cleanly = ended_normally() and not (signals.stopped or signals.noticed)
        normal = session.exited_cleanly and not session.top.pending
        session.active.clear()
        if signals.pending:
            signals.deliver(main)
        session.close(finished=normal)

    session.process.patcher.wrap(sys, "exit", exit)
    atexit.register(at_exit)

"""What the runtime says. It goes to standard error, never to the script's output."""

from __future__ import annotations

import os
import sys
from time import monotonic

from rewriter import debug
from rewriter.errors import DetrainError


def say(text: str) -> None:
    with debug.suppress(Exception):  # A closed or full stream must not end the training.
        stream = sys.__stderr__ if sys.stderr is None else sys.stderr
        stream.write(f"detrain: {text}\n")  # type: ignore[union-attr]
        stream.flush()  # type: ignore[union-attr]


def told(error: BaseException) -> str:
    """Put an exception on one line, with the place where it was raised."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    place = f" in {os.path.basename(last.tb_frame.f_code.co_filename)}:{last.tb_lineno}" if last else ""
    return f"{error!r}{place}"


def some(names: list[str], most: int) -> str:
    """List the first few names, and count the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


class Stop(SystemExit):
    """Ends the process with status 2 and no traceback, past the script's `except Exception`."""

    was_raised = False
    """An exit handler is told no status, and must not take this end for that of a finished run."""


def stop(error: DetrainError | str) -> Stop:
    """Report an error, and return the exception to raise."""
    say(f"error: {error}")
    Stop.was_raised = True
    return Stop(2)


class Progress:
    """A line that rewrites itself on a terminal, once the work has taken a while."""

    def __init__(self, doing: str) -> None:
        self._doing = doing
        self._next = float("inf")
        with debug.suppress(Exception):  # The script may have closed the stream, or put anything in its place.
            if sys.stderr and sys.stderr.isatty():
                self._next = monotonic() + 1
        self._shown = False
        self._done = self.total = 0

    def advance(self, count: int) -> None:
        """Add to what is done of `total`."""
        self._done += count
        self(self._done, self.total)

    def __call__(self, done: int, total: int) -> None:
        if monotonic() >= self._next:
            self._next, self._shown = monotonic() + 0.2, True
            self._write(f"\rdetrain: {self._doing}: {min(100, 100 * done // max(total, 1))}%")

    def _write(self, text: str) -> None:
        with debug.suppress(Exception):
            sys.stderr.write(text)
            sys.stderr.flush()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            self._write("\r\033[K")

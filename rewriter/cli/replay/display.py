"""What `replay` writes: rows or the script's own output, and at a terminal a line of progress."""

import json
import re
import sys
from time import monotonic
from typing import Any

from rewriter.cli.console import show, tell
from rewriter.diagnose.replay.plot import Plot

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
"""A tab or a line's end would break the table, and an escape code the terminal."""
_REDRAW_SECONDS = 0.1


class Display:
    def __init__(self, expressions: list[str], as_json: bool, plot: Plot | None) -> None:
        self._expressions, self._as_json, self._plot = expressions, as_json, plot
        self._said: set[str] = set()
        self._last_row = 0
        self._total: int | None = None
        self._shows_progress = self._is_drawn = False
        self._is_in_line = False
        """The script's output has left a line unfinished, as its own progress bar does."""
        self._next_draw = 0.0

    def begin(self, total: int | None, *, quietly: bool) -> None:
        self._total, self._shows_progress = total, sys.stderr.isatty() and not quietly

    def row(self, step: int, texts: list[str], values: list[Any]) -> None:
        if not texts or step <= self._last_row:  # A step may be replayed a second time for the debugger.
            return
        self.clear()
        if self._as_json:
            show(json.dumps({"step": step, "values": dict(zip(self._expressions, values, strict=True))}))
        else:
            for cells in (*[["step", *self._expressions]] * (not self._last_row), [str(step), *texts]):
                show("\t".join(_CONTROLS.sub(lambda found: ascii(found[0])[1:-1], cell) for cell in cells))
        self._last_row = step
        if self._plot:
            self._plot.add(step, values)

    def output(self, data: bytes, *, is_error: bool) -> None:
        self.clear()
        stream = sys.stderr if is_error else sys.stdout
        stream.flush()
        stream.buffer.write(data)
        stream.buffer.flush()
        if is_error or stream.isatty():
            self._is_in_line = not data.endswith(b"\n")

    def say(self, text: str) -> None:
        if text not in self._said:  # Each job would say it.
            self._said.add(text)
            self.end_line()
            tell(text, "yellow" if text.startswith("warning") else None)

    def progress(self, done: int) -> None:
        sys.stdout.flush()
        if self._shows_progress and not self._is_in_line and monotonic() >= self._next_draw:
            line = f"{done} of {self._total or '?'} steps run" if done else "starting"
            print(f"\r{line}\033[K", end="", file=sys.stderr, flush=True)
            self._is_drawn, self._next_draw = True, monotonic() + _REDRAW_SECONDS

    def clear(self) -> None:
        if self._is_drawn:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
            self._is_drawn = False

    def end_line(self) -> None:
        """Make room for a message."""
        self.clear()
        if self._is_in_line:
            tell("")
            self._is_in_line = False

    def finish(self) -> None:
        for text in self._plot.write() if self._plot else ():
            tell(f"note: `{text}` gave no numbers, so it is not drawn")

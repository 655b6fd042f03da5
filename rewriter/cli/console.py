"""Where the command line writes: results to standard output, messages to standard error."""

import os
import sys
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.console import Console


def err() -> "Console":
    return _console(sys.stderr)


def show(text: str, style: str | None = None) -> None:
    """Write one line of results, exactly as given."""
    _write(sys.stdout, text, style)


def tell(text: str, style: str | None = None) -> None:
    """Write one line of a message, exactly as given."""
    _write(sys.stderr, text, style)


def wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (stream.isatty() and os.environ.get("TERM") != "dumb")


def _write(stream: TextIO, text: str, style: str | None) -> None:
    # Plain output spares hooks and pipes the import of rich.
    if style and wants_colour(stream):
        _console(stream).print(text, style=style, markup=False)
    else:
        print(text, file=stream)


def _console(stream: TextIO) -> "Console":
    from rich.console import Console

    # rich's own reading of NO_COLOR keeps bold and dim; with no colour system there are no escapes at all.
    if wants_colour(stream):
        return Console(file=stream, force_terminal=True, highlight=False, emoji=False, soft_wrap=True)
    return Console(file=stream, color_system=None, highlight=False, emoji=False, soft_wrap=True)

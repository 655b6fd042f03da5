"""Sizes, ages, tables and progress, as people read them."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

from rewriter.cli.console import err, show
from rewriter.diagnose.table import table as aligned


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} {unit}" if unit == "B" or count >= 99.95 else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def age(moment: float | None) -> str:
    if moment is None:
        return "?"
    seconds = max(0.0, time.time() - moment)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"


def timestamp(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment).astimezone().isoformat(timespec="seconds")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def plain(value: object) -> str:
    """Return stored text in a form that cannot send control codes to the terminal."""
    if isinstance(value, list):
        return ", ".join(map(plain, value))
    text = "?" if value is None else str(value)
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def table(headings: Sequence[str], rows: Sequence[Sequence[object]], *, right: Sequence[str] = ()) -> None:
    """Print aligned columns. Cells are never wrapped or cut, so that names can be copied and searched for."""
    cells = ([plain(cell) for cell in row] for row in rows)
    for index, line in enumerate(aligned(headings, cells, right=[headings.index(name) for name in right])):
        show(f"  {line}".rstrip(), None if index else "dim")


def as_json(value: dict[str, Any]) -> None:
    show(json.dumps(value, indent=2))


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Give a callback for bytes done and in all, which draws a bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.progress import BarColumn, DownloadColumn, Progress

    with Progress("{task.description}", BarColumn(), DownloadColumn(), console=err(), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)

"""Let an adapter patch its library only for a project whose source needs that."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import TYPE_CHECKING, Any

from rewriter import debug
from rewriter.script.project import read_bytes

if TYPE_CHECKING:
    from rewriter.process import Process


def when_source_has(process: Process, needs: dict[re.Pattern[bytes], Callable[[Process], None]]) -> None:
    """Call each function once, as soon as its pattern is found in a module that is loaded or about to run."""

    def search(source: bytes) -> None:
        for pattern in [pattern for pattern in needs if pattern.search(source)]:
            needs.pop(pattern)(process)

    def scan(file: str) -> None:
        with debug.suppress(OSError):
            search(read_bytes(file) if needs else b"")

    def get_code(original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        if process.project.owns(loader.path):
            scan(loader.path)
        return original(loader, name)

    process.patcher.wrap(SourceFileLoader, "get_code", get_code)
    for file in (process.project.script, *(vars(each).get("__file__") for each in process.project.modules().values())):
        scan(file or "")
    process.patcher.insert(process.scanners, search)
    for source in process.cells:
        search(source)


def scan_cell(process: Process, source: bytes) -> None:
    """Search a notebook's cell that is about to run, now and for the adapters that are installed later."""
    process.cells.append(source)
    for search in list(process.scanners):
        search(source)

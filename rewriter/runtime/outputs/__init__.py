"""The files that the script writes are state too. docs/output-files.md tells what users can rely on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rewriter.runtime.outputs import objects
from rewriter.runtime.outputs.journal import Journal
from rewriter.runtime.outputs.keeper import Keeper

if TYPE_CHECKING:
    from rewriter.runtime.process import Process

__all__ = ["before_each_link", "install", "is_following", "plain_file", "writing"]


def install(process: Process) -> None:
    keeper = _keeper(process)
    files = objects.register(process, keeper.watch if keeper else None)
    if keeper:
        keeper.watch.install()
        keeper.after_restore = files.settle
        process.add_ambient("outputs", keeper.read, keeper.write)
        process.on_import("http.client", lambda client: _note_downloads(keeper, client))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=keeper.forked)
    process.add_ambient("open files", lambda: None, lambda _: None if keeper else files.settle())


@contextlib.contextmanager
def writing(process: Process, path: Any, *, in_place: bool = False, stays_open: bool = False) -> Iterator[None]:
    """Surround a library's call that writes a file from C, which Python does not hear of. Other values are ignored."""
    keeper = _keeper(process)
    if keeper is None or not isinstance(path, (str, bytes, os.PathLike)):
        yield
        return
    with keeper.watch.changing(path, "open", Journal.will_update if in_place else Journal.will_replace) as found:
        yield
    if found is not None:
        keeper.watch.attempt(lambda journal: journal.maybe_held.add(found) if stays_open else journal.seal(found))


def plain_file(path: str, mode: str) -> Any:
    """Open a file for a library that only ever adds whole records to it, so that it can be cut at any link."""
    return open(path, mode)


def before_each_link(process: Process, flush: Callable[[], None]) -> None:
    """Have a library write out what it has queued, before the files are recorded or restored."""
    if keeper := _keeper(process):
        keeper.flushers.append(flush)


def is_following(process: Process) -> bool:
    """It holds in a child process too, which may yet turn out to be a rank."""
    return process.settings.outputs


def _keeper(process: Process) -> Keeper | None:
    """An adapter asks before `install` if its library was imported ahead of our header."""
    keeper = next((observer for observer in process.observers if isinstance(observer, Keeper)), None)
    if keeper is None and is_following(process):
        process.observers.append(keeper := Keeper(process))
    return keeper


def _note_downloads(keeper: Keeper, client: ModuleType) -> None:
    def request(
        original: Callable[..., None], connection: Any, method: str, url: str, *args: Any, **kwargs: Any
    ) -> None:
        if method == "GET" and isinstance(url, str):
            keeper.watch.scope.fetched.add(url.partition("?")[0].rpartition("/")[2])
        original(connection, method, url, *args, **kwargs)

    keeper.process.patcher.wrap(client.HTTPConnection, "putrequest", request)

"""The files that the script writes are state too. docs/output-files.md tells what users can rely on.

While a script runs, `hooks` announces its calls to a `tracker`, which writes the `journal` and makes `backups`, and
`discovery` finds what no call announced. To go back, `plans` says what each path should hold and `rollback` makes it
so. `start` and `resume` tie that to a run; `verify` and `trace` use the same parts with a scratch journal.
"""

from __future__ import annotations

import functools
import importlib
import os
import shutil
from collections.abc import Callable, Collection
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rewriter.outputs import calls, objects
from rewriter.outputs.handles import Holder
from rewriter.outputs.hooks import resolve
from rewriter.outputs.resume import OutputFiles
from rewriter.outputs.tracker import Tracker
from rewriter.patching.patcher import Patcher

if TYPE_CHECKING:
    from rewriter.process import Process

__all__ = ["before_each_link", "hold", "install", "is_following", "plain_file", "release"]


def install(process: Process) -> None:
    files, patcher = _output_files(process), process.patcher
    opened = objects.register(process, files.hooks if files else None)
    if files:
        files.hooks.install(patcher, process.on_import)
        importlib.import_module("rewriter.adapters.probes.writers").install(files.hooks, patcher, process.on_import)
        files.after_restore = opened.settle
        process.handlers.register_plain(calls.StandIn)
        process.add_global_state("outputs", files.read, files.write)
        patcher.wrap(shutil, "rmtree", files.remove_tree)
        process.on_import("http.client", lambda client: _note_downloads(files, client))
        for name, call in (("start", files.starting_process), ("join", files.hooks.join_process)):
            process.on_import("multiprocessing.process", functools.partial(_wrap_process, patcher, name, call))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=files.forked)
    process.add_global_state("open files", lambda: None, lambda _: None if files else opened.settle())


def hold(process: Process, name: Any, holder: Holder, endings: Collection[str] = ()) -> None:
    """Save and restore a file through the library object that has it open. `endings` name its companions."""

    def add(tracker: Tracker) -> None:
        if (path := resolve(name, None, follow=True)) in tracker.records:
            tracker.hold(path, holder, [path + ending for ending in endings])

    if (files := _output_files(process)) and not files.hooks.is_quiet():
        files.hooks.attempt(add)


def release(process: Process) -> None:
    """A holder has closed its file, so that any later change to it is somebody else's."""
    if (files := _output_files(process)) and not files.hooks.is_quiet():
        files.hooks.attempt(Tracker.release_holders)


def plain_file(path: str, mode: str) -> Any:
    """Open a file for a library that only ever adds whole records to it, so that it can be cut at any link."""
    return open(path, mode)


def before_each_link(process: Process, flush: Callable[[], None]) -> None:
    """Have a library write out what it has queued, before the files are recorded or restored."""
    if files := _output_files(process):
        files.flushers.append(flush)


def is_following(process: Process) -> bool:
    """It holds in a child process too, which may yet turn out to be a rank."""
    return process.settings.outputs


def _output_files(process: Process) -> OutputFiles | None:
    """An adapter asks before `install` if its library was imported ahead of our header."""
    files = next((observer for observer in process.observers if isinstance(observer, OutputFiles)), None)
    if files is None and is_following(process):
        process.observers.append(files := OutputFiles(process))
    return files


def _wrap_process(patcher: Patcher, name: str, call: Callable[..., Any], module: ModuleType) -> None:
    patcher.wrap(module.BaseProcess, name, call)


def _note_downloads(files: OutputFiles, client: ModuleType) -> None:
    def request(
        original: Callable[..., None], connection: Any, method: str, url: str, *args: Any, **kwargs: Any
    ) -> None:
        if method == "GET" and isinstance(url, str):
            files.hooks.scope.fetched.add(url.partition("?")[0].rpartition("/")[2])
        original(connection, method, url, *args, **kwargs)

    files.process.patcher.wrap(client.HTTPConnection, "putrequest", request)

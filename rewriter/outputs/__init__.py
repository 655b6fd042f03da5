"""The files that the script writes are state too. docs/output-files.md tells what users can rely on.

While a script runs
    `hooks` hears of each call that changes a file (`calls`, `writers` and `handles` intercept them, and `scope` says
    which are the script's own). `tracker` records the change in the `journal` before it is made, and puts whatever it
    would destroy among the `backups`. `discovery` finds what C code and child processes wrote with no such call.
At each snapshot of a loop
    `resume.OutputFiles` has the tracker add a mark to the journal, and stores the mark's number in the snapshot.
At a resume
    `start` takes the files back to what the first set-up found. Then, as each snapshot is restored, `OutputFiles`
    takes them to its mark. Both times `plans` says what each path should hold and `rollback` makes it so.
On another machine
    `copies` has stored the files and the journal with each checkpoint. `arrival` fits that journal to the new disk,
    and `rollback` fetches from the copies what it cannot find there.

`verify` and `trace` use the same parts with a scratch journal. These words mean the same throughout:

content     A description of what a path holds (`contents.Content`). A backup is named after its content.
record      The journal's history of one path. Its `origin` is what the path held before the run touched it.
mark        What all recorded paths held at one snapshot.
settle      To bring a record up to date with the disk, noticing whether somebody else has changed the file.
foreign     Changed by somebody other than the run. Such a file is not rolled back.
away        The state of a journal from the start of a resume to its end. Files may be out of their places.
found       While away, what each path held when the resume began. Giving the resume up puts that back.
kept        A backup that no mark needs, and that stays because it is the only copy of something.
holder      A library's object that has a file open and part of it in memory, such as a database connection.
bystander   A file that the run never wrote, backed up in case a repeated set-up destroys it unseen.
"""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from rewriter.outputs import arrival, departed, objects, writers
from rewriter.outputs.backups import copy as copy_file
from rewriter.outputs.backups import copy_into
from rewriter.outputs.handles import Holder
from rewriter.outputs.hooks import resolve
from rewriter.outputs.resume import OutputFiles
from rewriter.outputs.scope import plain_file
from rewriter.outputs.tracker import Tracker
from rewriter.patching.patcher import Patcher
from rewriter.process import Process

__all__ = [
    "Holder",
    "before_each_snapshot",
    "copy_file",
    "copy_into",
    "hold",
    "install",
    "is_following",
    "leave_alone",
    "plain_file",
    "release",
]


def install(process: Process) -> None:
    """Make open files part of the saved state and, unless that is switched off, follow what the script writes."""
    files, patcher = _output_files(process), process.patcher
    process.observers.append(arrival.Relocator(process))
    opened = objects.register(process, files.hooks if files else None)
    if files:
        files.hooks.install(patcher, process.on_import)
        writers.install(files.hooks, patcher, process.on_import)
        files.after_restore = opened.settle
        process.add_global_state(departed.STATE, files.read, files.write)
        patcher.wrap(shutil, "rmtree", files.remove_tree)
        process.on_import("http.client", lambda client: _note_downloads(files, client))
        for name, call in (("start", files.starting_process), ("join", files.hooks.join_process)):
            process.on_import("multiprocessing.process", functools.partial(_wrap_process, patcher, name, call))
        patcher.at_fork(after_in_child=files.forked)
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


def leave_alone(process: Process, name: Any, is_saved: bool) -> None:
    """Neither follow a file or folder, nor take what is read from it for the run's input."""
    path = os.path.realpath(name)
    process.left_alone.append(path)
    if files := _output_files(process):
        hooks = files.hooks
        hooks.scope.excluded.append(path)
        hooks.attempt(lambda _: hooks.discovery.leave_alone(path, is_saved) if hooks.discovery else None)


def before_each_snapshot(process: Process, flush: Callable[[], None]) -> None:
    """Have a library write out what it has queued, before the files are recorded or restored."""
    process.flushers.append(flush)


def is_following(process: Process) -> bool:
    """Tell whether the script's files are followed. A child process says the same: it may turn out to be a rank."""
    return process.settings.outputs


def _output_files(process: Process) -> OutputFiles | None:
    """Return the process's `OutputFiles`. An adapter may need it before `install`, if its library came first."""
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

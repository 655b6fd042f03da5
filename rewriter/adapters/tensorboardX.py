"""tensorboardX's event files are outputs like any other, with every step in them once."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from tensorboardX import SummaryWriter, event_file_writer, record_writer

from rewriter.plugin import External, Host, Parts, Recipe, debug, plain_file, require


def install(host: Host) -> None:
    host.register(SummaryWriter, WriterHandler())
    if not host.tracks_outputs:
        return
    require(record_writer, "open_file")
    require(SummaryWriter, "_get_file_writer")
    require(event_file_writer, "EventFileWriter")
    writers: weakref.WeakSet[Any] = weakref.WeakSet()

    def open_file(original: Callable[[str], Any], path: str) -> Any:
        if "://" in path:
            return original(path)
        # Files are named by the second, so one that the loop opens again may get the name of the one before the kill.
        return plain_file(path, "ab" if host.in_loop and os.path.exists(path) else "wb")

    def begin(original: Callable[..., None], writer: Any, *args: Any, **kwargs: Any) -> None:
        original(writer, *args, **kwargs)
        writers.add(writer)

    def add_event(original: Callable[..., None], writer: Any, event: Any) -> None:
        """The library's `flush` does not wait for its queue, so events go past it. A child process still needs it."""
        if writer in writers and not writer._closed:
            writer._ev_writer.write_event(event)
        else:
            original(writer, event)

    def add_hparams(original: Callable[..., None], writer: Any, *args: Any, **kwargs: Any) -> None:
        writer._get_file_writer()  # Only this method expects one to be open, which is not so after `new_writer`.
        original(writer, *args, **kwargs)

    def flush() -> None:
        for writer in list(writers):
            with debug.suppress(OSError, ValueError):  # It has been closed.
                writer.flush()

    host.wrap(record_writer, "open_file", open_file)
    host.wrap(event_file_writer.EventFileWriter, "__init__", begin)
    host.wrap(event_file_writer.EventFileWriter, "add_event", add_event)
    host.wrap(SummaryWriter, "add_hparams", add_hparams)
    host.observe(flush=flush, forked=lambda _: writers.clear())


class WriterHandler(External):
    """A writer's only state is what it keeps for `export_scalars_to_json`."""

    selective = True

    def read(self, obj: Any) -> Parts:
        return {"scalar_dict": obj.scalar_dict}

    def write(self, obj: Any, parts: Parts) -> None:
        vars(obj).update(parts)

    def recipe(self, obj: Any) -> Recipe:
        return new_writer, (type(obj), str(obj.logdir), obj._filename_suffix, obj._write_to_disk)


def new_writer(cls: Any, folder: str, suffix: str, writes: bool) -> Any:
    """Like a closed writer, it opens a file when it is next used, by when the folder is as it was at the checkpoint."""
    writer = cls.__new__(cls)
    SummaryWriter.__init__(writer, folder, filename_suffix=suffix, write_to_disk=False)
    writer._write_to_disk, writer.file_writer, writer.all_writers = writes, None, None
    return writer

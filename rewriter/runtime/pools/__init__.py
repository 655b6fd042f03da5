"""Each task given to a pool draws from a repeatable stream of its own. docs/pools.md tells what users can rely on."""

from __future__ import annotations

import os
from types import ModuleType
from typing import TYPE_CHECKING

from rewriter.runtime.pools.streams import Library, PerThread, Streams, streams_of

if TYPE_CHECKING:
    from rewriter.runtime.pools.submitting import Submitting
    from rewriter.runtime.process import Process

__all__ = ["Library", "PerThread", "Streams", "install", "streams_of"]


def install(process: Process) -> None:
    streams = streams_of(process)
    process.add_ambient("pools", streams.read, streams.write)
    # First of all, since it waits for tasks that may still draw from the others.
    for name in [name for name in process.ambient if name != "pools"]:
        process.ambient[name] = process.ambient.pop(name)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=streams.forked)
    made: list[Submitting] = []

    def follow(module: ModuleType) -> None:
        from rewriter.runtime.pools import objects, submitting, waiting

        if not made:
            made.append(submitting.Submitting(process))
            process.kinds.register(waiting.Results, objects.Taken())
            process.kinds.register(objects.Ready, objects.Promise())
        if module.__name__ == "concurrent.futures":
            made[0].follow_futures(module)
            process.kinds.register(module.Future, objects.Promise())
        elif module.__name__ == "multiprocessing.pool":
            made[0].follow_multiprocessing(module)
            process.kinds.register(module.Pool, objects.Pool())
            process.kinds.register(module.AsyncResult, objects.Promise())
        else:
            threads = module.__name__.endswith("thread")
            executor = module.ThreadPoolExecutor if threads else module.ProcessPoolExecutor
            made[0].follow_executor(executor, threads=threads)
            process.kinds.register(executor, objects.Pool())

    for name in (
        "concurrent.futures",
        "concurrent.futures.thread",
        "concurrent.futures.process",
        "multiprocessing.pool",
    ):
        process.on_import(name, follow)

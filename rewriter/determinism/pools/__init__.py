"""Each task given to a pool draws from a repeatable stream of its own. docs/pools.md tells what users can rely on."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from rewriter.determinism.pools.streams import PerThreadRng, Streams, TaskRng, streams_of

if TYPE_CHECKING:
    from rewriter.determinism.pools.submitting import Submitting
    from rewriter.process import Process

__all__ = ["PerThreadRng", "Streams", "TaskRng", "install", "streams_of"]


def install(process: Process) -> None:
    streams = streams_of(process)
    process.add_global_state("pools", streams.read, streams.write)
    process.state.wait_for_tasks = streams.wait
    process.patcher.at_fork(after_in_child=streams.forked)
    made: list[Submitting] = []

    def follow(module: ModuleType) -> None:
        from rewriter.determinism.pools import objects, submitting, waiting

        if not made:
            made.append(submitting.Submitting(process))
            process.handlers.register(waiting.Results, objects.ResultsHandler())
            process.handlers.register(objects.Ready, objects.FutureHandler())
        if module.__name__ == "concurrent.futures":
            made[0].follow_futures(module)
            process.handlers.register(module.Future, objects.FutureHandler())
        elif module.__name__ == "multiprocessing.pool":
            made[0].follow_multiprocessing(module)
            process.handlers.register(module.Pool, objects.PoolHandler())
            process.handlers.register(module.AsyncResult, objects.FutureHandler())
        else:
            threads = module.__name__.endswith("thread")
            executor = module.ThreadPoolExecutor if threads else module.ProcessPoolExecutor
            made[0].follow_executor(executor, threads=threads)
            process.handlers.register(executor, objects.PoolHandler())

    for name in (
        "concurrent.futures",
        "concurrent.futures.thread",
        "concurrent.futures.process",
        "multiprocessing.pool",
    ):
        process.on_import(name, follow)

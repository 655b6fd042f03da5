"""The script's own threads are saved where they wait for it, as a prefetching one does at its full queue.

Such a thread runs until it needs the script, whatever the timing. So once it waits, it is in the same state in each
run. docs/threads.md tells what users can rely on.
"""

from __future__ import annotations

import threading

from rewriter.determinism.pools import streams_of
from rewriter.determinism.threads import saving
from rewriter.determinism.threads.crew import Crew
from rewriter.process import Process


def install(process: Process) -> None:
    crew = Crew(process)
    process.observers.append(crew)
    process.state.threads_at_rest = crew.at_rest
    wait_for_pools = process.state.wait_for_tasks

    def wait() -> None:
        wait_for_pools()
        crew.settle()

    process.state.wait_for_tasks = wait
    streams_of(process).next_task_of_thread = crew.next_task
    process.patcher.wrap(threading.Thread, "start", crew.start)
    process.patcher.at_fork(after_in_child=crew.forked)
    process.on_close(crew.release)
    saving.register(process, crew)

"""Samples by name, and the moments at which the runtime saves."""

import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

samples: defaultdict[str, list[float]] = defaultdict(list)
_marks: dict[str, float] = {}


def mark(name: str) -> None:
    _marks[name] = time.perf_counter()


def since(name: str, until: str | None = None) -> float:
    return (_marks[until] if until else time.perf_counter()) - _marks[name]


@contextmanager
def timing(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    samples[name].append(time.perf_counter() - started)


def in_turn(contenders: Mapping[str, Callable[[], object]], turn: int) -> list[tuple[str, Callable[[], object]]]:
    """Return the contenders in an order that moves on by one each round."""
    items = list(contenders.items())
    return items[turn % len(items) :] + items[: turn % len(items)]


def note_commits() -> None:
    """Set the mark `committed` whenever a checkpoint has become durable."""
    from rewriter.process import current
    from rewriter.process.observer import Observer

    class Commits(Observer):
        def committed(self, number: int, seconds: float) -> None:
            mark("committed")

    process = current()
    assert process is not None, "the script is not instrumented"
    process.observers.append(Commits())


def save_next_and_time_the_self_check() -> None:
    """Have the first safe point save, and note the CPU time of each of the self-check's looks as `look`."""
    from rewriter.process import current
    from rewriter.process.observer import Observer

    class Saver(Observer):
        def entered(self, loop: Any) -> None:
            loop.session.schedule.request()

    def timed(look: Callable[[int], None], step: int) -> None:
        started = time.thread_time()
        look(step)
        samples["look"].append(time.thread_time() - started)

    process = current()
    assert process is not None and process.session is not None, "the script is not instrumented"
    process.observers.append(Saver())
    process.patcher.wrap(process.session.check, "_sample", timed)


def await_writer() -> None:
    """Let a save and its pruning end, so that they do not weigh on whatever is measured next."""
    for thread in threading.enumerate():
        if thread.name == "detrain-writer":
            thread.join()


def report(**facts: Any) -> None:
    print(json.dumps({**samples, **facts}), flush=True)


def report_and_die(**facts: Any) -> None:
    """End as a killed process would, leaving the run unfinished."""
    await_writer()
    report(**facts)
    os._exit(0)

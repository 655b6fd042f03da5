"""What the traced copy of a project's module calls. Once the trace is over, these calls do nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, Protocol

from rewriter.diagnose.tracing.detector import LoopDetector


class Listener(Protocol):
    """What these calls need of a `Tracer`."""

    detector: LoopDetector

    def look_for_names(self) -> None: ...


class Open:
    """The one tracer that is open, if any."""

    tracer: ClassVar[Listener | None] = None


def loop(iterable: Any, file: str, line: int) -> Any:
    tracer = Open.tracer
    return _iterate(tracer, iterable, file, line) if tracer else iterable


def _iterate(tracer: Listener, iterable: Any, file: str, line: int) -> Iterator[Any]:
    visit = tracer.detector.enter(file, line, iterable)
    for item in iterable:
        yield item
        tracer.detector.turn(visit)


def enter_while(file: str, line: int) -> None:
    if tracer := Open.tracer:
        tracer.detector.enter(file, line, None)


def turn_while(file: str, line: int) -> bool:
    if (tracer := Open.tracer) and (visit := tracer.detector.visits.get((file, line))):
        tracer.detector.turn(visit)
    return True


def update(code: str, holder: Any = None, part: Any = None) -> None:
    """The statement that follows changes weights: `holder` itself, or the `part` of it."""
    if tracer := Open.tracer:
        tracer.detector.updated(holder, code, part if type(part) in (int, str) else None)


def defined() -> None:
    """A name has been bound at the top of a module, and it may be one that is to be watched."""
    if tracer := Open.tracer:
        tracer.look_for_names()

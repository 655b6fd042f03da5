"""What the traced copy of a project's module calls. Once the trace is over, these calls do nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from rewriter.diagnose.tracing.tracer import Tracer


class Current:
    tracer: ClassVar[Tracer | None] = None


def loop(iterable: Any, file: str, line: int) -> Any:
    tracer = Current.tracer
    return _iterate(tracer, iterable, file, line) if tracer else iterable


def _iterate(tracer: Tracer, iterable: Any, file: str, line: int) -> Iterator[Any]:
    visit = tracer.training.enter(file, line, iterable)
    for item in iterable:
        yield item
        tracer.training.turn(visit)


def enter_while(file: str, line: int) -> None:
    if tracer := Current.tracer:
        tracer.training.enter(file, line, None)


def turn_while(file: str, line: int) -> bool:
    if (tracer := Current.tracer) and (visit := tracer.training.visits.get((file, line))):
        tracer.training.turn(visit)
    return True


def update(code: str, holder: Any = None, part: Any = None) -> None:
    """The statement that follows changes weights: `holder` itself, or the `part` of it."""
    if tracer := Current.tracer:
        tracer.training.updated(holder, code, part if type(part) in (int, str) else None)


def defined() -> None:
    """A name has been bound at the top of a module, and it may be one that is to be watched."""
    if tracer := Current.tracer:
        tracer.look_for_names()

"""Intercept the standard library's calls that tell the time, the process or the host, or give random bytes."""

from __future__ import annotations

import datetime
import enum
import functools
import operator
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from rewriter.cpython import builtin_types
from rewriter.patching.stand_in import StandIn
from rewriter.process import Process
from rewriter.script import stack


class Origin(enum.Enum):
    """What a reading is of, as a warning words it."""

    CLOCK = "the time"
    UUID = "a UUID"
    RANDOM = "random bytes"
    TEMPORARY = "a temporary name"
    PID = "the process id"
    HOST = "the host name"


@dataclass(frozen=True)
class ReadingSource:
    """A function that gives readings."""

    name: str
    origin: Origin
    is_text: bool = False


Take = Callable[[ReadingSource, Any, FrameType], Any]

# For each function, the number of arguments before the one that would give it a time.
_CLOCKS = {"time": 0, "time_ns": 0, "localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_SPELLING = ("ctime", "asctime", "strftime")
_OTHERS = {
    "os": {"urandom": Origin.RANDOM, "getpid": Origin.PID, "uname": Origin.HOST},
    "platform": {"node": Origin.HOST},
    "socket": {"gethostname": Origin.HOST, "getfqdn": Origin.HOST},
    "uuid": {"uuid1": Origin.UUID, "uuid4": Origin.UUID, "uuid7": Origin.UUID},
}
_CLASS_METHODS = {"now": datetime.datetime, "utcnow": datetime.datetime, "today": datetime.date}


class _ClassMethod(StandIn):
    """Stands in for the function of one of `datetime`'s class methods."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.attrgetter(f"{self.__name__}.__func__"), (datetime.datetime,)


@functools.cache
def _class_method(name: str) -> _ClassMethod:
    """There is one for all runs, so that `now = datetime.now` goes on working in the next."""
    return _ClassMethod("datetime", name, vars(_CLASS_METHODS[name])[name])


def install(process: Process, is_setting_up: Callable[[], bool], take: Take) -> list[ReadingSource]:
    """While `is_setting_up()`, send each reading through `take(source, value, caller)`.

    Return the sources that could not be intercepted.
    """
    patcher = process.patcher

    def wrapper(source: ReadingSource, before_time: int | None = None) -> Callable[..., Any]:
        def read(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            value = original(*args, **kwargs)
            if is_setting_up() and (before_time is None or args[before_time:] in ((), (None,))):
                return take(source, value, stack.above(2))
            return value

        return read

    def patch_others(module: ModuleType) -> None:
        for name, origin in _OTHERS[module.__name__].items():
            if hasattr(module, name):
                patcher.stand_in(module, name, wrapper(ReadingSource(name, origin)))

    def patch_temporary(tempfile: ModuleType) -> None:
        # A name that is taken is passed over by `tempfile` itself, so a repeated one can do no harm.
        if names := getattr(tempfile, "_RandomNameSequence", None):
            patcher.wrap(names, "__next__", wrapper(ReadingSource("tempfile", Origin.TEMPORARY)))

    for name, before_time in _CLOCKS.items():
        patcher.stand_in(time, name, wrapper(ReadingSource(name, Origin.CLOCK, is_text=name in _SPELLING), before_time))
    for library in _OTHERS:
        process.on_import(library, patch_others)
    process.on_import("tempfile", patch_temporary)
    if hasattr(random, "_urandom"):  # `secrets` and `SystemRandom` go through this private name.
        patcher.set(random, "_urandom", os.urandom)
    if not builtin_types.available():
        return [ReadingSource(name, Origin.CLOCK) for name in _CLASS_METHODS]
    for name, cls in _CLASS_METHODS.items():
        stand_in = _class_method(name)
        stand_in.redirect(wrapper(ReadingSource(name, Origin.CLOCK)))
        patcher.on_undo(functools.partial(stand_in.redirect, None))
        patcher.set(builtin_types.Writable(cls), name, classmethod(stand_in))
    return []

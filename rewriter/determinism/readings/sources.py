"""Intercept the standard library's calls that tell the time, the process or the host, or give random bytes."""

from __future__ import annotations

import datetime
import enum
import functools
import gc
import operator
import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from rewriter import debug

if TYPE_CHECKING:
    from rewriter.process import Process


class Origin(enum.Enum):
    CLOCK = "the time"
    UUID = "a UUID"
    RANDOM = "random bytes"
    TEMPORARY = "a temporary name"
    PID = "the process id"
    HOST = "the host name"


@dataclass(frozen=True)
class Source:
    name: str
    origin: Origin
    is_text: bool = False


Gate = Callable[[], bool]
Take = Callable[[Source, Any, FrameType], Any]

# For each function, the number of arguments before the one that would give it a time.
_CLOCKS = {"time": 0, "time_ns": 0, "localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_SPELLING = ("ctime", "asctime", "strftime")
_OTHERS = {
    "os": {"urandom": Origin.RANDOM, "getpid": Origin.PID, "uname": Origin.HOST},
    "platform": {"node": Origin.HOST},
    "socket": {"gethostname": Origin.HOST, "getfqdn": Origin.HOST},
    "uuid": {"uuid1": Origin.UUID, "uuid4": Origin.UUID, "uuid7": Origin.UUID},
}


class Hook(functools.partial[Any]):
    """Stands in for a built-in function. Like that, it is pickled by name, and a class does not bind it as a method."""

    __name__: str

    def __get__(self, instance: object, owner: type | None = None) -> Hook:
        return self

    def __reduce__(self) -> str:
        return self.__name__


class _MethodHook(Hook):
    """Stands in for a class method of `datetime`."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return MethodType(self, owner or type(instance))

    def __reduce__(self) -> Any:
        return operator.attrgetter(f"{self.__name__}.__func__"), (datetime.datetime,)


def install(process: Process, is_setting_up: Gate, take: Take) -> None:
    """While `is_setting_up()`, each reading goes through `take(source, value, caller)`."""

    def intercept(original: Callable[..., Any], source: Source, before_time: int | None = None) -> Callable[..., Any]:
        def read(*args: Any, **kwargs: Any) -> Any:
            value = original(*args, **kwargs)
            if is_setting_up() and (before_time is None or args[before_time:] in ((), (None,))):
                return take(source, value, sys._getframe(1))
            return value

        return functools.update_wrapper(read, original)

    def hook(module: ModuleType, name: str, source: Source, before_time: int | None = None) -> None:
        if original := getattr(module, name, None):
            stand_in = functools.update_wrapper(Hook(intercept(original, source, before_time)), original)
            stand_in.__module__, stand_in.__name__ = module.__name__, name
            process.patcher.set(module, name, stand_in)

    def hook_others(module: ModuleType) -> None:
        for name, origin in _OTHERS[module.__name__].items():
            hook(module, name, Source(name, origin))

    def hook_temporary(tempfile: ModuleType) -> None:
        # A name that is taken is passed over by `tempfile` itself, so a repeated one can do no harm.
        if names := getattr(tempfile, "_RandomNameSequence", None):
            process.patcher.set(names, "__next__", intercept(names.__next__, Source("tempfile", Origin.TEMPORARY)))

    for name, before_time in _CLOCKS.items():
        hook(time, name, Source(name, Origin.CLOCK, is_text=name in _SPELLING), before_time)
    for library in _OTHERS:
        process.on_import(library, hook_others)
    process.on_import("tempfile", hook_temporary)
    if hasattr(random, "_urandom"):  # `secrets` and `SystemRandom` go through this private name.
        process.patcher.set(random, "_urandom", os.urandom)
    for cls, name in ((datetime.datetime, "now"), (datetime.datetime, "utcnow"), (datetime.date, "today")):
        # Without `ctypes`, as on another interpreter, these readings are not repeated.
        with debug.suppress(ImportError, AttributeError, TypeError):
            original = vars(cls)[name]
            method = _MethodHook(intercept(original, Source(name, Origin.CLOCK)))
            process.patcher.set(_Builtin(cls), name, functools.update_wrapper(method, original))


class _Builtin:
    """Lets the patcher set an attribute of a class written in C.

    A subclass in the place of `datetime` would change what `isinstance`, `pickle` and compiled libraries see.
    """

    __slots__ = ("_cls",)
    _cls: type

    def __init__(self, cls: type) -> None:
        object.__setattr__(self, "_cls", cls)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return gc.get_referents(vars(self._cls))[0]  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        import ctypes

        forget_lookups = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
        vars(self)[name] = value
        forget_lookups(self._cls)

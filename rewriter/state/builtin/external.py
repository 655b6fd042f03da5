"""Objects that belong to the world outside training: locks, threads, sockets, loggers, caches.

A resume leaves them as set-up made them. Each either holds no training state, or is named in a warning if it changes.
"""

from __future__ import annotations

import contextvars
import functools
import logging
import os
import re
import threading
from collections.abc import Callable
from typing import Any

from rewriter import debug
from rewriter.state.builtin.code import imported, is_importable
from rewriter.state.builtin.instances import Instance, attributes, blank
from rewriter.state.builtin.pickled import Constant
from rewriter.state.handler import Disposable, External, Parts, Recipe, TypeHandler, Unsavable

STATELESS = (
    # The interpreter's machinery.
    "__future__ _abc _frozen_importlib _frozen_importlib_external _io _thread _weakrefset concurrent importlib "
    "multiprocessing.context multiprocessing.pool warnings weakref "
    # What only takes output or measures this process: logging, progress, profiles and experiment tracking.
    "_lsprof absl.logging aim alive_progress cProfile clearml comet_ml logging loguru mlflow neptune progressbar "
    "psutil pygame rich sacred structlog tensorboard tensorboardX visdom wandb"
)
"""Modules whose objects hold nothing that the script computes with."""

OURS = "engine identity.inputs identity.run plugin process state.baseline state.context"
"""Our own packages and modules whose objects the walk must not enter. It meets them in the closures of patches."""

CONNECTIONS = (
    "_asyncio _contextvars _multiprocessing _socket _ssl asyncio http multiprocessing requests select selectors socket "
    "ssl subprocess tempfile threading urllib urllib3"
)
"""Modules whose objects connect the script to a thread, a process or a server, or put threads in order."""

DATA = (
    "asyncio.queues multiprocessing.managers.Namespace multiprocessing.shared_memory.ShareableList pygame.color "
    "pygame.Color pygame.FRect pygame.math pygame.Rect pygame.rect pygame.sprite rich.table rich.text rich.tree "
    "subprocess.CompletedProcess wandb.sdk.data_types.table _io.BytesIO _io.StringIO"
)
"""The modules and classes among all those that do hold data. They are saved like any other object."""

_DRAWS = re.compile("rand|normal|uniform|choice|shuffle|permutation|integers|bernoulli")


class Recreated(External):
    """For an object that is as good new as old, such as a lock. `make(obj)` returns its recipe."""

    def __init__(self, make: Callable[[Any], Recipe]) -> None:
        self.make = make

    def recipe(self, obj: Any) -> Recipe:
        return self.make(obj)


def new_lock(name: str) -> Any:
    return getattr(threading, name)()


def new_event(is_set: bool) -> threading.Event:
    event = threading.Event()
    if is_set:
        event.set()
    return event


class Cache(External):
    """Weak containers and thread-local ones. Libraries' are caches, and a resume finds them as set-up left them."""

    def __init__(self, contents: Callable[[Any], object] = bool) -> None:
        self._contents = contents

    def unreadable(self, obj: Any) -> str | None:
        return f"what a {type(obj).__name__} holds is not saved" if self._contents(obj) else None

    def recipe(self, obj: Any) -> Recipe:
        return (type(obj), ()) if type(obj).__module__ in ("weakref", "_weakrefset", "_thread") else super().recipe(obj)


class Memo(External):
    """A function under `functools.cache`. Its results are worked out again after a resume, which suits a pure one."""

    incidental = False

    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self._is_users = is_users

    def recipe(self, obj: Any) -> Recipe:
        if is_importable(obj):
            return imported, (obj.__module__, obj.__qualname__)
        settings = obj.cache_parameters()
        return new_memo, (obj.__wrapped__, settings["maxsize"], settings["typed"])

    def unreadable(self, obj: Any) -> str | None:
        code = getattr(obj.__wrapped__, "__code__", None)
        if (
            code
            and self._is_users(code.co_filename)
            and obj.cache_info().currsize
            and any(map(_DRAWS.match, code.co_names))
        ):
            return "it caches what it draws at random, and a cache cannot be filled again"
        return None


def new_memo(function: Any, size: int | None, typed: bool) -> Any:
    return functools.lru_cache(size, typed)(function)


class SimpleQueue(External):
    """It shows only how many items it holds. Most often it takes a logger's records to a thread, and is empty."""

    def unreadable(self, obj: Any) -> str | None:
        return None if obj.empty() else "what waits in it cannot be read without taking it out"

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), ()


class Connection(External):
    """A socket, a pipe or the like. One that the loop has opened cannot be made again, so it is named while open."""

    def recipe(self, obj: Any) -> Recipe:
        if is_closed(obj):
            raise Disposable
        raise Unsavable(f"a {type(obj).__name__} that was made inside the loop cannot be made again")


def is_closed(obj: Any) -> bool:
    for ask in (
        lambda: obj.closed is True,
        lambda: obj.is_closed(),
        lambda: obj.fileno() < 0,
        lambda: obj.returncode is not None,
        lambda: obj.done(),
        lambda: obj.exitcode is not None,
        lambda: obj._closed is True,
        lambda: not obj._finalizer.alive,
    ):
        with debug.suppress(Exception):  # Each class has its own word for it.
            if ask() is True:
                return True
    return False


class Watched(Connection):
    """It cannot be saved, but `evidence` tells when the loop has changed it. Only then is it named."""

    def __init__(self, evidence: Callable[[Any], object], reason: str) -> None:
        self._evidence, self._reason = evidence, reason

    def fixed(self, obj: Any) -> object:
        return is_closed(obj) or (self._evidence(obj),)

    def recipe(self, obj: Any) -> Recipe:
        raise Disposable if is_closed(obj) else Unsavable(self._reason)

    def unreadable(self, obj: Any) -> str | None:
        return None


def _temporary_contents(file: Any) -> object:
    found: list[object] = []
    for ask in (file.tell, lambda: os.stat(file.name).st_mtime_ns):
        with debug.suppress(OSError, TypeError, ValueError):
            found.append(ask())
    return found


class Program(Connection):
    def unreadable(self, obj: Any) -> str | None:
        if getattr(obj, "stdout", None) is None or obj.stdout.closed or obj.poll() is not None:
            return None
        return "the script reads from this program, whose state is its own"

    def recipe(self, obj: Any) -> Recipe:
        if getattr(obj, "stdin", None) is None:  # Started and left to itself.
            raise Disposable
        return super().recipe(obj)


class Event(External):
    """An event, of threads or of processes."""

    selective = True

    def __init__(self, make: Callable[[bool], Any]) -> None:
        self._make = make

    def read(self, obj: Any) -> Parts:
        return {"@": obj.is_set()}

    def write(self, obj: Any, parts: Parts) -> None:
        if "@" in parts:  # State 1 has no parts here.
            obj.set() if parts["@"] else obj.clear()

    def recipe(self, obj: Any) -> Recipe:
        return self._make, (False,)


class ContextVariable(External):
    def read(self, obj: Any) -> Parts:
        return {"@": obj.get()} if obj in contextvars.copy_context() else {}

    def write(self, obj: Any, parts: Parts) -> None:
        if "@" in parts:
            obj.set(parts["@"])

    def recipe(self, obj: Any) -> Recipe:
        raise Unsavable("a context variable that was made inside the loop cannot be made again")


class Logger(External):
    """What the loop may change of a logger: how much it lets through, and the files that it writes to."""

    selective = True
    _SETTINGS = ("level", "propagate", "disabled")

    def read(self, obj: Any) -> Parts:
        files = [handler for handler in obj.handlers if type(handler) is logging.FileHandler]
        return {**dict(enumerate(files)), **{name: getattr(obj, name) for name in self._SETTINGS}}

    def write(self, obj: Any, parts: Parts) -> None:
        if not parts:  # As in state 1.
            return
        files = [handler for key, handler in parts.items() if type(key) is int and handler]
        kept = [each for each in obj.handlers if type(each) is not logging.FileHandler or each in files]
        obj.handlers = kept + [handler for handler in files if handler not in kept]
        obj.propagate, obj.disabled = parts["propagate"], parts["disabled"]
        obj.setLevel(parts["level"])

    def recipe(self, obj: Any) -> Recipe:
        return logging.getLogger, (obj.name,)


class LogFile(External):
    def recipe(self, obj: Any) -> Recipe:
        if type(obj) is not logging.FileHandler:
            raise Disposable
        path = obj.baseFilename.removeprefix(os.path.join(os.getcwd(), ""))
        return log_file, (path, obj.encoding, obj.level, obj.formatter)


def log_file(path: str, encoding: str | None, level: int, formatter: Any) -> Any:
    """The file is opened at its next line, by when it is as it was at the checkpoint."""
    handler = logging.FileHandler(path, "a", encoding, delay=True)
    handler.setLevel(level)
    handler.setFormatter(formatter)
    return handler


class Thread(Instance):
    """The attributes that a subclass adds are state. How far the thread has run cannot be saved."""

    incidental = True

    def __init__(self, is_users: Callable[[type], bool]) -> None:
        self._is_users = is_users
        self.ignored = frozenset(vars(threading.Thread(name="detrain")))

    def read(self, obj: Any) -> Parts:
        return super().read(obj) if self._is_users(type(obj)) else {}

    def write(self, obj: Any, parts: Parts) -> None:
        if parts:
            super().write(obj, parts)

    def unreadable(self, obj: Any) -> str | None:
        return "a thread's progress cannot be saved" if hasattr(obj, "__next__") and obj.is_alive() else None

    def recipe(self, obj: Any) -> Recipe:
        if obj.is_alive() and self._is_users(type(obj)):
            raise Unsavable("its thread was started inside the loop, and cannot be started again")
        if obj.ident is None or (obj.is_alive() and obj.daemon):
            raise Disposable
        return finished_thread, (type(obj) if self._is_users(type(obj)) else threading.Thread,)


def finished_thread(cls: type) -> Any:
    """Stand in for a thread that the script has only to join."""
    thread = blank(cls)
    threading.Thread.__init__(thread)
    attributes(thread)["run"] = lambda: None
    threading.Thread.start(thread)
    threading.Thread.join(thread)
    del attributes(thread)["run"]
    return thread


def _semaphore(obj: Any) -> Recipe:
    """Its count has no public name. A bounded one is made free, since the threads that held it are gone."""
    return type(obj), (getattr(obj, "_initial_value", getattr(obj, "_value", 1)),)


class Vocabulary(Constant):
    """A tokenizer is too large to compare at each save. All that training adds to one is tokens."""

    def fixed(self, obj: Any) -> object:
        return len(obj.get_added_tokens_decoder()) if hasattr(obj, "get_added_tokens_decoder") else None


def by_name(is_users: Callable[[type], bool]) -> dict[str, TypeHandler | None]:
    """Return handlers by the name of a module or a class, so that none is imported. None is an ordinary object."""
    temporary = Watched(_temporary_contents, "what the loop writes to a temporary file is not kept")
    return {
        **dict.fromkeys(STATELESS.split(), External()),
        **{f"rewriter.{name}": External() for name in OURS.split()},
        **dict.fromkeys(CONNECTIONS.split(), Connection()),
        **dict.fromkeys(DATA.split()),
        "_contextvars.ContextVar": ContextVariable(),
        "_contextvars.Token": External(),
        "logging.Formatter": None,
        "logging.PercentStyle": None,
        "logging.FileHandler": LogFile(),
        "logging.Logger": Logger(),
        "subprocess.Popen": Program(),
        "tempfile._TemporaryFileWrapper": temporary,
        "tempfile.SpooledTemporaryFile": temporary,
        "threading.Barrier": Recreated(lambda barrier: (threading.Barrier, (barrier.parties,))),
        "threading.Condition": Recreated(lambda each: (threading.Condition, (getattr(each, "_lock", None),))),
        "threading.Semaphore": Recreated(_semaphore),
        "threading.Event": Event(new_event),
        "threading.Thread": Thread(is_users),
        "tokenizers.Tokenizer": Vocabulary(),
    }

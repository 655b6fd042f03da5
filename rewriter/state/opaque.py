"""Objects that we cannot see into, and the few of the standard library's that need a word of their own."""

from __future__ import annotations

import functools
import pickle
import queue
import random
import re
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import xxhash

from rewriter.state import stable_ids
from rewriter.state.code import imported, is_importable
from rewriter.state.handler import Disposable, External, Parts, Recipe, TypeHandler, Unsavable
from rewriter.state.instances import Instance, blank

_DRAWS = re.compile("rand|normal|uniform|choice|shuffle|permutation|integers|bernoulli")


class Pickled(TypeHandler):
    """Compared by its pickle, and replaced by a copy once that differs."""

    def _dump(self, obj: Any, aside: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return stable_ids.dumps(obj, aside)
        except Exception as error:
            raise Unsavable(f"a {type(obj).__module__}.{type(obj).__qualname__} cannot be pickled") from error

    def fixed(self, obj: Any) -> object:
        digest = xxhash.xxh3_128()
        digest.update(self._dump(obj, lambda buffer: digest.update(buffer.raw())))
        return digest.hexdigest()

    def recipe(self, obj: Any) -> Recipe:
        return pickle.loads, (self._dump(obj),)


class Decorated(TypeHandler):
    """A callable in C around a function, such as `jax.jit` makes. Its own contents are a cache."""

    def read(self, obj: Any) -> Parts:
        return {"__wrapped__": obj.__wrapped__}

    def recipe(self, obj: Any) -> Recipe:
        return (imported, (obj.__module__, obj.__qualname__)) if is_importable(obj) else PICKLED.recipe(obj)


class Hasher(TypeHandler):
    """From hashlib. It cannot be saved, but its digest shows that the loop has left it alone."""

    def fixed(self, obj: Any) -> object:
        return obj.digest() if obj.digest_size else obj.digest(32)

    def recipe(self, obj: Any) -> Recipe:
        raise Unsavable("a hash that is under way cannot be read")


class ByFunctions(TypeHandler):
    """State that one function takes out and another puts back."""

    def __init__(
        self, save: Callable[[Any], Any], load: Callable[[Any, Any], object], make: Callable[[], Any] | None = None
    ) -> None:
        self.save, self.load, self.make = save, load, make

    def read(self, obj: Any) -> Parts:
        return {"state": self.save(obj)}

    def write(self, obj: Any, parts: Parts) -> None:
        if "state" in parts:
            self.load(obj, parts["state"])

    def order(self, parts: Parts) -> int:
        return 4  # Last, since the user's function may look at any part of what it is given.

    def recipe(self, obj: Any) -> Recipe:
        return (self.make, ()) if self.make else super().recipe(obj)


class Random(Instance):
    def read(self, obj: Any) -> Parts:
        return {**super().read(obj), "@": pickle.dumps(random.Random.getstate(obj), 5)}

    def write(self, obj: Any, parts: Parts) -> None:
        super().write(obj, {name: value for name, value in parts.items() if name != "@"})
        random.Random.setstate(obj, pickle.loads(parts["@"]))


class Error(Instance):
    def read(self, obj: Any) -> Parts:
        return {**super().read(obj), "@": obj.args}

    def write(self, obj: Any, parts: Parts) -> None:
        super().write(obj, {name: value for name, value in parts.items() if name != "@"})
        obj.args = parts.get("@", ())


class Recreated(External):
    """A handle that is as good new as old, such as a lock."""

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


class Table(External):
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


class WeakReference(TypeHandler):
    """Its target is state only where something else holds it, but a new reference must find the same target."""

    def recipe(self, obj: Any) -> Recipe:
        target = weakref.ref.__call__(obj)
        if type(obj) is weakref.WeakMethod and (method := obj()) is not None:
            return weakref.WeakMethod, (method,)
        if target is None or type(obj) is not weakref.ref:
            raise Disposable
        return weakref.ref, (target,)


class Queue(Instance):
    """With no other thread a queue is only a container. With one, what it holds depends on the clock."""

    selective = True

    def unreadable(self, obj: Any) -> str | None:
        waited_on = obj.not_full._waiters if hasattr(obj.not_full, "_waiters") else ()
        if waited_on or (obj.qsize() and any(_is_users(thread) for thread in threading.enumerate())):
            return "another thread fills this queue, and a thread's progress cannot be saved"
        return None

    def read(self, obj: Any) -> Parts:
        return {"queue": obj.queue, "unfinished_tasks": obj.unfinished_tasks}

    def write(self, obj: Any, parts: Parts) -> None:
        vars(obj).update(parts)

    def recipe(self, obj: Any) -> Recipe:
        return new_queue, (type(obj), obj.maxsize)


class SimpleQueue(External):
    """It shows only how many items it holds. Most often it takes a logger's records to a thread, and is empty."""

    def unreadable(self, obj: Any) -> str | None:
        return None if obj.empty() else "what waits in it cannot be read without taking it out"

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), ()


def _is_users(thread: threading.Thread) -> bool:
    return "__main__" in (type(thread).__module__, getattr(getattr(thread, "_target", None), "__module__", None))


def new_queue(cls: type, size: int) -> Any:
    made = blank(cls)
    queue.Queue.__init__(made, size)
    return made


PICKLED, DECORATED = Pickled(), Decorated()
STATE_DICT = ByFunctions(lambda obj: obj.state_dict(), lambda obj, state: obj.load_state_dict(state))


Remade = Recreated  # TEMPORARY

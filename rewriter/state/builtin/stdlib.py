"""The standard library's objects that hold state outside their attributes: RNGs, errors, queues and views."""

from __future__ import annotations

import gc
import pickle
import queue
import random
import threading
import types
import weakref
from collections import OrderedDict
from typing import Any

from rewriter.state.builtin.instances import Instance, blank
from rewriter.state.handler import Disposable, External, Parts, Recipe, TypeHandler, Unsavable


class Hasher(TypeHandler):
    """From hashlib. It cannot be saved, but its digest shows that the loop has left it alone."""

    def fixed(self, obj: Any) -> object:
        return obj.digest() if obj.digest_size else obj.digest(32)

    def recipe(self, obj: Any) -> Recipe:
        raise Unsavable("a hash that is under way cannot be read")


class Random(Instance):
    is_rng = True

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


def _is_users(thread: threading.Thread) -> bool:
    return "__main__" in (type(thread).__module__, getattr(getattr(thread, "_target", None), "__module__", None))


def new_queue(cls: type, size: int) -> Any:
    made = blank(cls)
    queue.Queue.__init__(made, size)
    return made


class Member(TypeHandler):
    """A member of an enumeration that was defined in a function."""

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), (obj.value,)


class View(TypeHandler):
    """`keys()`, `values()` or `items()`. Only the garbage collector tells which dictionary it shows."""

    frozen = True

    def __init__(self, maker: Any) -> None:
        self._maker = maker

    def read(self, obj: Any) -> Parts:
        return {"@": gc.get_referents(obj)[0]}

    def recipe(self, obj: Any) -> Recipe:
        return self._maker, (self.read(obj)["@"],)


def read_only(mapping: Any) -> Any:
    return types.MappingProxyType(mapping)


class ReadOnly(External):
    """A read-only view of a mapping. A class's own dictionary is not walked."""

    def read(self, obj: Any) -> Parts:
        return {} if "__doc__" in obj else {"@": gc.get_referents(obj)[0]}

    def recipe(self, obj: Any) -> Recipe:
        return read_only, (gc.get_referents(obj)[0],)


VIEWS: dict[type, TypeHandler] = {
    type(getattr(base(), name)()): View(getattr(base, name))
    for base in (dict, OrderedDict)
    for name in ("keys", "values", "items")
}

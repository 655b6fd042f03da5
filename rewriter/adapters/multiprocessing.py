"""multiprocessing: what lies in a manager or in shared memory is saved, and what lies in another process is named."""

from __future__ import annotations

import io
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rewriter.plugin import (
    IGNORED,
    Connection,
    Disposable,
    Event,
    Host,
    Inexact,
    Memory,
    Parts,
    Pickler,
    Recipe,
    Recreated,
    TypeHandler,
    Unpickler,
    Unsavable,
    address_of,
    debug,
    imported,
    is_closed,
    require,
)

_RECEIVED = "_detrain_received"
_GRACE = 120.0
_PATIENCE = 0.1
"""The seconds in which a listener is expected to empty its queue."""


def install(host: Host) -> None:
    def here(handler: TypeHandler) -> Callable[[Any], TypeHandler]:
        """A loader's worker saves its own copy of the dataset. What it shares is saved by the main process."""
        return lambda _: IGNORED if host.is_worker else handler

    def on_connection(module: ModuleType) -> None:
        for name in ("recv", "recv_bytes", "recv_bytes_into"):
            host.wrap(module.Connection, name, _receive)
        host.register(module.Connection, here(Channel(lambda end: end, _pipe_has_items)))

    def on_queues(module: ModuleType) -> None:
        for cls in (module.Queue, module.SimpleQueue):  # A queue shows its end of the pipe under no public name.
            host.register(cls, here(Channel(lambda queue: getattr(queue, "_reader", None), _has_items)))

    def on_synchronize(module: ModuleType) -> None:
        host.register(module.Event, here(Event(new_event)))
        for name in ("Lock", "RLock"):
            host.register(getattr(module, name), Recreated(lambda lock: (new_lock, (type(lock).__name__,))))

    def on_managers(module: ModuleType) -> None:
        require(module.BaseProxy, "_callmethod", "_getvalue")  # Documented, in spite of the underscores.
        queue, shared, served = Channel(lambda proxy: proxy, _has_items), Shared(), Served()
        handlers = {**dict.fromkeys(_WRITERS, shared), **dict.fromkeys(_LOCKS, Connection()), "Pool": IGNORED}
        handlers |= {"Queue": queue, "JoinableQueue": queue}
        host.wrap(module.BaseProxy, "_callmethod", _call)
        host.register(module.BaseProxy, lambda proxy: here(handlers.get(_type_of(proxy), served))(proxy))
        host.wrap(module.Server, "serve_forever", _serve)
        host.register(module.SyncManager, ManagerHandler())

    host.on_import("multiprocessing.connection", on_connection)
    host.on_import("multiprocessing.queues", on_queues)
    host.on_import("multiprocessing.synchronize", on_synchronize)
    host.on_import("multiprocessing.managers", on_managers)
    host.on_import("multiprocessing.shared_memory", lambda m: host.register(m.SharedMemory, here(Block())))


def new_event(is_set: bool) -> Any:
    return multiprocessing.Event()


def new_lock(name: str) -> Any:
    return getattr(multiprocessing, name)()


def _count(end: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        vars(end)[_RECEIVED] = vars(end).get(_RECEIVED, 0) + 1


def _receive(original: Callable[..., Any], end: Any, *args: Any, **kwargs: Any) -> Any:
    _count(end)
    return original(end, *args, **kwargs)


def _call(original: Callable[..., Any], proxy: Any, methodname: str, *args: Any, **kwargs: Any) -> Any:
    if methodname in ("get", "get_nowait"):
        _count(proxy)
    return original(proxy, methodname, *args, **kwargs)


def _serve(original: Callable[..., Any], server: Any) -> Any:
    """A scheduler's SIGTERM reaches the manager too. It goes on until the script has saved and ended."""
    parent = multiprocessing.parent_process()

    def end_with_parent() -> None:
        assert parent
        parent.join(_GRACE)
        os._exit(128 + signal.SIGTERM)

    if parent and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=end_with_parent, daemon=True).start())
    return original(server)


def _pipe_has_items(end: Any) -> bool:
    return end.readable and end.poll()


def _has_items(queue: Any) -> bool:
    try:
        return queue.qsize() > 0  # Unlike `empty`, it counts what is still on its way into the pipe.
    except (AttributeError, NotImplementedError):
        debug.swallowed()
        return not queue.empty()


def _has_workers() -> bool:
    return any("Manager" not in child.name for child in multiprocessing.active_children())


class Channel(TypeHandler):
    """A pipe or a queue. One that the loop only sends to, and that is read as fast, holds nothing."""

    def __init__(self, end_of: Callable[[Any], Any], has_items: Callable[[Any], bool]) -> None:
        self._end_of, self._has_items = end_of, has_items

    def fixed(self, obj: Any) -> object:
        return getattr(self._end_of(obj), "__dict__", {}).get(_RECEIVED, 0) if _has_workers() else 0

    def unreadable(self, obj: Any) -> str | None:
        deadline = time.monotonic() + _PATIENCE
        with debug.suppress(OSError, EOFError, ValueError):  # It has been closed.
            while self._has_items(obj):
                if time.monotonic() > deadline:
                    return "what waits in it cannot be read without taking it out"
                time.sleep(_PATIENCE / 20)
        return None

    def recipe(self, obj: Any) -> Recipe:
        if is_closed(obj) or not _has_workers():
            raise Unsavable(reason) if (reason := self.unreadable(obj)) else Disposable
        raise Unsavable("it leads to another process, whose state is its own")


class Block(Memory):
    """`SharedMemory` is written in place, so that other processes go on sharing it."""

    def size(self, obj: Any) -> int:
        return 0 if obj.buf is None else len(obj.buf)

    def address(self, obj: Any) -> int | None:
        return address_of(obj.buf) if self.size(obj) else 0

    def fixed(self, obj: Any) -> object:
        return self.size(obj)

    def recipe(self, obj: Any) -> Recipe:
        if obj.buf is None:
            raise Disposable
        return block, (obj.name, self.size(obj))


def block(name: str, size: int) -> Any:
    """The script may have noted the name, and a killed process leaves its block behind."""
    make = imported("multiprocessing.shared_memory", "SharedMemory")
    try:
        return make(name, create=True, size=size)
    except FileExistsError:
        debug.swallowed()
        return make(name)


def _type_of(proxy: Any) -> str:
    return proxy._token.typeid


def _is_served(manager: Any) -> bool:
    return manager._state.value != 2  # 2 is SHUTDOWN.


def _fill_mapping(proxy: Any, value: Any) -> None:
    proxy.clear()
    proxy.update(value)


def _fill_namespace(proxy: Any, value: Any) -> None:
    for name in vars(proxy._getvalue()).keys() - vars(value).keys():
        delattr(proxy, name)
    for name, part in vars(value).items():
        setattr(proxy, name, part)


_WRITERS: dict[str, Callable[[Any, Any], object]] = {
    "dict": _fill_mapping,
    "set": _fill_mapping,
    "list": lambda proxy, value: proxy.__setitem__(slice(None), value),
    "Array": lambda proxy, value: proxy.__setitem__(slice(None), value),
    "Value": lambda proxy, value: proxy.set(value.value),
    "Namespace": _fill_namespace,
    "Event": lambda proxy, value: proxy.set() if value else proxy.clear(),
}
_LOCKS = ("Lock", "RLock", "Semaphore", "BoundedSemaphore", "Condition", "Barrier")


class _Packer(Pickler):
    """A proxy inside another's value names an object of this start's manager, so its contents are packed instead."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.inner: list[Any] = []
        self._proxy = imported("multiprocessing.managers", "BaseProxy")

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, self._proxy):
            return None
        self.inner.append(obj)
        return _type_of(obj), _pack(obj)[0] if _type_of(obj) in _WRITERS else None


def _pack(proxy: Any) -> tuple[bytes, list[Any]]:
    """Return the value, and the proxies in it. If the manager was killed, the save fails and the last one stays."""
    if proxy._manager is not None and not _is_served(proxy._manager):
        raise Disposable
    file = io.BytesIO()
    packer = _Packer(file)
    try:
        packer.dump(proxy.is_set() if _type_of(proxy) == "Event" else proxy._getvalue())
    except (OSError, EOFError):
        raise
    except Exception as error:
        raise Unsavable(f"the manager cannot send its {_type_of(proxy)}") from error
    return file.getvalue(), packer.inner


def _unpack(proxy: Any, packed: bytes, manager: Any) -> None:
    present = _pack(proxy)[1]

    class Unpacker(Unpickler):
        def persistent_load(self, saved: Any) -> Any:
            name, contents = saved
            inner = present.pop(0) if present and _type_of(present[0]) == name else new_proxy(manager, name)
            if contents is not None:
                _unpack(inner, contents, manager)
            return inner

    _WRITERS[_type_of(proxy)](proxy, Unpacker(io.BytesIO(packed)).load())


def new_proxy(manager: Any, name: str, code: str = "i") -> Any:
    if manager is None:
        raise Inexact("the manager of a shared object cannot be found")
    return getattr(manager, name)(*{"Value": (code, 0), "Array": (code, ())}.get(name, ()))


class Shared(TypeHandler):
    """A manager's dictionary, list, value or namespace. It is written through the proxy, so workers see it too."""

    runs_user_code = True  # Its contents are unpickled and pickled.

    def read(self, obj: Any) -> Parts:
        return {"@": _pack(obj)[0]}

    def write(self, obj: Any, parts: Parts) -> None:
        if "@" in parts:
            _unpack(obj, parts["@"], obj._manager)

    def recipe(self, obj: Any) -> Recipe:
        self.read(obj)
        if obj._manager is None:
            raise Unsavable("it is a proxy that was taken out of another, inside the loop")
        code = obj._getvalue().typecode if _type_of(obj) == "Array" else "i"
        return new_proxy, (obj._manager, _type_of(obj), code)


class Served(Connection):
    """An object of a class that the script has registered with a manager. It can be read there, but not written."""

    incidental, runs_user_code = False, True

    def fixed(self, obj: Any) -> object:
        return _pack(obj)[0]

    def recipe(self, obj: Any) -> Recipe:
        self.fixed(obj)
        raise Unsavable("it lives in a manager's process, where it cannot be written")


class ManagerHandler(Connection):
    def recipe(self, obj: Any) -> Recipe:
        if not _is_served(obj):
            raise Disposable
        return (new_manager, ()) if type(obj).__name__ == "SyncManager" else super().recipe(obj)


def new_manager() -> Any:
    return multiprocessing.Manager()

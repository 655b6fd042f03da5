"""Every change that we make to the interpreter or to a library goes through a `Patcher`, which can undo it.

The model is pytest's `MonkeyPatch`. The difference is that the script goes on running beside us, so undoing never
overwrites what somebody else has put there since.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import Any

from rewriter.patching.features import REMEDY, Feature, GuardedCall, Moved, installing
from rewriter.patching.imports import Callback, ImportWatcher
from rewriter.patching.stand_in import StandIn

__all__ = ["Moved", "Patcher", "StandIn", "require", "require_call"]

Function = Callable[..., Any]

_ABSENT = object()

_idle: weakref.WeakValueDictionary[tuple[int, str, int, bool], Function] = weakref.WeakValueDictionary()
"""Undone replacements that somebody still holds, as after `from time import time`. The next patch of the same function
uses the same replacement again, so that those references follow it."""


def require(owner: object, *names: str) -> None:
    """Guard a reach into a library's private parts."""
    for name in names:
        if not hasattr(owner, name):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise Moved(f"this release has no `{label}.{name}`", REMEDY)


def require_call(function: Callable[..., Any], *args: object, **kwargs: object) -> None:
    """Guard a call of a library's private function that we make outside a wrapper. The function is not run."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise Moved(f"`{function.__qualname__}` takes other arguments in this release", REMEDY) from None


class Patcher:
    """Makes changes, and undoes them in reverse order: with `undo()`, or at the end of a `with` block.

    A change that is made while a feature is being installed is also undone when that feature is turned off.
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._imports = ImportWatcher()

    def __enter__(self) -> Patcher:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a module, class or instance."""
        before = _own_attribute(owner, name)
        setattr(owner, name, value)

        def put_back() -> None:
            if _is_same(_own_attribute(owner, name), value):
                delattr(owner, name) if before is _ABSENT else setattr(owner, name, _without_idle(before))

        self.on_undo(put_back)

    def setitem(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
        """Set an item of a dictionary, or a variable of `os.environ`."""
        before = mapping.get(key, _ABSENT)
        mapping[key] = value

        def put_back() -> None:
            if _is_same(mapping.get(key, _ABSENT), value):
                mapping.pop(key) if before is _ABSENT else mapping.update({key: before})

        self.on_undo(put_back)

    def delitem(self, mapping: MutableMapping[Any, Any], key: object) -> Any:
        """Remove an item and return its value, or None if there is none."""
        if key not in mapping:
            return None
        before = mapping.pop(key)
        self.on_undo(lambda: mapping.setdefault(key, before))
        return before

    def insert(self, entries: list[Any], entry: object, index: int | None = None) -> None:
        """Add an entry to a list, by default at its end."""
        entries.insert(len(entries) if index is None else index, entry)

        def remove() -> None:
            entries[:] = [other for other in entries if other is not entry]

        self.on_undo(remove)

    def wrap(self, owner: object, name: str, wrapper: Function) -> None:
        """Make calls of a function or plain method go to `wrapper(original, *args, **kwargs)`.

        After undoing, a reference that somebody kept, or wrapped in turn, calls the original.
        """
        self._replace(owner, name, wrapper, is_stand_in=False)

    def stand_in(self, module: ModuleType, name: str, wrapper: Function) -> Function:
        """Like `wrap`, for a function that is built in or that libraries recognise. Return the `StandIn`."""
        return self._replace(module, name, wrapper, is_stand_in=True)

    def on_import(self, name: str, callback: Callback) -> None:
        """Call back once a module has been imported, which may be at once."""
        self._imports.watch(name, callback)

    def at_exit(self, function: Callable[[], object]) -> None:
        """Like `atexit.register`. The function may itself call `undo()`."""
        waiting = [function]

        def call() -> None:
            if waiting:
                waiting.pop()()

        atexit.register(call)
        self.on_undo(lambda: atexit.unregister(call) if waiting else None)

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        """Like `os.register_at_fork`, where there is one. Python cannot remove such a hook, so undoing empties it."""

        def call(moment: str) -> None:
            if hook := hooks.get(moment):
                hook()

        if hasattr(os, "register_at_fork"):
            os.register_at_fork(**{moment: functools.partial(call, moment) for moment in hooks})
            self.on_undo(hooks.clear)

    def on_undo(self, function: Callable[[], object]) -> None:
        """Have a function called once, when undoing. This is for all else: a signal handler, a thread, a lock."""
        waiting = [function]

        def once() -> None:
            if waiting:
                waiting.pop()()

        self._undo.append(once)
        if feature := installing.get():
            feature.undo.append(once)

    def undo(self) -> None:
        """Undo everything, even if one step raises. The patcher can then be used again."""
        self._imports.close()
        steps, self._undo = self._undo, []
        with contextlib.ExitStack() as stack:
            for step in steps:
                stack.callback(step)

    def _replace(self, owner: Any, name: str, wrapper: Function, is_stand_in: bool) -> Function:
        require(owner, name)
        original = getattr(owner, name)
        key = (id(owner), name, id(original), is_stand_in)
        replacement: Any = _idle.pop(key, None)
        if replacement is None:
            replacement = StandIn(owner.__name__, name, original) if is_stand_in else _relay(original)
        feature = installing.get()
        redirect = replacement.redirect if is_stand_in else functools.partial(_redirects[replacement], feature)

        def retire() -> None:
            redirect(None)
            _idle[key] = replacement

        redirect(wrapper)
        self.on_undo(retire)
        self.set(owner, name, replacement)
        return replacement  # type: ignore[no-any-return]


_redirects: weakref.WeakKeyDictionary[Function, Callable[[Feature | None, Function | None], None]]
_redirects = weakref.WeakKeyDictionary()


def _relay(original: Function) -> Function:
    """Return a function that calls the original until it is given a wrapper through `_redirects`."""
    feature: Feature | None = None
    wrapper: Function | None = None

    def redirect(new_feature: Feature | None, new_wrapper: Function | None) -> None:
        nonlocal feature, wrapper
        feature, wrapper = new_feature, new_wrapper

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        target, guard = wrapper, feature  # Another thread may undo the patch meanwhile.
        if target is None:
            return original(*args, **kwargs)
        if guard is None:
            return target(original, *args, **kwargs)
        call = GuardedCall(original)
        try:
            return target(call, *args, **kwargs)
        except Exception as error:
            if not call.is_to_blame(guard, error):
                raise
            misfit = error
        return call.finish(guard, misfit, args, kwargs)

    _redirects[patched] = redirect
    return patched


def _own_attribute(owner: object, name: str) -> object:
    """Return what setting the attribute would overwrite. An inherited value is not overwritten."""
    if inspect.isdatadescriptor(inspect.getattr_static(type(owner), name, None)):
        return getattr(owner, name, _ABSENT)
    return vars(owner).get(name, _ABSENT)


def _is_same(present: object, ours: object) -> bool:
    return present is ours or (type(present) is type(ours) and type(ours) in (str, int, float) and present == ours)


def _without_idle(value: Any) -> object:
    """Pass over replacements of another patcher that were undone while they lay under this one."""
    while any(value is idle for idle in _idle.values()):
        value = value.__wrapped__
    return value

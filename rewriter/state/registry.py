"""Choose the type handler for an object."""

from __future__ import annotations

import ctypes
import enum
import functools
import queue
import random
import re
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from rewriter import debug
from rewriter.script.project import Project
from rewriter.state import stable_ids
from rewriter.state.builtin import buffers, code, containers, external, iterators, pickled, stdlib
from rewriter.state.builtin.instances import INSTANCE, Extended, attributes, is_transparent
from rewriter.state.builtin.pickled import Finalized, OwnPickle, has_own_pickle
from rewriter.state.handler import IGNORED, External, TypeHandler, Unsavable, Weight

Chooser = Callable[[Any], "TypeHandler | None"]
"""Picks a handler where that depends on the object, and not only on its class."""
_FINALIZED = Finalized()

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented))
_PLAIN_MODULES = ("datetime", "decimal", "fractions", "pathlib", "uuid", "zoneinfo")
# Their objects do not change, iterators aside, and some are far too large to be compared at each save.
_CONSTANT_MODULES = ("pyarrow", "sentencepiece", "tiktoken", "tokenizers", "typing", "typing_extensions")
_IGNORED_TYPES = (
    types.CodeType,
    types.FrameType,
    types.TracebackType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    weakref.ProxyType,
    weakref.CallableProxyType,
)
# Caches, constants and per-process tables that have no importable class.
_IGNORED_NAMES = {"PyCapsule", "_Environ", "_tuplegetter", "Field", "_DataclassParams"}


class HandlerRegistry:
    """Handlers by class, as adapters register them, and the rules for the classes that nobody has registered.

    A *plain* value, such as a number or a library's function, has no handler: it is pickled as it is.
    """

    def __init__(self, project: Project) -> None:
        self._project = project
        self.plain: set[type] = set(_PLAIN)
        """Classes whose instances are stored as they are, with no identity."""
        self.excluded: dict[int, object] = {}
        self.excluded_names: set[str] = set()
        self.devices: list[Callable[[], None]] = []
        """Each waits until an accelerator has done what the script asked of it."""
        self.before_capture: list[Callable[[], None]] = []
        self.model_finders: list[Callable[[Any], dict[str, Weight] | None]] = []
        """Each returns the weights in a variable's value, for models that are only containers of arrays."""
        self.in_bulk: dict[type, tuple[Callable[[Any], tuple[Any, ...]], Callable[[Any], bool]]] = {}
        """By class, what `Host.register_in_bulk` was given."""
        self._plain_bases: tuple[type, ...] = ()
        self._named: dict[str, TypeHandler | Chooser | None] = {**external.by_name(project.owns_class)}
        self._own_pickle = OwnPickle(self.of)
        self._by_class: dict[type, TypeHandler | Chooser] = {}
        self._function, self._class = code.Function(), code.Class()
        self._modules = (code.LibraryModule(), code.ProjectModule(self.excluded_names))
        self._classes: dict[type, TypeHandler | None] = {}
        self._library_functions: set[object] = set()
        self._builtin = code.BuiltinMethod("__self__")
        self._registered: dict[type, TypeHandler | Chooser] = {
            **containers.DERIVED,
            **dict.fromkeys(_IGNORED_TYPES, IGNORED),
            **stdlib.VIEWS,
            **dict.fromkeys((types.GenericAlias, types.UnionType), pickled.CONSTANT),
            **dict.fromkeys((ctypes._SimpleCData, ctypes.Array), buffers.handler_for),
            **dict.fromkeys(
                (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet), external.Cache()
            ),
            threading.local: external.Cache(lambda local: getattr(local, "__dict__", None)),
            types.MappingProxyType: stdlib.ReadOnly(),
            re.Match: TypeHandler(),
            type: self._of_class,
            enum.Enum: lambda member: None if code.is_importable(type(member)) else stdlib.Member(),
            types.FunctionType: self.of_function,
            types.BuiltinFunctionType: self._of_builtin,
            types.ModuleType: lambda module: self._modules[project.owns_module(module)],
            types.CellType: code.CELL,
            types.MethodType: code.Composed("__func__", "__self__"),
            staticmethod: code.Composed("__func__"),
            classmethod: code.Composed("__func__"),
            property: code.Composed("fget", "fset", "fdel"),
            functools.partial: code.Partial(),
            type(functools.cache(print)): external.Memo(project.owns),
            code.LiveFrame: code.Frame(self.excluded_names),
            random.Random: stdlib.Random(),
            BaseException: stdlib.Error(),
            weakref.ref: stdlib.WeakReference(),
            queue.Queue: stdlib.Queue(),
            queue.SimpleQueue: external.SimpleQueue(),
            random.SystemRandom: external.Recreated(lambda generator: (type(generator), ())),
            struct.Struct: external.Recreated(lambda layout: (struct.Struct, (layout.format,))),
            type(threading.Lock()): external.Recreated(lambda _: (external.new_lock, ("Lock",))),
            type(threading.RLock()): external.Recreated(lambda _: (external.new_lock, ("RLock",))),
        }

    def register(self, cls: type, handler: TypeHandler | Chooser) -> None:
        self._registered[cls] = handler
        self.in_bulk.pop(cls, None)
        self._by_class.clear()

    def register_plain(self, *classes: type) -> None:
        self._plain_bases += classes
        self.plain.update(classes)
        self._by_class.clear()

    def register_named(self, name: str, handler: TypeHandler | Chooser | None) -> None:
        """Give a handler to all the classes of a module, or to one by its full name. None makes them ordinary again."""
        self._named[name] = handler
        self._by_class.clear()

    def runs_user_code(self, handler: TypeHandler, cls: type) -> bool:
        """Tell whether saving an object may call code that is the user's or a plug-in's."""
        if handler.runs_user_code or not stable_ids.is_ours(type(handler)):
            return True
        pickles = isinstance(handler, (pickled.Pickled, OwnPickle))
        return pickles and self._project.owns_class(cls)

    def wait_for_devices(self) -> None:
        """A copy that the script began with `non_blocking` may still be writing to ordinary memory."""
        for wait in self.devices:
            wait()

    def of(self, obj: Any) -> TypeHandler | None:
        """Return the object's handler, or None for a plain value."""
        cls = type(obj)
        if cls in self.plain or (cls is tuple and len(obj) < 64 and self.plain.issuperset(map(type, obj))):
            return None
        if self.excluded and id(obj) in self.excluded:
            return IGNORED
        found = self._by_class.get(cls) or self.of_class(cls)
        return found if isinstance(found, TypeHandler) else found(obj)

    def of_class(self, cls: type) -> TypeHandler | Chooser:
        """Return the handler of all the objects of a class, or else what chooses one for each."""
        found = self._by_class.get(cls)
        if found is None:
            found = self._choose(cls)
            if isinstance(found, TypeHandler) and found.selective and self._project.owns_class(cls):
                found = Extended(found, filter(self._project.owns_class, cls.__mro__))
            self._by_class[cls] = found
            if debug.enabled and isinstance(found, TypeHandler):
                debug.log(f"{cls.__module__}.{cls.__qualname__} is handled by {type(found).__name__}")
        return found

    def _choose(self, cls: type) -> TypeHandler | Chooser:
        if cls in containers.EXACT:
            return containers.EXACT[cls]
        if cls in buffers.BUFFERS:
            return buffers.handler_for_buffer
        module = str(cls.__module__)
        if issubclass(cls, self._plain_bases) or (module.split(".")[0] in _PLAIN_MODULES and code.is_importable(cls)):
            self.plain.add(cls)
            return lambda _: None
        for base in cls.__mro__:
            if base in self._registered:
                return self._registered[base]
        if module == "multiprocessing.sharedctypes":
            return buffers.LOCKED
        is_bound_enum = hasattr(cls, "__members__") and not is_transparent(cls)  # As pybind11 makes them.
        if is_bound_enum:
            return pickled.CONSTANT
        if not stable_ids.id_of(module, cls.__qualname__) and (named := self._by_name(cls)):  # One with an id is data.
            return named
        if module.split(".")[0] in _CONSTANT_MODULES and not hasattr(cls, "__next__"):
            return pickled.CONSTANT
        has_state_dict = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
        if is_transparent(cls) and cls is not object:
            return self._of_stateful if has_state_dict else self._of_instances(cls)
        if cls is object:
            return external.Recreated(lambda _: (object, ()))
        if module in ("_hashlib", "_blake2"):
            return stdlib.Hasher()
        if any("__call__" in vars(base) for base in cls.__mro__) and not has_state_dict:
            return lambda obj: pickled.DECORATED if "__wrapped__" in getattr(obj, "__dict__", ()) else pickled.PICKLED
        return iterators.handler_for(cls) or (pickled.STATE_DICT if has_state_dict else pickled.PICKLED)

    def _by_name(self, cls: type) -> TypeHandler | Chooser | None:
        """Find a handler by the name of a base class, or else by the most exact name of a module that holds one."""
        bases = [base for base in cls.__mro__ if not self._project.owns_class(base)]
        names = [f"{base.__module__}.{base.__qualname__}" for base in bases]
        for base in bases:
            parts = str(base.__module__).split(".")
            names += (".".join(parts[:end]) for end in range(len(parts), 0, -1))
        found = next((self._named[name] for name in names if name in self._named), None)
        if found is None and any(base.__name__ in _IGNORED_NAMES for base in bases):
            found = IGNORED
        # What a project's own logging handler keeps in its attributes is still state.
        is_own = self._project.owns_class(cls) and is_transparent(cls)
        return INSTANCE if is_own and isinstance(found, External) and not found.selective else found

    def _of_instances(self, cls: type) -> TypeHandler:
        return self._own_pickle if has_own_pickle(cls) else _FINALIZED if hasattr(cls, "__del__") else INSTANCE

    def _of_stateful(self, obj: Any) -> TypeHandler:
        """Use an object's `state_dict` only where its attributes do not tell the whole story."""
        for value in attributes(obj).values():
            try:
                if self.of(value) is pickled.PICKLED:
                    pickled.PICKLED.fixed(value)
            except Unsavable:
                debug.swallowed()
                return pickled.STATE_DICT
        return INSTANCE

    def _of_class(self, cls: type) -> TypeHandler | None:
        if cls not in self._classes:
            if self._project.owns_class(cls) and not issubclass(cls, enum.Enum):
                self._classes[cls] = self._class
            elif code.is_importable(cls):
                self._classes[cls] = None
            else:
                made_in_python = cls.__flags__ & 0x200 and not cls.__flags__ & 0x100  # A heap type, and mutable.
                ordinary = self._class if made_in_python else IGNORED
                self._classes[cls] = TypeHandler() if issubclass(cls, enum.Enum) else ordinary
        return self._classes[cls]

    def of_function(self, function: Any) -> TypeHandler | None:
        if function in self._library_functions:
            return None
        if code.is_importable(function) and not self._project.owns_module(sys.modules[function.__module__]):
            self._library_functions.add(function)  # Each new object's recipe names one.
            return None
        return self._function

    def _of_builtin(self, function: Any) -> TypeHandler | None:
        owner = function.__self__
        if code.is_importable(function):
            return None
        is_method = owner is not None and not isinstance(owner, types.ModuleType) and hasattr(owner, function.__name__)
        return self._builtin if is_method else pickled.CONSTANT

"""Functions, cells, methods, classes, modules and frames: the state that hides in code."""

from __future__ import annotations

import abc
import collections
import functools
import importlib
import importlib.util
import inspect
import marshal
import sys
import types
from collections.abc import Container, Mapping
from typing import Any

from rewriter import debug
from rewriter.cpython import frames
from rewriter.script import calls
from rewriter.state import stable_ids
from rewriter.state.builtin.instances import refill
from rewriter.state.handler import External, Parts, Recipe, TypeHandler, Unsavable


def is_importable(obj: Any) -> bool:
    """Tell whether pickle would find this very function or class by its name."""
    try:
        found: Any = sys.modules[obj.__module__]
        for name in obj.__qualname__.split("."):
            found = getattr(found, name)
    except Exception:
        debug.swallowed()
        return False
    return found is obj


def imported(module: str, name: str = "") -> Any:
    """Import a module, and return it or the attribute with this dotted name."""
    module, name = stable_ids.present_name(module, name)
    return functools.reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))


def _is_special(name: object) -> bool:
    return not isinstance(name, str) or (name.startswith("__") and name.endswith("__")) or name == calls.ALIAS


class Cell(TypeHandler):
    phase = 0

    def read(self, obj: Any) -> Parts:
        try:
            return {"cell_contents": obj.cell_contents}
        except ValueError:
            debug.swallowed()
            return {}

    def write(self, obj: Any, parts: Parts) -> None:
        if parts:
            obj.cell_contents = parts["cell_contents"]
        else:
            del obj.cell_contents

    def recipe(self, obj: Any) -> Recipe:
        return empty_cell, ()


def empty_cell() -> Any:
    return types.CellType()


class Function(TypeHandler):
    phase = 0

    def read(self, obj: Any) -> Parts:
        cells = dict(enumerate(obj.__closure__ or ()))
        return {**cells, "__defaults__": obj.__defaults__, "__kwdefaults__": obj.__kwdefaults__, **obj.__dict__}

    def write(self, obj: Any, parts: Parts) -> None:
        own = {name: value for name, value in parts.items() if isinstance(name, str)}
        obj.__defaults__, obj.__kwdefaults__ = own.pop("__defaults__", None), own.pop("__kwdefaults__", None)
        refill(obj.__dict__, own)

    def recipe(self, obj: Any) -> Recipe:
        if is_importable(obj):
            return imported, (obj.__module__, obj.__qualname__)
        names = (obj.__name__, obj.__qualname__, obj.__module__)
        return function, (pack(obj.__code__), home_of(obj.__globals__), names, *(obj.__closure__ or ()))


def shared_variables(function: Any, running: list[types.CodeType]) -> list[str]:
    """Return the names in a function's closure that are variables of running code inside which it was defined."""

    def holds(outer: types.CodeType) -> bool:
        return any(each == function.__code__ or holds(each) for each in outer.co_consts if type(each) is types.CodeType)

    around = {name for code in running if holds(code) for name in code.co_cellvars + code.co_freevars}
    return [name for name in function.__code__.co_freevars if name in around]


def pack(code: types.CodeType) -> tuple[str, bytes]:
    return sys.implementation.cache_tag, marshal.dumps(code)


def unpack(packed: tuple[str, bytes]) -> types.CodeType:
    if packed[0] != sys.implementation.cache_tag:
        raise ValueError(f"it holds a function that was compiled by {packed[0]}")
    return marshal.loads(packed[1])  # type: ignore[no-any-return]


def home_of(namespace: dict[str, Any]) -> str:
    name = namespace.get("__name__", "")
    if name not in sys.modules:
        raise Unsavable("it is code that belongs to no module")
    return "__main__" if name == "__mp_main__" else str(name)


def function(code: tuple[str, bytes], home: str, names: tuple[str, str, str], *cells: Any) -> Any:
    made = types.FunctionType(unpack(code), vars(imported(home)), closure=cells or None)
    made.__name__, made.__qualname__, made.__module__ = names
    return made


class Composed(TypeHandler):
    """An immutable object that its class makes from a few attributes: a method, a property."""

    frozen = True

    def __init__(self, *names: str) -> None:
        self.names = names

    def read(self, obj: Any) -> Parts:
        return {name: getattr(obj, name) for name in self.names}

    def recipe(self, obj: Any) -> Recipe:
        return (method if isinstance(obj, types.MethodType) else type(obj)), tuple(self.read(obj).values())


def method(body: Any, owner: Any) -> Any:
    return types.MethodType(body, owner)


class BuiltinMethod(Composed):
    def recipe(self, obj: Any) -> Recipe:
        return getattr, (obj.__self__, obj.__name__)


class Partial(TypeHandler):
    def read(self, obj: Any) -> Parts:
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords, "__dict__": obj.__dict__}

    def write(self, obj: Any, parts: Parts) -> None:
        obj.__setstate__((parts["func"], parts["args"], parts["keywords"], parts["__dict__"]))

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), (obj.func,)


class Class(TypeHandler):
    """A class of the project's, whose attributes are state, or one that was made at run time."""

    phase = 0
    _MADE_BY_PYTHON = (types.MemberDescriptorType, types.GetSetDescriptorType)

    def read(self, obj: Any) -> Parts:
        generated = {*obj._fields, *_GENERATED} if _is_named_tuple(obj) else ()
        own = {
            name: value
            for name, value in vars(obj).items()
            if not isinstance(value, self._MADE_BY_PYTHON)
            and name not in generated
            and name != "_abc_impl"
            and (not _is_special(name) or isinstance(value, (types.FunctionType, staticmethod)))
        }
        return {**own, "@bases": obj.__bases__}

    def write(self, obj: Any, parts: Parts) -> None:
        before = self.read(obj)
        for name in before.keys() - parts.keys():
            type.__delattr__(obj, name)
        for name, value in parts.items():
            if name != "@bases" and (name not in before or before[name] is not value):
                type.__setattr__(obj, name, value)
        abc.update_abstractmethods(obj)

    def recipe(self, obj: Any) -> Recipe:
        if is_importable(obj):
            return imported, (obj.__module__, obj.__qualname__)
        if _is_named_tuple(obj):
            return named_tuple, (obj.__name__, obj.__module__, obj._fields, *obj._field_defaults.values())
        own = vars(obj).get("__slots__")
        names = None if own is None else (own,) if isinstance(own, str) else tuple(own)
        return new_class, (type(obj), obj.__name__, obj.__qualname__, obj.__module__, names, *obj.__bases__)


_GENERATED = tuple(vars(collections.namedtuple("_GENERATED", ())))


def _is_named_tuple(cls: type) -> bool:
    """Its `__new__` is compiled from text and its fields are written in C, so only its factory can make it again."""
    return tuple in cls.__bases__ and "_field_defaults" in vars(cls)


def named_tuple(name: str, module: str, fields: tuple[str, ...], *defaults: Any) -> Any:
    return collections.namedtuple(name, fields, rename=True, defaults=defaults, module=module)


def new_class(meta: Any, name: str, qualname: str, module: str, names: tuple[str, ...] | None, *bases: type) -> Any:
    body: dict[str, Any] = {"__qualname__": qualname, "__module__": module}
    made = meta(name, bases, body if names is None else {**body, "__slots__": names})
    if isinstance(made, abc.ABCMeta):
        made.__abstractmethods__ = frozenset()  # Its instances are made before its methods are written.
    return made


class LibraryModule(External):
    def recipe(self, obj: Any) -> Recipe:
        return imported, (obj.__name__,)


class Scope(TypeHandler):
    """A place whose parts are the user's variables."""

    phase = 0

    def __init__(self, excluded: Container[str] = ()) -> None:
        self._excluded = excluded

    def variables(self, namespace: Mapping[Any, Any]) -> Parts:
        return {
            name: value
            for name, value in list(namespace.items())
            if not _is_special(name) and name not in self._excluded
        }


class ProjectModule(Scope):
    """One of the user's modules, whose global variables are state."""

    def read(self, obj: Any) -> Parts:
        return self.variables(vars(obj))

    def write(self, obj: Any, parts: Parts) -> None:
        for name in self.read(obj).keys() - parts.keys():
            del vars(obj)[name]
        vars(obj).update(parts)

    def recipe(self, obj: Any) -> Recipe:
        return project_module, (home_of(vars(obj)), vars(obj).get("__file__"))


def project_module(name: str, file: str | None) -> Any:
    """The loop may have found it through a folder that it added to `sys.path`, or by its file."""
    try:
        return imported(name)
    except ModuleNotFoundError as error:
        spec = importlib.util.spec_from_file_location(name, file)
        if not (spec and spec.loader and f"{name}.".startswith(f"{error.name}.")):
            raise
        debug.swallowed()
        debug.log(f"`{name}` is not on the path, so it is imported from {file}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class LiveFrame:
    """A frame on the stack, as a root of the state. A frame met anywhere else is ignored."""

    def __init__(self, frame: types.FrameType) -> None:
        self.frame = frame


class Frame(Scope):
    """The variables of a `LiveFrame`."""

    def read(self, obj: LiveFrame) -> Parts:
        code = obj.frame.f_code
        if not code.co_flags & inspect.CO_OPTIMIZED or not frames.available():  # A module or a class has no frames.
            return self.variables(obj.frame.f_locals)
        # `f_locals` would leave a copy in the frame that keeps old tensors alive, and it hides the cells, which a
        # function made inside the loop must go on sharing with the frame.
        names, parts = frames.names(code), Parts()
        for index, value in frames.variables(obj.frame).items():
            if names[index] in self._excluded:
                continue
            if type(value) is types.CellType and names[index] in code.co_cellvars + code.co_freevars:
                parts.update((names[index], content) for content in CELL.read(value).values())
                parts["cell", names[index]] = value  # First, so that its path is its name: an edit moves the frames.
                parts[index] = value  # State 1 names it so.
            else:
                parts[names[index]] = value
        return parts

    def write(self, obj: LiveFrame, parts: Parts) -> None:
        frames.write_locals(obj.frame, {name: value for name, value in parts.items() if isinstance(name, str)})


CELL = Cell()

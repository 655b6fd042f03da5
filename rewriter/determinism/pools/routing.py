"""Making `random.random` and its like mean the running task's own RNG, in that task's thread alone.

The module's attribute is looked up differently, and not replaced, so every other thread gets the very same function as
before. Compilers such as Numba and TorchDynamo know these functions by identity.
"""

from __future__ import annotations

import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from rewriter.patching.patcher import Patcher
from rewriter.script import stack


class Routed:
    """A descriptor on the module's class, and a stand-in where the script has imported the function by name."""

    def __init__(self, module: ModuleType, name: str, method: str | None, rng: Callable[[], Any]) -> None:
        self._module, self._name, self._method, self._rng = module, name, method, rng

    def __get__(self, holder: object = None, owner: type | None = None) -> Any:
        rng = self._rng()
        if rng is None or ("numba" in sys.modules and _is_called_by_numba()):
            return vars(self._module)[self._name]
        return rng if self._method is None else getattr(rng, self._method)

    def __set__(self, holder: object, value: object) -> None:
        vars(self._module)[self._name] = value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__get__()(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return by_name, (self._module.__name__, self._name)


def _is_called_by_numba() -> bool:
    return stack.module_of(stack.above(2)).startswith("numba.")


def by_name(module: str, name: str) -> Any:
    found = importlib.import_module(module)
    return vars(type(found)).get(name) or getattr(found, name)


def route(
    patcher: Patcher, routes: Iterable[tuple[ModuleType, str, str | None]], rng: Callable[[], Any]
) -> dict[int, Routed]:
    """Send each route to `rng()` unless that is None. Return the stand-ins by the id of the function."""
    by_module: dict[ModuleType, dict[str, Routed]] = defaultdict(dict)
    stand_ins = {}
    for module, name, method in routes:
        by_module[module][name] = Routed(module, name, method, rng)
        if method is not None:
            stand_ins[id(vars(module)[name])] = by_module[module][name]
    for module, descriptors in by_module.items():
        # Unless the class has a `__getattr__`, Python 3.14 reads a module's dictionary past its descriptors.
        methods = {"__reduce__": _reduce_module, "__getattr__": ModuleType.__getattribute__}
        patcher.set(module, "__class__", type("module", (type(module),), descriptors | methods))
    return stand_ins


def _reduce_module(module: ModuleType) -> tuple[Any, ...]:
    """cloudpickle, which Numba, joblib and Ray send functions with, knows a module by its exact class."""
    return importlib.import_module, (module.__name__,)


def rebind(patcher: Patcher, modules: Iterable[ModuleType], stand_ins: dict[int, Routed]) -> None:
    """Mend `from random import random` in the project's modules."""
    for module in () if "numba" in sys.modules else modules:
        for name, value in list(vars(module).items()):
            if id(value) in stand_ins:
                patcher.setitem(vars(module), name, stand_ins[id(value)])

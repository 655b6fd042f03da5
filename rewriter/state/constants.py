"""Objects with no state of their own, which a variable may still come to hold inside the loop: `act = torch.relu`."""

from __future__ import annotations

import gc
import pickle
import sys
import types
from collections import OrderedDict
from typing import Any

from rewriter import debug
from rewriter.state import stable_ids
from rewriter.state.code import imported
from rewriter.state.handler import External, Parts, Recipe, TypeHandler, Unsavable


class Constant(External):
    """Found again by its name in its module, or else by its pickle."""

    def recipe(self, obj: Any) -> Recipe:
        module, name = getattr(obj, "__module__", None), getattr(obj, "__name__", None)
        if isinstance(module, str) and isinstance(name, str) and getattr(sys.modules.get(module), name, None) is obj:
            return imported, (module, name)
        with debug.suppress(Exception):
            return pickle.loads, (stable_ids.dumps(obj),)
        raise Unsavable(f"this {type(obj).__name__} cannot be found again by its name")


class Member(TypeHandler):
    """Of an enumeration that was defined in a function."""

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), (obj.value,)


class View(TypeHandler):
    """A window on a dictionary, which Python does not otherwise give back."""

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


CONSTANT, MEMBER = Constant(), Member()
VIEWS: dict[type, TypeHandler] = {
    type(getattr(base(), name)()): View(getattr(base, name))
    for base in (dict, OrderedDict)
    for name in ("keys", "values", "items")
}

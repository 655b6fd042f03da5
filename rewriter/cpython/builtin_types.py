"""Set an attribute of a class that is written in C, which Python refuses to do.

A subclass in the place of `datetime` would change what `isinstance`, `pickle` and compiled libraries see.
"""

from __future__ import annotations

import ctypes
import gc
from typing import Any

from rewriter.cpython import switch


class Writable:
    """Stands for the class as the owner in `Patcher.set`. Ask `available()` first."""

    __slots__ = ("_cls",)
    _cls: type

    def __init__(self, cls: type) -> None:
        object.__setattr__(self, "_cls", cls)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return gc.get_referents(vars(self._cls))[0]  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(self._cls))  # Look-ups are cached.


def _self_test() -> bool:
    class Sample:
        value = 1

    before = Sample().value
    Writable(Sample).value = 2
    return (before, Sample().value) == (1, 2)


available = switch.after_self_test(_self_test)

"""The raw slots of a frame: its variables, its cells, and the iterators that its `for` loops hold.

Python shows neither a frame's cells nor its evaluation stack, and without the stack a suspended generator cannot be
moved except by running it. Nothing here assumes an offset: the self-test measures them on a generator of our own, and
tries them on it. Ask `available()` before using anything but `names` and `write_locals`.
"""

from __future__ import annotations

import ctypes
import gc
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from rewriter.cpython import switch

_WORD = ctypes.sizeof(ctypes.c_void_p)
# From 3.14 a set low bit marks a reference that the slot does not own, and an empty slot is that bit alone.
_TAGGED = sys.version_info >= (3, 14)
_EMPTY = 1 if _TAGGED else 0
_POINTER = ~3


def names(code: CodeType) -> list[str]:
    """Return the variable that each slot holds. Before 3.11 an argument that is a cell has two, the first empty."""
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return [*code.co_varnames, *cells, *code.co_freevars]


def variables(frame: FrameType) -> dict[int, Any]:
    """Return what the variables' slots hold, by index. A closure's variable is given as its cell."""
    return slots(frame, 0, len(names(frame.f_code)))


def slots(frame: FrameType, first: int, count: int) -> dict[int, Any]:
    """Return the objects in these slots, by index. Each slot must be empty or live."""
    words = enumerate(_read(address(frame, first), count), first)
    return {index: _object(word) for index, word in words if word & _POINTER and word & 3 != 3}


def stack(generator: Any) -> dict[int, Any]:
    """Return what a suspended generator's evaluation stack holds, by slot index."""
    frame = generator.gi_frame
    first = len(names(frame.f_code))
    words = _words(frame, first + frame.f_code.co_stacksize)
    filled = [(index, word & _POINTER) for index, word in enumerate(words) if word & _POINTER and word & 3 != 3]
    # Slots above the top hold stale pointers, which must never be followed. The collector lists the live ones in
    # the same order, so the stack is as long as the two agree, and its objects are taken from the collector's list.
    live = gc.get_referents(generator if sys.version_info >= (3, 11) else frame)
    known = sum(index < first for index, _ in filled)
    best: list[tuple[int, Any]] = []
    for start in range(len(live)):
        run = []
        for (index, pointer), found in zip(filled, live[start:], strict=False):
            if id(found) != pointer:
                break
            run.append((index, found))
        if len(run) > len(best):
            best = run
    if len(best) < known:
        raise LookupError("the generator's slots are not laid out as expected")
    return dict(best[known:])


def put(frame: FrameType, index: int, *value: Any) -> None:
    """Replace what a live slot of a suspended frame holds. With no value, empty it."""
    slot = ctypes.c_size_t.from_address(address(frame, index))
    before = slot.value
    if value:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value[0]))
    slot.value = id(value[0]) if value else _EMPTY
    if before and not before & 1:
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(before))


def write_locals(frame: FrameType, values: dict[str, Any]) -> None:
    """Set a frame's variables as a debugger does.

    This needs no layout, and before 3.13 there is no other way into a function's frame, so the switch leaves it on.
    """
    frame.f_locals.update(values)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _object(word: int) -> Any:
    return ctypes.cast(word & _POINTER, ctypes.py_object).value


def _read(start: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(start))


def data(frame: FrameType) -> int:
    """Return where the interpreter's own record of the frame starts."""
    return id(frame) if _link is None else _read(id(frame) + _link, 1)[0]


def address(frame: FrameType, index: int) -> int:
    return data(frame) + _offset + index * _WORD


def _words(frame: FrameType, count: int) -> list[int]:
    return _read(address(frame, 0), count)


def _sample(first: object, items: Any) -> Iterator[Any]:
    for item in items:
        yield first, item


def _measure() -> tuple[int | None, int]:
    """Return where a frame object points at its data (None if it holds it), and where the slots start in that."""
    mark = object()
    generator: Any = _sample(mark, ())
    frame = generator.gi_frame
    holder = generator if sys.version_info >= (3, 11) else frame
    start = id(holder) + _read(id(holder), type(holder).__basicsize__ // _WORD + 2).index(id(mark)) * _WORD
    if holder is frame:
        return None, start - id(frame)
    for index, word in enumerate(_read(id(frame), 4)):
        if id(generator) < word < start:
            return index * _WORD, start - word
    raise LookupError


def _self_test() -> bool:
    global _link, _offset
    _link, _offset = _measure()
    first, items = object(), iter([1, 2])
    generator: Any = _sample(first, items)
    next(generator)
    held = stack(generator)
    if variables(generator.gi_frame) != {0: first, 1: items, 2: 1} or held.get(3) is not items:
        return False
    put(generator.gi_frame, 0, "other")
    put(generator.gi_frame, 3, iter([7]))
    return list(generator) == [("other", 7)]


_link: int | None = None
_offset = 0
available = switch.after_self_test(_self_test)

"""Put a generator at another `yield` without running it.

Running it there costs an item or more, and never arrives if the generator keeps its position in an object that is
restored already. So its frame's instruction, the height of its stack and its state are written as they were saved. As
in `frames`, the self-test measures the offsets. Python 3.10 keeps more than these, and 3.14 keeps them otherwise, so
there `available()` is false.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import xxhash

from rewriter.cpython import frames, switch

Spot = tuple[int, int, int]
"""A digest of the code and of Python's version, the instruction's distance from the code object, and the state."""

_WORD = ctypes.sizeof(ctypes.c_void_p)


class Fields:
    def __init__(self, frame: FrameType) -> None:
        self.instruction = ctypes.c_size_t.from_address(frames.data(frame) + _instruction)
        self.top = ctypes.c_int.from_address(frames.data(frame) + _instruction + _WORD)


def _state_of(generator: Any) -> ctypes.c_int8:
    return ctypes.c_int8.from_address(id(generator) + _state)


def signature(code: CodeType) -> int:
    return xxhash.xxh3_64_intdigest(repr((sys.hexversion, code.co_code, frames.names(code))).encode())


def spot(generator: Any, stack: dict[int, Any]) -> Spot | None:
    """Return where a live generator waits, unless it has more than `stack`: a call under way, or an exception."""
    if any(isinstance(held, BaseException) for held in gc.get_referents(generator)):
        return None
    fields, code = Fields(generator.gi_frame), generator.gi_code
    if fields.top.value != len(frames.names(code)) + len(stack):
        return None
    return signature(code), fields.instruction.value - id(code), _state_of(generator).value


def jump(generator: Any, to: Spot, stack: list[Any]) -> None:
    """The generator must have a spot of its own, and the signature of the one that it is given."""
    old = frames.stack(generator)  # Dropping an iterator can run code, so that waits until the frame is whole.
    move(generator.gi_frame, to[1], old, stack)
    _state_of(generator).value = to[2]


def move(frame: FrameType, distance: int, old: dict[int, Any], stack: list[Any]) -> None:
    """Replace the stack `old` of a frame that is not running, and set its instruction."""
    fields, first = Fields(frame), len(frames.names(frame.f_code))
    for index in reversed(old):
        fields.top.value = index
        frames.put(frame, index)
    for index, value in enumerate(stack, first):
        ctypes.c_size_t.from_address(frames.address(frame, index)).value = 0  # Above the top lie stale pointers.
        frames.put(frame, index, value)
        fields.top.value = index + 1
    fields.instruction.value = id(frame.f_code) + distance


def _sample(items: Any) -> Iterator[Any]:
    for item in items:
        yield -item
    yield from items


def _measure() -> tuple[int, int]:
    generator: Any = _sample([1])
    size, code = frames.address(generator.gi_frame, 0) - id(generator), generator.gi_code
    before = ctypes.string_at(id(generator), size)
    next(generator)
    after = ctypes.string_at(id(generator), size)
    words = (ctypes.c_size_t * (size // _WORD)).from_buffer_copy(after)
    (instruction,) = (n * _WORD for n, word in enumerate(words) if id(code) < word < id(code) + sys.getsizeof(code))
    end = frames.data(generator.gi_frame) - id(generator)
    (state,) = (at for at in range(end - _WORD, end) if before[at] != after[at])
    if ctypes.c_int.from_buffer_copy(after, instruction + _WORD).value != len(frames.names(code)) + 1:
        raise LookupError
    return instruction - end, state


def _self_test() -> bool:
    global _instruction, _state
    if not ((3, 11) <= sys.version_info < (3, 14) and frames.available()):
        return False
    _instruction, _state = _measure()
    ahead, fresh = _sample([1, 2]), _sample([])
    for _ in range(3):
        next(ahead)
    to = spot(ahead, frames.stack(ahead))
    if to:
        jump(fresh, to, [iter([7, 8])])
    return list(fresh) == [7, 8]


_instruction = _state = 0
available = switch.after_self_test(_self_test)

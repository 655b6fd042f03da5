"""A frame that is in the middle of a call, as those of a waiting thread are: its evaluation stack, and its place.

Python does not record how high such a frame's stack is. That follows from the bytecode, so it is worked out here. The
frame must stay in its call for as long as any of these functions runs. Ask `available()` before using `stack`, and
`can_jump()` before `spot` and `jump`.
"""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

from rewriter.cpython import frames, jumps, switch

Spot = tuple[int, int]
"""A digest of the code and of Python's version, and the instruction's distance from the code object."""

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX", "CALL_METHOD", "FOR_ITER")
_NEVER_GO_ON = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_ABSOLUTE", "JUMP_FORWARD", "JUMP_BACKWARD")


@functools.lru_cache(256)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(256)
def _heights(code: CodeType) -> dict[int, int]:
    """Return the stack's height ahead of each instruction, by its offset. Nothing, if the figures do not add up."""
    steps = instructions(code)
    numbers = {step.offset: number for number, step in enumerate(steps)}
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    waiting = [(0, 0), *((each.target, each.depth + each.lasti + 1) for each in handlers)]
    heights: dict[int, int] = {}
    while waiting:
        offset, height = waiting.pop()
        if offset in heights:
            if heights[offset] != height:
                return {}
            continue
        heights[offset], step = height, steps[numbers[offset]]
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            waiting.append((step.argval, height + dis.stack_effect(step.opcode, step.arg, jump=True)))
        if not step.opname.startswith(_NEVER_GO_ON):
            following = steps[numbers[offset] + 1].offset
            waiting.append((following, height + dis.stack_effect(step.opcode, step.arg, jump=False)))
    return heights if min(heights.values()) >= 0 and max(heights.values()) <= code.co_stacksize else {}


def _height_under_call(frame: FrameType) -> int | None:
    steps, heights = instructions(frame.f_code), _heights(frame.f_code)
    number = sum(step.offset <= frame.f_lasti for step in steps) - 1
    step = steps[number + (steps[number].opname == "PRECALL")]  # Python 3.11 may make the call one instruction early.
    if step.opname not in _CALLS or step.offset not in heights:
        return None
    return heights[step.offset] + dis.stack_effect(step.opcode, step.arg, jump=False) - 1  # Less its result.


def stack(frame: FrameType) -> dict[int, Any] | None:
    """Return what the stack holds beneath the call's arguments, by slot index. None if the frame is in no call."""
    height = _height_under_call(frame)
    return None if height is None else frames.slots(frame, len(frames.names(frame.f_code)), height)


def spot(frame: FrameType) -> Spot | None:
    """Return where the frame is, if it can be moved: when its callee returns, Python must read its place again."""
    held = stack(frame)
    if held is None:
        return None
    fields, code = jumps.Fields(frame), frame.f_code
    if len(held) != _height_under_call(frame) or fields.top.value != len(frames.names(code)) + len(held):
        return None
    return jumps.signature(code), fields.instruction.value - id(code)


def jump(frame: FrameType, to: Spot, new: list[Any]) -> None:
    """Make the present call return to another. The frame must have a spot, with the signature of the one given."""
    jumps.move(frame, to[1], stack(frame) or {}, new)


def _sample(items: Any, call: Any) -> list[Any]:
    seen = [call()]
    for item in items:
        try:
            seen += (item, call())
        finally:
            seen.append(None)
    return seen


def _self_test() -> bool:
    def look() -> list[Any]:
        return list((stack(sys._getframe(1)) or {}).values())

    items = iter([1])
    if not frames.available():
        return False
    seen = _sample(items, look)
    return bool(seen[0] == [] and seen[2] == [items, seen, 1])


def _twice(call: Any) -> list[int]:
    seen = []
    for item in (1, 2):
        call()
        seen.append(item)
    call()
    return seen


def _jump_test() -> bool:
    spots: list[Spot | None] = []

    def note() -> None:
        spots.append(spot(sys._getframe(1)))

    def leap() -> None:
        if spots and spots[0] and spots[-1] and spot(sys._getframe(1)) == spots[-1]:
            jump(sys._getframe(1), spots[0], [iter([7])])
            spots.clear()

    if not (available() and jumps.available()):
        return False
    _twice(note)
    return _twice(leap) == [1, 2, 2, 7]


available = switch.after_self_test(_self_test)
can_jump = switch.after_self_test(_jump_test)

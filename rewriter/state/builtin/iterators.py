"""Python's own iterators and generators, saved by their structure so that they need no replay."""

from __future__ import annotations

import dis
import inspect
import itertools
import marshal
import re
import types
import warnings
from collections import deque
from typing import Any

from rewriter import debug
from rewriter.cpython import cycles, frames, jumps, switch
from rewriter.state.builtin.code import home_of, imported, pack, unpack
from rewriter.state.handler import Inexact, Parts, Recipe, TypeHandler, Unsavable

CYCLE_INDEX = "@cycle"
_MOST_ITEMS_TO_ADVANCE = 1_000_000
_COUNT = re.compile(r"count\((-?\d+)(?:, (-?\d+))?\)")
_HIDDEN = f"a generator's position cannot be read {switch.UNAVAILABLE}"


def _reduce(iterator: Any) -> tuple[Any, tuple[Any, ...], Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # 3.12 and 3.13 announce the end of this for itertools.
        try:
            reduced = iterator.__reduce__()
        except Exception as error:
            # From 3.14 itertools has no pickles, but a count still prints its position.
            if type(iterator) is itertools.count and (numbers := _COUNT.fullmatch(repr(iterator))):
                debug.swallowed()
                return itertools.count, (int(numbers[1]), int(numbers[2] or 1)), None
            raise Unsavable(f"the position of a {type(iterator).__name__} cannot be read") from error
    return reduced[0], reduced[1], reduced[2] if len(reduced) > 2 else None


class RangeIterator(TypeHandler):
    """A range's iterator. Only its next value is saved, so a run can be resumed with a longer range."""

    phase = 2
    one_way = True

    def _rest(self, obj: Any) -> range:
        _, (numbers,), index = _reduce(obj)
        return range(numbers.start + (index or 0) * numbers.step, numbers.stop, numbers.step)

    def read(self, obj: Any) -> Parts:
        return {"next": self._rest(obj).start}

    def write(self, obj: Any, parts: Parts) -> None:
        rest = self._rest(obj)
        ahead = (parts["next"] - rest.start) // rest.step
        if ahead < 0:
            raise Inexact("a range is already past its saved place")
        deque(itertools.islice(obj, ahead), maxlen=0)

    def recipe(self, obj: Any) -> Recipe:
        return iter, (self._rest(obj),)


class SequenceIterator(TypeHandler):
    """An iterator that is a sequence and an index."""

    phase = 2
    one_way = True

    def read(self, obj: Any) -> Parts:
        _, (source,), index = _reduce(obj)
        return {} if index is None else {"source": source, "index": index}

    def fixed(self, obj: Any) -> object:
        return _reduce(obj)[2] is None  # Once exhausted it lets go of its sequence for good.

    def write(self, obj: Any, parts: Parts) -> None:
        if "index" in parts:  # A dictionary's iterator comes back as one over a list of what was left.
            obj.__setstate__(parts["index"])

    def recipe(self, obj: Any) -> Recipe:
        return _reduce(obj)[:2]


class Rebuilt(TypeHandler):
    """`enumerate`, `zip`, `itertools` and the like, which can be made at any position but not moved."""

    phase = 2
    frozen = True

    def read(self, obj: Any) -> Parts:
        _, arguments, state = _reduce(obj)
        return {**dict(enumerate(arguments)), "state": state}

    def write(self, obj: Any, parts: Parts) -> None:
        if parts.get("state") is not None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                obj.__setstate__(parts["state"])

    def recipe(self, obj: Any) -> Recipe:
        return _reduce(obj)[:2]


class Cycle(TypeHandler):
    """`itertools.cycle` where it has no pickle."""

    phase = 2
    frozen = True

    def read(self, obj: Any) -> Parts:
        return dict(zip((0, "seen", CYCLE_INDEX), cycles.read(obj), strict=True))

    def write(self, obj: Any, parts: Parts) -> None:
        cycles.write(obj, parts["seen"], parts[CYCLE_INDEX])

    def recipe(self, obj: Any) -> Recipe:
        source = cycles.read(obj)[0]
        return itertools.cycle, (() if source is None else source,)


class TeeBuffer(TypeHandler):
    """The items that one branch of an `itertools.tee` has seen and another has not."""

    frozen = True

    def read(self, obj: Any) -> Parts:
        source, items, following = _reduce(obj)[1]
        return dict(enumerate((source, following, *items)))

    def recipe(self, obj: Any) -> Recipe:
        return tee_buffer, (type(obj), *self.read(obj).values())


def tee_buffer(cls: Any, source: Any, following: Any, *items: Any) -> Any:
    return cls(source, list(items), following)


class Generator(TypeHandler):
    """A generator is its variables, its evaluation stack, and the `yield` at which it waits.

    The stack holds the iterators of its `for` loops, and the operands of an expression around the `yield`. All is
    written, unless the generator waits inside a `with`, holds something that was not saved, or has been edited. Then
    it is first run until it waits at the same `yield`, which for most is one item.
    """

    phase = 3

    def read(self, obj: Any) -> Parts:
        frame = obj.gi_frame
        if frame is None:
            return {"@": None}
        if obj.gi_running:
            raise Unsavable("the generator is running")
        if not frames.available():
            return {**frame.f_locals, "@": _place(obj)}
        parts, stack = variables_of(frame), frames.stack(obj)
        keys = stack_keys(stack)
        if len(keys) == len(stack) and jumps.available() and (spot := jumps.spot(obj, stack)):
            # One plain value: the spot, the keys of the stack from its bottom, and those of the variables.
            parts["@jump"] = marshal.dumps((spot, sorted(keys, key=keys.__getitem__), list(parts)), 2)
        return {**parts, **{key: stack[index] for key, index in keys.items()}, "@": _place(obj)}

    def _jump(self, obj: Any, parts: Parts) -> tuple[jumps.Spot, list[Any]] | None:
        """Return the saved spot and stack, if the generator can be put there."""
        if "@jump" not in parts or "@jump" not in self.read(obj):
            return None
        spot, keys, names = marshal.loads(parts["@jump"])
        if spot[0] != jumps.signature(obj.gi_code) or not parts.keys() >= {*keys, *names}:
            return None
        whole = all(_is_iterator(parts[key]) for key in keys if type(key) is int)
        return (spot, [parts[key] for key in keys]) if whole else None

    def unreadable(self, obj: Any) -> str | None:
        if frames.available() or obj.gi_frame is None:
            return None
        return _HIDDEN

    def needs_advance(self, obj: Any, parts: Parts) -> bool:
        return parts["@"] is not None and _place(obj) != parts["@"] and not self._jump(obj, parts)

    def advance(self, obj: Any, parts: Parts) -> None:
        if _place(obj) == -1:
            write_variables(obj.gi_frame, parts, only=_arguments(obj.gi_code) + obj.gi_code.co_freevars)
        try:
            for _ in itertools.islice(obj, _MOST_ITEMS_TO_ADVANCE):
                if _place(obj) == parts["@"]:
                    return
        except Exception as error:
            raise Inexact(f"the generator `{obj.__name__}` raised {error!r} on the way to its saved place") from error
        raise Inexact(f"the generator `{obj.__name__}` did not come back to its saved place")

    def write(self, obj: Any, parts: Parts) -> None:
        if parts["@"] is None:
            obj.close()
        elif _place(obj) == parts["@"]:
            write_variables(obj.gi_frame, parts)
            if frames.available():
                write_stack(obj.gi_frame, frames.stack(obj), parts)
        elif found := self._jump(obj, parts):
            write_variables(obj.gi_frame, parts)
            jumps.jump(obj, *found)

    def recipe(self, obj: Any) -> Recipe:
        if obj.gi_frame is None:
            return finished, ()
        if not frames.available():
            raise Unsavable(_HIDDEN)
        return unstarted, (pack(obj.gi_code), home_of(obj.gi_frame.f_globals))


def variables_of(frame: types.FrameType) -> Parts:
    """Return the variables of a frame that is not running, by name. A closure's is given as its cell."""
    names = frames.names(frame.f_code)
    return {names[index]: value for index, value in frames.variables(frame).items()}


def write_variables(frame: types.FrameType, parts: Parts, only: tuple[str, ...] | None = None) -> None:
    code = frame.f_code
    values = {name: parts[name] for name in only or frames.names(code) if name in parts}
    if not frames.available():
        frames.write_locals(frame, values)
        return
    # The last slot of a name is the one in use, and one for a cell must never be given anything else.
    for name, index in {name: index for index, name in enumerate(frames.names(code))}.items():
        is_cell = name in code.co_cellvars + code.co_freevars
        if name in values and (not is_cell or type(values[name]) is types.CellType):
            frames.put(frame, index, values[name])


def write_stack(frame: types.FrameType, stack: dict[int, Any], parts: Parts) -> None:
    """Replace what the frame's `stack` holds by the parts that `stack_keys` names."""
    for key, index in stack_keys(stack).items():
        # The interpreter trusts what it put there: an iterator, or a list that it is building.
        both = (parts.get(key), stack[index])
        if all(map(_is_iterator, both)) or (key in parts and _may_replace(*both)):
            frames.put(frame, index, parts[key])


def _is_iterator(obj: Any) -> bool:
    return hasattr(type(obj), "__next__")


def stack_keys(stack: dict[int, Any]) -> dict[int | str, int]:
    """Name the slots that hold state. A callable is a method about to be called, or the exit of a `with`."""
    # From 3.14 that exit is unbound, and the context manager follows it.
    stack = {index: value for index, value in stack.items() if not _is_unbound_exit(stack.get(index - 1))}
    iterators = [index for index, value in stack.items() if _is_iterator(value)]
    operands = [index for index, value in stack.items() if index not in iterators and not callable(value)]
    return {**dict(enumerate(iterators)), **{f"@operand {number}": index for number, index in enumerate(operands)}}


def _is_unbound_exit(value: Any) -> bool:
    return type(value) in (types.FunctionType, types.MethodDescriptorType) and value.__name__ == "__exit__"


def _may_replace(saved: Any, present: Any) -> bool:
    if _is_iterator(present) or isinstance(present, (BaseException, types.TracebackType)):
        return False
    return type(saved) is type(present) or type(present) not in (list, dict, set, tuple, type(None))


def _place(generator: Any) -> int | None:
    """Number the `yield` at which the generator waits, since offsets move when code is edited; -1 before the first."""
    if generator.gi_frame is None:
        return None
    if inspect.getgeneratorstate(generator) == inspect.GEN_CREATED:
        return -1
    operations = generator.gi_code.co_code[: generator.gi_frame.f_lasti + 1 : 2]
    # Python 3.10 waits one instruction before its YIELD_FROM, so count the instruction that prepares it.
    return sum(operations.count(dis.opmap[name]) for name in ("YIELD_VALUE", "GET_YIELD_FROM_ITER"))


def _arguments(code: types.CodeType) -> tuple[str, ...]:
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]


def finished() -> Any:
    generator = (None for _ in ())
    generator.close()
    return generator


def unstarted(packed: tuple[str, bytes], home: str) -> Any:
    """Make a generator whose arguments are placeholders; they are written before it runs."""
    code = unpack(packed)
    cells = tuple(types.CellType() for _ in code.co_freevars)
    make = types.FunctionType(code, vars(imported(home)), closure=cells or None)
    named = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    # A generator expression's argument must be an iterator, or the interpreter would crash on it.
    return make(*[iter(()) for _ in range(code.co_argcount)], **dict.fromkeys(named))


GENERATOR = Generator()


def handler_for(cls: type) -> TypeHandler | None:
    """Return the handler for an iterator that is built into Python."""
    if cls is types.GeneratorType:
        return GENERATOR
    if cls.__name__ == "_tee_dataobject":
        return TeeBuffer()
    if cls.__module__ not in ("builtins", "itertools", "collections", "_collections") or not hasattr(cls, "__next__"):
        return None
    if cls.__name__ in ("range_iterator", "longrange_iterator"):
        return RangeIterator()
    if cls.__name__ in ("list_iterator", "tuple_iterator", "iterator", "list_reverseiterator", "reversed"):
        return SequenceIterator()
    return Cycle() if cls is itertools.cycle and cycles.available() else Rebuilt()

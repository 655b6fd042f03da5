"""The type handlers for the script's threads.

A resting thread is much like a generator: its variables, the iterators of its `for` loops, and the call in which it
waits. A restore brings a thread to that call, and writes the rest into its frames. That is the thread which set-up has
started, or a new one if the loop had started it.
"""

from __future__ import annotations

import marshal
import queue
import threading
from types import FrameType
from typing import Any

from rewriter.cpython import calls
from rewriter.determinism.threads.crew import Crew, Member, Rest, crew_of
from rewriter.determinism.threads.habits import function_of
from rewriter.process import Process, current
from rewriter.state.builtin import external, stdlib
from rewriter.state.builtin.instances import blank, refill
from rewriter.state.builtin.iterators import stack_keys, variables_of, write_stack, write_variables
from rewriter.state.handler import Disposable, External, Inexact, Parts, Recipe, Unsavable

_MOST_ITEMS_TO_DROP = 1_000_000
_CALL = ("_target", "_args", "_kwargs")


def register(process: Process, crew: Crew) -> None:
    owns, handlers = process.project.owns_class, process.handlers
    handlers.register(Crew, CrewHandler())
    handlers.register(Member, MemberHandler())
    handlers.register(queue.Queue, QueueHandler(crew))
    named, incidental = external.SimpleQueue(), external.SimpleQueue()
    named.incidental = False
    handlers.register(queue.SimpleQueue, lambda each: named if each in crew.simple_queues else incidental)
    handlers.register_named("threading.Thread", ThreadHandler(crew, lambda cls: owns(cls) or hasattr(cls, "__next__")))


def the_crew() -> Crew | None:
    process = current()
    return crew_of(process) if process else None


class CrewHandler(External):
    """Lists the threads that take turns with the script. A restore ends those that had ended."""

    phase = 5

    def read(self, obj: Crew) -> Parts:
        members = {member.number: member for member in list(obj.members.values()) if member.number}
        return {**members, "@alive": " ".join(map(str, members)), "@started": obj.started}

    def write(self, obj: Crew, parts: Parts) -> None:
        obj.count_to(parts["@started"])

    def recipe(self, obj: Crew) -> Recipe:
        return the_crew, ()

    def before_restore(self, obj: Crew, changed: Parts) -> bool:
        """Not later: closing the generator that such a thread feeds may join it."""
        if has_surplus := "@alive" in changed and self.needs_advance(obj, changed):
            self.advance(obj, changed)
        return has_surplus

    def needs_advance(self, obj: Crew, parts: Parts) -> bool:
        return bool(self._surplus(obj, parts))

    def advance(self, obj: Crew, parts: Parts) -> None:
        for member in self._surplus(obj, parts):
            obj.end(member)

    def _surplus(self, crew: Crew, parts: Parts) -> list[Member]:
        alive = parts["@alive"].split()
        return [member for member in list(crew.members.values()) if member.is_saved and str(member.number) not in alive]


class MemberHandler(External):
    """The keys of a frame's parts start with its function's name."""

    phase, incidental, holds_others = 4, False, True

    def read(self, obj: Member) -> Parts:
        with obj.crew.gate:
            if not (obj.is_saved and (rest := obj.rest)):
                return {}
            obj.has_moved = False
            parts: Parts = {}
            jumps = []
            for prefix, frame in _named(rest):
                variables, stack = variables_of(frame), calls.stack(frame) or {}
                parts |= {f"{prefix}{name}": value for name, value in variables.items()}
                parts |= {f"{prefix}{key}": stack[index] for key, index in stack_keys(stack).items()}
                jumps.append((_spot(frame), len(stack), list(variables)))
            if _is_put(rest):
                parts["@item"] = variables_of(rest.frame)["item"]
            parts |= {"@at": rest.at, "@place": _place(rest), "@jumps": marshal.dumps(jumps, 2)}
        for index, semaphore in enumerate(obj.habits.using(threading.Semaphore)):  # Any other is taken for a lock.
            parts |= {f"@semaphore {index}": semaphore, f"@count {index}": semaphore._value}
        for index, own in enumerate(obj.locals):
            parts |= {f"@local {index}.{name}": value for name, value in own.items()}
        return parts | {"@tasks": obj.handed_out} | {f"@{name}": getattr(obj.thread, name) for name in _CALL}

    def unreadable(self, obj: Member) -> str | None:
        if obj.problem and obj.habits.gives:
            return f"the thread of {obj.describe()} hands things to the script, and {obj.problem}"
        return None

    def recipe(self, obj: Member) -> Recipe:
        if obj.is_saved:
            return Member, (obj.crew, obj.thread, obj.number)
        raise Unsavable(reason) if (reason := self.unreadable(obj)) else Disposable

    def needs_advance(self, obj: Member, parts: Parts) -> bool:
        if "@place" not in parts:
            return False
        obj.crew.settle()  # An event that has been written may have woken it.
        return obj.has_moved or not self._can_write(obj, parts)

    def advance(self, obj: Member, parts: Parts) -> None:
        """Start the thread if need be, and take items out of its way until it waits where it can be written."""
        thread, crew = obj.thread, obj.crew
        if thread.ident is None:
            vars(thread).update({name: parts[f"@{name}"] for name in _CALL})
            crew.enlist(obj, function_of(thread))
            threading.Thread.start(thread)
        for _ in range(_MOST_ITEMS_TO_DROP):
            crew.settle()
            obj.has_moved = False
            if self._can_write(obj, parts):
                return
            if not (obj.is_saved and obj.rest and _is_put(obj.rest)):
                break
            queue.Queue.get(obj.rest.at, block=False)
        raise Inexact(f"the thread of {obj.describe()} did not come back to where it had waited")

    def write(self, obj: Member, parts: Parts) -> None:
        with obj.crew.gate:
            if "@place" not in parts or not (rest := obj.rest):
                return
            moves = {} if _place(rest) == parts["@place"] else _moves(rest, parts) or {}
            obj.replaced = []
            for prefix, frame in _named(rest):
                own, stack = _parts_of(prefix, parts), calls.stack(frame) or {}
                obj.replaced += variables_of(frame).values()
                write_variables(frame, own)
                calls.jump(frame, *moves[prefix]) if prefix in moves else write_stack(frame, stack, own)
            if "@item" in parts:
                write_variables(rest.frame, {"item": parts["@item"]})
        obj.handed_out = parts["@tasks"]
        for index, own in enumerate(obj.locals):
            refill(own, _parts_of(f"@local {index}.", parts))
        for key, semaphore in parts.items():
            if key.startswith("@semaphore"):
                semaphore._value = parts[key.replace("semaphore", "count")]

    def _can_write(self, obj: Member, parts: Parts) -> bool:
        with obj.crew.gate:
            if not (obj.is_saved and (rest := obj.rest) and rest.at is parts.get("@at")):
                return False
            return _place(rest) == parts["@place"] or _moves(rest, parts) is not None


def _is_put(rest: Rest) -> bool:
    return rest.frame.f_code is queue.Queue.put.__code__


def _named(rest: Rest) -> list[tuple[str, FrameType]]:
    named: dict[str, FrameType] = {}
    for frame in rest.callers():
        name = frame.f_code.co_name
        named[f"{name}#{len(named)}." if f"{name}." in named else f"{name}."] = frame
    return list(named.items())


def _parts_of(prefix: str, parts: Parts) -> Parts:
    own = {key.removeprefix(prefix): value for key, value in parts.items() if key.startswith(prefix)}
    return {int(key) if key.isdigit() else key: value for key, value in own.items()}


def _place(rest: Rest) -> str:
    """Name each frame and its call, such as the second `put`. Offsets would move when a print is added."""
    callers, words = rest.callers(), list[str]()
    for frame, callee in zip(callers, [*(each.f_code.co_name for each in callers[1:]), rest.method], strict=True):
        steps = calls.instructions(frame.f_code)
        mentions = sum(step.argval == callee for step in steps if step.offset <= frame.f_lasti and step.arg is not None)
        words += (frame.f_code.co_name, f"({mentions})" if mentions else f"(at{frame.f_lasti})")
    return " ".join([*words, rest.method])


def _spot(frame: FrameType) -> calls.Spot | None:
    """Only a frame whose stack holds nothing but the iterators of its loops is moved."""
    stack = calls.stack(frame) or {}
    is_plain = list(stack_keys(stack)) == list(range(len(stack)))
    return calls.spot(frame) if is_plain and calls.can_jump() else None


def _moves(rest: Rest, parts: Parts) -> dict[str, tuple[calls.Spot, list[Any]]] | None:
    """Return the jumps that take the thread's frames to the saved place. None if it must run there."""
    now, saved = _place(rest).split(), parts["@place"].split()
    if now[::2] != saved[::2]:
        return None
    moves = {}
    for (prefix, frame), here, there, (spot, height, names) in zip(
        _named(rest), now[1::2], saved[1::2], marshal.loads(parts["@jumps"]), strict=True
    ):
        if here != there:
            own, present = _parts_of(prefix, parts), _spot(frame)
            iterators = [own.get(key) for key in range(height)]
            is_whole = own.keys() >= {*names} and all(hasattr(type(each), "__next__") for each in iterators)
            if not (spot and present and spot[0] == present[0] and is_whole):
                return None
            moves[prefix] = (spot, iterators)
    return moves


class ThreadHandler(external.Thread):
    """The `Thread` object of a thread that is saved has nothing to hide."""

    def __init__(self, crew: Crew, has_attributes: Any) -> None:
        super().__init__(has_attributes)
        self._crew = crew

    def _is_saved(self, thread: Any) -> bool:
        return (member := self._crew.members.get(id(thread))) is not None and member.is_saved

    def unreadable(self, obj: Any) -> str | None:
        return None if self._is_saved(obj) else super().unreadable(obj)

    def recipe(self, obj: Any) -> Recipe:
        return (unstarted, (type(obj), obj.name, obj.daemon)) if self._is_saved(obj) else super().recipe(obj)


def unstarted(cls: type, name: str, daemon: bool) -> Any:
    thread = blank(cls)
    threading.Thread.__init__(thread, name=name, daemon=daemon)
    return thread


class QueueHandler(stdlib.Queue):
    """A queue needs no warning of its own if each thread that may fill it is saved, or is named."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def unreadable(self, obj: Any) -> str | None:
        members = list(self._crew.members.values())
        known = [member.rest.waiter for member in members if member.rest and member.number]
        has_strangers = any(waiter not in known for waiter in list(obj.not_full._waiters))
        has_others = not self._crew.is_on or any(member.habits.puts and not member.number for member in members)
        is_filled = has_others and obj.qsize() and not obj.not_full._waiters
        return super().unreadable(obj) if has_strangers or is_filled else None

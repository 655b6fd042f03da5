"""Follow the threads that the script starts, and bring them to rest before their state is read or written.

Queues, events and semaphores all wait in `Condition.wait`, so that is the one place where a thread is seen to rest.
"""

from __future__ import annotations

import contextlib
import inspect
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from rewriter import debug
from rewriter.cpython import calls, switch
from rewriter.determinism.pools.waiting import PATIENCE_SECONDS
from rewriter.determinism.threads.habits import Habits, function_of, habits_of
from rewriter.process import Process, adapters
from rewriter.process.observer import Observer
from rewriter.script import stack

ROOT = "@threads"
_BRIEF_SECONDS = 1.0
"""The patience with a daemon that has no queue. It may be a server."""
_LONGEST_PAUSE = 2.0
_SYNC_MODULES = ("threading", "queue")
_WAITS = ("put", "get", "join", "wait", "wait_for", "acquire")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Rest(NamedTuple):
    """A wait that a thread's own code has asked for."""

    at: Any
    """The queue, event or condition."""
    method: str
    frame: FrameType
    """That of the method."""
    condition: Any
    waiter: Any
    """The lock on which the thread sleeps. It is among the condition's waiters until it is notified."""
    is_timer: bool

    @property
    def is_over(self) -> bool:
        return self.waiter not in self.condition._waiters

    def callers(self) -> list[FrameType]:
        """Return the frames of the thread's own code, outermost first."""
        return [each for each in stack.frames(self.frame) if not _is_machinery(each)][::-1]


class Member:
    """One followed thread. Those that take turns with the script are numbered over the whole run, from 1."""

    def __init__(self, crew: Crew, thread: Any, number: int = 0) -> None:
        self.crew, self.thread, self.number = crew, thread, number
        self.code: CodeType | None = None
        self.habits = Habits()
        self.handed_out = 0
        """The tasks that it has given to pools."""
        self.locals: list[dict[str, Any]] = []
        """Its own dictionary of each thread-local object. Only the thread itself can get at those."""
        self.rest: Rest | None = None
        self.problem: str | None = None
        """Why it could not be saved when the crew last settled."""
        self.has_moved = self.must_end = self.is_joined = False
        self.replaced: list[Any] = []
        """What a restore took out of its frames. From Python 3.14 their stacks may hold that without a reference."""

    @property
    def is_saved(self) -> bool:
        return self.rest is not None and self.problem is None and self.habits.takes_turns

    @property
    def is_ahead(self) -> bool:
        """It waits with an item that nobody has asked for yet."""
        return (rest := self.rest) is not None and rest.method == "put"

    def describe(self) -> str:
        assert self.code
        return f"`{self.code.co_name}` ({self.crew.relative(self.code.co_filename)}:{self.code.co_firstlineno})"


class Crew(Observer):
    """The script's threads. `crew_of` finds it among the observers."""

    def __init__(self, process: Process) -> None:
        self._process, self.relative = process, process.project.relative
        self.members: dict[int, Member] = {}
        """By the id of the thread, in the order of their starts."""
        self.started = 0
        self.simple_queues: weakref.WeakSet[Any] = weakref.WeakSet()
        self.gate = threading.RLock()
        """No thread leaves its wait while this is held, so its frames can be read."""
        self.is_steady: dict[str, bool] = {}
        """By a function's name: its threads have always come to rest, so how far they are does not follow the clock."""
        self._holds = 0
        self._restless: set[CodeType | None] = set()
        """The functions of threads that have outlasted our patience. We do not wait for them again."""
        self._paused_until = 0.0
        self._is_patched = False

    @property
    def is_on(self) -> bool:
        """A process that saves no run leaves its threads alone."""
        return self._process.session is not None

    # In place of the methods of `threading`.

    def start(self, original: Callable[[Any], None], thread: Any) -> None:
        if self.is_on and (function := self._function_to_follow(thread)):
            self.enlist(Member(self, thread), function)
        original(thread)

    def _function_to_follow(self, thread: Any) -> Any:
        """The project's function, or that of a library's thread which feeds an iterator. Adapters see to their own."""
        if id(thread) in self.members or getattr(thread, "ident", 0) is not None:
            return None
        function = function_of(thread)
        if function is None:
            return None
        if self._process.project.owns(function.__code__.co_filename):
            return function
        library = str(function.__module__).partition(".")[0]
        if library in sys.stdlib_module_names or not (hasattr(type(thread), "__next__") or _is_started_by_iterator()):
            return None
        return function if not adapters.has_adapter(library) and habits_of(self._process.project, thread).puts else None

    def enlist(self, member: Member, function: Any) -> None:
        """Follow a thread that is about to start."""
        process = self._process
        if not self._is_patched:
            self._is_patched = True
            process.patcher.wrap(threading.Condition, "wait", self._wait)
            process.patcher.wrap(threading.Thread, "join", self._join)
        self.release()
        member.code, member.habits = function.__code__, habits_of(process.project, member.thread)
        self.simple_queues.update(member.habits.using(queue.SimpleQueue))
        if member.habits.takes_turns:
            if not member.number:
                member.number = self.started + 1
            self.count_to(max(self.started, member.number))
        self._forget_ended()
        self.members[id(member.thread)] = member

    def count_to(self, started: int) -> None:
        """The crew is part of the state from its first numbered thread on."""
        self.started, self._process.library_objects[ROOT] = started, self

    def next_task(self) -> tuple[int, int] | None:
        """Name the next task that the calling thread gives to a pool, if that thread is a numbered one."""
        member = self.members.get(id(threading.current_thread()))
        if member is None or not member.number:
            return None
        member.handed_out += 1
        return member.number, member.handed_out

    def _join(self, original: Callable[..., None], thread: Any, timeout: float | None = None) -> None:
        if member := self.members.get(id(thread)):
            member.is_joined = True
            self.release()
        original(thread, timeout)

    def _wait(self, original: Callable[..., bool], condition: Any, timeout: float | None = None) -> bool:
        member = self.members.get(id(threading.current_thread())) if self.members else None
        if member is None and self._paused_until and threading.current_thread() is threading.main_thread():
            self.release()  # The script may be waiting for one of them.
        frame = self._asking_frame(member) if member else None
        if member is None or frame is None or (timeout is not None and timeout <= 0) or not condition._is_owned():
            return original(condition, timeout)
        at, method = (condition, "wait") if stack.is_ours(frame) else (frame.f_locals["self"], frame.f_code.co_name)
        is_timer = timeout is not None and isinstance(at, threading.Event)
        rest = Rest(at, method, frame, condition, threading.Lock(), is_timer)
        return self._sleep(member, rest, -1 if timeout is None else timeout)

    def _asking_frame(self, member: Member) -> FrameType | None:
        """Return the frame of the method that the thread's own code called. A library's wait is part of its work."""
        callee = sys._getframe(1)
        for frame in stack.frames(callee):
            if not _is_machinery(frame):
                assert member.code
                is_own = self._process.project.owns_frame(frame) or frame.f_code.co_filename == member.code.co_filename
                return callee if is_own and (stack.is_ours(callee) or callee.f_code.co_name in _WAITS) else None
            callee = frame
        return None

    def _sleep(self, member: Member, rest: Rest, seconds: float) -> bool:
        """Do as `Condition.wait` does, but look at the gate before taking the condition's lock again."""
        condition, waiter = rest.condition, rest.waiter
        if member.habits.uses:
            member.locals = [each.__dict__ for each in member.habits.using(threading.local)]
        waiter.acquire()
        condition._waiters.append(waiter)
        depth = condition._release_save()
        member.rest = rest
        try:
            is_notified = member.must_end or waiter.acquire(True, seconds)
            while self.is_paused:
                time.sleep(0.001)
            deadline = time.monotonic() + (0 if rest.is_timer else PATIENCE_SECONDS)
            while True:
                with self.gate:  # A timeout must not let it run while its state is being read or written.
                    if is_notified or not self._holds or member.is_joined or time.monotonic() >= deadline:
                        member.rest = None
                        member.has_moved |= is_notified
                        break
                is_notified = waiter.acquire(True, 0.01)
        finally:
            member.rest = None
            condition._acquire_restore(depth)
            if waiter in condition._waiters:
                condition._waiters.remove(waiter)
        if member.must_end:
            raise SystemExit
        return bool(is_notified)

    # For the main thread.

    @contextlib.contextmanager
    def at_rest(self) -> Iterator[None]:
        """Wait until the threads rest. Within the block, only a notification wakes one."""
        self._holds += 1
        try:
            self.settle()
            yield
        finally:
            self._holds -= 1

    def settle(self) -> None:
        """Wait until each thread has ended, or waits for something that only the script can do."""
        if not self.members or threading.current_thread() is not threading.main_thread():
            return
        self.release()
        began, pause = time.monotonic(), 0.0001
        while True:
            with self.gate:
                self._forget_ended()
                awaited = [member for member in list(self.members.values()) if self._patience(member)]
                # One that rests cannot wake another. So first see that all rest, and then that none has been woken.
                busy = [member for member in awaited if member.rest is None]
                busy = busy or [member for member in awaited if member.rest and not self._is_still(member, member.rest)]
                if not busy:
                    for member in self.members.values():
                        member.problem = self._problem(member)
                        if member.code and member.number:
                            name = member.code.co_name
                            self.is_steady[name] = self.is_steady.get(name, True) and member.is_saved
                    return
            for member in busy:
                if time.monotonic() - began > self._patience(member):
                    debug.log(f"{member.thread.name} has neither ended nor come to rest, and is left to run")
                    self._restless.add(member.code)
            time.sleep(pause := min(2 * pause, 0.005))

    def _is_still(self, member: Member, rest: Rest) -> bool:
        """A timer ends by itself, so one that is only a pause between two items is no rest."""
        return not (rest.is_over or (rest.is_timer and member.habits.gives))

    def _patience(self, member: Member) -> float:
        habits = member.habits
        if member.code in self._restless or not (habits.takes_turns or habits.ends):
            return 0.0
        return PATIENCE_SECONDS if habits.takes_turns or not member.thread.daemon else _BRIEF_SECONDS

    def _problem(self, member: Member) -> str | None:
        rest = member.rest
        if rest is None or member.code in self._restless:
            return f"it did not come to wait for the script within {PATIENCE_SECONDS:.0f} s"
        if rest.is_timer:
            return "it goes by the clock"
        if isinstance(rest.at, (threading.Semaphore, threading.Barrier)) and rest.at not in member.habits.uses:
            return f"it waits at a {type(rest.at).__name__}, whose count is not saved"
        if any(each is not member and each.rest and each.rest.at is rest.at for each in self.members.values()):
            return f"several threads wait at one {type(rest.at).__name__}, in an order that follows the clock"
        if not calls.available():
            return f"its place cannot be read {switch.UNAVAILABLE}"
        if any(each.f_code.co_flags & _SUSPENDS or calls.stack(each) is None for each in rest.callers()):
            return "it waits inside a generator or an operator"
        return None

    def end(self, member: Member) -> None:
        """Have a resting thread leave by `SystemExit`, which `threading` passes over in silence."""
        member.must_end = True
        if rest := member.rest:
            with rest.condition:
                rest.condition.notify_all()
        self.settle()

    def pause(self) -> None:
        """Keep the threads from leaving their waits, until the script needs one, or for a short time."""
        self._paused_until = time.monotonic() + _LONGEST_PAUSE

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def release(self) -> None:
        self._paused_until = 0.0

    def _forget_ended(self) -> None:
        for key, member in list(self.members.items()):
            if member.thread.ident is not None and not member.thread.is_alive():
                self.members.pop(key, None)

    def forked(self) -> None:
        self.members, self.gate, self._paused_until = {}, threading.RLock(), 0.0
        self._process.library_objects.pop(ROOT, None)


def _is_machinery(frame: FrameType) -> bool:
    return stack.is_ours(frame) or stack.module_of(frame) in _SYNC_MODULES


def _is_started_by_iterator() -> bool:
    frame = stack.caller()
    if frame is None or frame.f_code.co_flags & inspect.CO_GENERATOR:
        return frame is not None
    return frame.f_code.co_varnames[:1] == ("self",) and hasattr(type(frame.f_locals.get("self")), "__iter__")


def crew_of(process: Process) -> Crew | None:
    return next((observer for observer in process.observers if isinstance(observer, Crew)), None)

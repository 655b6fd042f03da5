"""Vector environments that keep each environment in a worker process, at the other end of a pipe.

The worker's end of the pipe is replaced by one that answers our requests between the library's commands. A reply that
the script has yet to collect, as after `step_async`, comes out of the pipe ahead of our answer. It is saved with the
worker's state, and the worker then sends it again. Workers that the loop had started are started again by a restore.
"""

from __future__ import annotations

import functools
import inspect
import multiprocessing.process
import pickle
import signal
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from rewriter.adapters import _stopping
from rewriter.plugin import (
    Disposable,
    Host,
    Inexact,
    Instance,
    Parts,
    Recipe,
    Unsavable,
    WorkerState,
    attributes,
    blank,
    debug,
    frames,
    require,
    write_locals,
)

_ANSWER = b"detrain answer:"
"""Starts each of our answers, and no pickle."""
_COMMANDS = ("reset", "reset_async", "step_async", "call_async", "get_attr", "set_attr", "env_method")
_WORKERS = "@workers"
_ORIGIN = "_detrain_origin"
"""An attribute of one that a loop has made: the constructor's arguments, and the workers' seeds."""


def follow(host: Host, cls: Any, pipes: str, handles: tuple[str, ...], is_busy: Callable[[Any], bool]) -> None:
    """Save the workers of a class whose constructor starts them, and lists them as `processes`.

    `pipes` names the attribute with the parent's ends, and `handles` any others that only set-up can make.
    `is_busy(envs)` tells whether a command is under way.
    """
    require(multiprocessing.process.BaseProcess(), "_target", "_popen")
    constructor = inspect.unwrap(cls.__init__).__code__
    parameters = list(inspect.signature(cls.__init__).parameters)[1:]
    handler = VectorEnvHandler(host, cls, pipes, handles, is_busy)

    def start(original: Callable[[Any], None], worker: Any) -> None:
        caller = _caller()
        if caller.f_code is not constructor:
            return original(worker)
        variables = caller.f_locals
        envs, seed = variables["self"], handler.seeds.pop(0) if handler.seeds else host.entropy() % 2**32
        worker._target = functools.partial(serve, worker._target, seed)
        original(worker)
        _stopping.stop_by_other_signal(worker)
        handler.followed[id(envs)] = envs
        if host.in_loop:
            arguments = {name: variables[name] for name in parameters}
            attributes(envs).setdefault(_ORIGIN, (arguments, []))[1].append(seed)
        return None

    def command(original: Callable[..., Any], envs: Any, *args: Any, **kwargs: Any) -> Any:
        with handler.turn:
            handler.users[id(envs)] = threading.current_thread()
        return original(envs, *args, **kwargs)

    host.wrap(multiprocessing.process.BaseProcess, "start", start)
    for name in filter(vars(cls).__contains__, _COMMANDS):
        host.wrap(cls, name, command)
    host.register(cls, handler)
    host.observe(synchronize=handler.wait_for_commands, flush=handler.flush, forked=lambda _: handler.followed.clear())


def _caller() -> FrameType:
    return next(each for each in frames() if not each.f_globals.get("__name__", "").startswith("rewriter."))


# In the script's process


class VectorEnvHandler(Instance):
    phase = 1

    def __init__(
        self, host: Host, cls: Any, pipes: str, handles: tuple[str, ...], is_busy: Callable[[Any], bool]
    ) -> None:
        self._host, self._cls, self._pipes, self._is_busy = host, cls, pipes, is_busy
        self.users: dict[int, threading.Thread] = {}
        """The thread that last gave each a command. While it runs, it could take our answers for its own."""
        self.turn = threading.RLock()
        """Held while we talk to workers, so that no thread begins to."""
        self.seeds: list[int] = []
        """For the workers that a restore is starting again."""
        self.ignored = frozenset({pipes, "processes", "closed", *handles})
        self.followed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._files: set[str] = set()
        self._unsaved: dict[int, str | None] = {}

    def _is_open(self, envs: Any) -> bool:
        return id(envs) in self.followed and not envs.closed and self._is_free(envs)

    def _is_free(self, envs: Any) -> bool:
        return self._host.is_still(self.users.get(id(envs), threading.current_thread()))

    def flush(self) -> None:
        """Each request has a worker write out its files."""
        self.wait_for_commands(in_any_case=True)

    def wait_for_commands(self, in_any_case: bool = False) -> None:
        """A worker in the middle of a step may be writing to shared memory."""
        for envs in list(self.followed.values()):
            with self.turn, debug.suppress(AttributeError, OSError, EOFError):  # Half made, or dead: `read` tells.
                if self._is_open(envs) and (in_any_case or self._is_busy(envs)):
                    self._wait_for(envs)

    def _wait_for(self, envs: Any) -> None:
        answers = _ask_all(getattr(envs, self._pipes), "wait")
        for path in {path for answer, _ in answers for path in answer.files} - self._files:
            self._files.add(path)
            self._host.leave_alone(path, is_saved=True)

    def read(self, obj: Any) -> Parts:
        parts = {**super().read(obj), "@closed": obj.closed}
        with self.turn:
            answers = _ask_all(getattr(obj, self._pipes), "save") if self._is_open(obj) else []
        if answers:
            self._unsaved[id(obj)] = next((answer.problem for answer, _ in answers if answer.problem), None)
            parts[_WORKERS] = pickle.dumps([(answer.state, replies) for answer, replies in answers])
        return parts

    def unreadable(self, obj: Any) -> str | None:
        if id(obj) not in self.followed and not obj.closed:
            return "its workers were not started by the library's constructor in this process"
        if not (obj.closed or self._is_free(obj)):
            return "a thread that does not wait for the script is using its workers"
        return self._unsaved.pop(id(obj), None)

    def write(self, obj: Any, parts: Parts) -> None:
        if parts.get("@closed") and self._is_open(obj):
            obj.close()
        if parts.get("shared_memory") and _ORIGIN in parts:  # The workers write to the memory that they were given.
            _copy_into(obj.observations, parts["observations"])
            parts = parts | {"observations": obj.observations}
        super().write(obj, {name: part for name, part in parts.items() if not name.startswith("@")})
        if _WORKERS not in parts or obj.closed:
            return
        with self.turn:
            self._restore_workers(obj, pickle.loads(parts[_WORKERS]))

    def _restore_workers(self, obj: Any, saved: list[tuple[bytes | None, list[bytes]]]) -> None:
        if not self._is_open(obj):
            raise Inexact(f"the workers of a {type(obj).__name__} cannot be reached")
        pipes = attributes(obj)[self._pipes]
        if len(pipes) != len(saved):
            raise Inexact(f"a {type(obj).__name__} had {len(saved)} workers, and now has {len(pipes)}")
        for pipe, (state, replies) in zip(pipes, saved, strict=True):
            pipe.send(Request("wait"))
            _collect(pipe)  # This drops set-up's replies. A worker that is blocked on one could not take a large state.
            pipe.send(Request("restore", state))
            if problem := _collect(pipe)[0].problem:
                raise Inexact(problem)
            pipe.send(Request("repeat", replies))

    def recipe(self, obj: Any) -> Recipe:
        if obj.closed:
            raise Disposable
        own = attributes(obj)
        if _ORIGIN not in own or (own.get("shared_memory") and not own.get("copy")):
            raise Unsavable("its workers were started inside the loop, and cannot be given the same memory again")
        return blank, (type(obj),)

    def needs_advance(self, obj: Any, parts: Parts) -> bool:
        return _ORIGIN in parts and id(obj) not in self.followed

    def advance(self, obj: Any, parts: Parts) -> None:
        arguments, seeds = parts[_ORIGIN]
        self.seeds = list(seeds)
        self._cls.__init__(obj, **arguments)


def _copy_into(arrays: Any, saved: Any) -> None:
    if isinstance(arrays, (dict, tuple, list)):
        for key in arrays if isinstance(arrays, dict) else range(len(arrays)):
            _copy_into(arrays[key], saved[key])
    else:
        arrays[...] = saved


class Request(NamedTuple):
    action: str
    data: Any = None


class Answer(NamedTuple):
    state: bytes | None = None
    problem: str | None = None
    files: Sequence[str] = ()


def _ask_all(pipes: list[Any], action: str) -> list[tuple[Answer, list[bytes]]]:
    """Return each worker's answer and the replies that the script has yet to collect, which stay there for it."""
    asked, answers, failure = [], [], None
    for pipe in pipes:
        try:
            if pipe is None:
                raise EOFError("a worker has failed")
            pipe.send(Request(action))
            asked.append(pipe)
        except (OSError, EOFError) as error:
            debug.swallowed()
            failure = error
    for pipe in asked:  # Even if one has died, no answer of ours may be left for the library to find.
        try:
            answers.append(_collect(pipe))
            if replies := answers[-1][1]:
                pipe.send(Request("repeat", replies))
        except (OSError, EOFError) as error:
            debug.swallowed()
            failure = error
    if failure:
        raise OSError("an environment's worker has ended") from failure
    return answers


def _collect(pipe: Any) -> tuple[Answer, list[bytes]]:
    replies = []
    while not (message := pipe.recv_bytes()).startswith(_ANSWER):
        replies.append(message)
    return Answer(*pickle.loads(message[len(_ANSWER) :])), replies


# In a worker


def serve(work: Callable[..., None], seed: int, *args: Any) -> None:
    """Run the library's worker function. The first pipe among its arguments is its own end."""
    _stopping.outlast(signal.SIGTERM, signal.SIGINT)
    at = next(index for index, each in enumerate(args) if hasattr(each, "recv_bytes"))
    work(*args[:at], _WorkerEnd(args[at], WorkerState(seed, with_files=True)), *args[at + 1 :])


class _WorkerEnd:
    """Stands for a worker's end of the pipe. The state is the variables of the function that calls `recv`."""

    def __init__(self, pipe: Any, state: WorkerState) -> None:
        self._pipe, self._state = pipe, state
        self._has_begun = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pipe, name)

    def recv(self) -> Any:
        frame = _caller()
        if not self._has_begun:
            self._has_begun = True
            self._state.begin(_variables(frame))
        try:
            while type(message := self._pipe.recv()) is Request:
                if message.action == "repeat":
                    for reply in message.data:
                        self._pipe.send_bytes(reply)
                else:
                    self._pipe.send_bytes(_ANSWER + pickle.dumps(tuple(self._answer(message, frame))))
        except (EOFError, ConnectionError):
            raise SystemExit(0) from None  # The script has been stopped, and there is nobody to report to.
        return message

    def _answer(self, request: Request, frame: FrameType) -> Answer:
        try:
            if request.action == "wait":
                return Answer(files=self._state.flush())
            if request.action == "save":
                if (saved := self._state.save(_variables(frame))) is None:
                    return Answer(None, "the environment in a worker cannot be read")
                return Answer(pickle.dumps(saved.state), next((f"in a worker, {why}" for why in saved.unsaved), None))
            if request.action == "restore" and request.data is not None:
                write_locals(frame, self._state.restore(pickle.loads(request.data)))
        except Exception as error:
            debug.swallowed()
            return Answer(None, f"in a worker, {error if isinstance(error, Inexact) else repr(error)}")
        return Answer()


def _variables(frame: FrameType) -> dict[str, Any]:
    """The arguments are left out: they are the pipes, the shared memory and the like."""
    arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    return {name: value for name, value in frame.f_locals.items() if name not in arguments}

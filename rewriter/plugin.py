"""The interface for adapters: ours, and those that other packages offer through the entry points `detrain.adapters`.

An adapter holds all knowledge of one library. It is a module with a function `install(host)`, which is called once the
script has imported that library. Through the `Host` it seeds the library, says how to save its objects and its global
state, and patches it. docs/plugins.md has a guide and the reference.

The names in `__all__`, and the members of `Host` without an underscore, keep working in later releases. Nothing else
in `rewriter` is meant for an adapter.
"""

from __future__ import annotations

import importlib
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import FrameType, ModuleType
from typing import Any, NoReturn

from rewriter import debug, outputs
from rewriter.cpython.frames import write_locals
from rewriter.determinism.pools import PerThreadRng, TaskRng, streams_of
from rewriter.determinism.threads.crew import crew_of
from rewriter.engine import library_calls as _library_calls
from rewriter.engine import library_loops as _library_loops
from rewriter.engine import ranks as _ranks
from rewriter.engine.driver import LoopDriver, enter_loop
from rewriter.engine.session import session_of
from rewriter.engine.workers import WorkerState
from rewriter.messages import Progress
from rewriter.outputs import Holder as FileHolder
from rewriter.outputs import plain_file
from rewriter.outputs.writers import Writer
from rewriter.patching.features import REMEDY, Feature, Moved, installing
from rewriter.patching.patcher import Patcher, require, require_call
from rewriter.process import Process, current
from rewriter.process.entropy import derive
from rewriter.process.observer import LoopView, Observer
from rewriter.process.scanning import when_source_has
from rewriter.script.stack import above, frames
from rewriter.state.builtin.code import LiveFrame, imported, is_importable
from rewriter.state.builtin.external import Connection, Event, Recreated, is_closed
from rewriter.state.builtin.instances import Instance, attributes, blank, refill
from rewriter.state.builtin.pickled import CONSTANT, PICKLED, Pickled
from rewriter.state.copying import address_of, allocate
from rewriter.state.handler import (
    IGNORED,
    Disposable,
    External,
    Inexact,
    Memory,
    Parts,
    Recipe,
    SaveLater,
    Shard,
    TypeHandler,
    Unreadable,
    Unsavable,
    Weight,
    WeightName,
    view_memory,
)
from rewriter.state.shares import ITEMS, PROBLEM, WRAPS, Piece
from rewriter.state.stable_ids import Pickler, Unpickler, is_ours

__all__ = [  # noqa: RUF022  # By subject.
    "Host", "Iteration", "LoopDriver", "debug", "derive", "fall_back", "Progress",
    # Type handlers, what they return and raise, and their tools.
    "TypeHandler", "Instance", "Memory", "Pickled", "Recreated", "External", "Connection", "Event", "Unreadable",
    "CONSTANT", "IGNORED", "PICKLED", "Chooser", "Parts", "Recipe", "Weight",
    "Unsavable", "Disposable", "SaveLater", "Inexact",
    "attributes", "blank", "refill", "imported", "is_importable", "is_closed", "Pickler", "Unpickler",
    "address_of", "allocate", "view_memory",
    # Another number of ranks.
    "Shard", "Piece", "WeightName", "ITEMS", "PROBLEM", "WRAPS",
    # Patching.
    "Feature", "Moved", "REMEDY", "require", "require_call", "above", "frames", "LiveFrame", "write_locals",
    # Pools and workers.
    "TaskRng", "PerThreadRng", "WorkerState",
    # Files.
    "Writer", "FileHolder", "copy_file", "plain_file",
]  # fmt: skip

Chooser = Callable[[Any], "TypeHandler | None"]
"""Picks the handler for one object, where its class does not settle that. None means a plain value."""


class Host:
    """What an adapter's `install` is given. It may be kept, and used later from wrappers and handlers.

    All that is registered or patched through it ends when the run is closed. Patches, global state, callbacks and the
    handlers of classes also end when the feature that was being installed at the time is turned off.
    """

    def __init__(self, process: Process) -> None:
        self._process = process

    # What the user asked for, and where the script is

    @property
    def deterministic(self) -> bool:
        """The user wants deterministic kernels, even where they are slower."""
        return self._process.settings.deterministic

    @property
    def rank(self) -> int:
        """This process's number among the ranks of a distributed run, or 0."""
        return self._process.rank

    @property
    def ranks(self) -> int:
        """How many ranks share the run, or 1."""
        return self._process.ranks

    @property
    def is_worker(self) -> bool:
        """This process was started by the script's, and saves no run of its own. A loader's worker is one."""
        return self._process.child and self._process.session is None

    @property
    def run_id(self) -> tuple[object, ...] | None:
        """Labels for `derive` that a run keeps across its resumes and shares with no other. None without a run."""
        session = self._process.session
        return None if session is None else (session.run.folder.name, session.run.created)

    @property
    def in_set_up(self) -> bool:
        """No training loop has begun yet, in this process or in the one that it was forked from."""
        session = self._process.session or self._process.forked_from
        return not (session and session.loops_entered)

    @property
    def in_loop(self) -> bool:
        """A loop that is being saved is open in this process."""
        session = self._process.session
        return bool(session and session.active)

    @property
    def step(self) -> int:
        """How many innermost iterations the run has done, over all of its loops."""
        session = self._process.session
        return session.step if session else 0

    @property
    def iteration(self) -> Iteration | None:
        """The present iteration of the innermost open loop."""
        session = self._process.session
        return Iteration(session.active[-1]) if session and session.active else None

    def owns(self, code: str | FrameType | ModuleType | type) -> bool:
        """Tell whether a file, frame, module or class is the user's own, and not an installed library's."""
        project = self._process.project
        if isinstance(code, FrameType):
            return project.owns_frame(code)
        if isinstance(code, str):
            return project.owns(code)
        return project.owns_class(code) if isinstance(code, type) else project.owns_module(code)

    def script_line(self) -> str | None:
        """Return `file:line` of the user's innermost frame, for a warning."""
        project = self._process.project
        frame = next(filter(project.owns_frame, frames()), None)
        return None if frame is None else f"{project.relative(frame.f_code.co_filename)}:{frame.f_lineno}"

    def source_has(self, pattern: re.Pattern[bytes]) -> bool:
        """Tell whether the pattern occurs in one of the user's modules that have been loaded."""
        return any(map(pattern.search, list(self._process.project.sources.values())))

    def when_source_has(self, pattern: re.Pattern[bytes], callback: Callable[[], object]) -> None:
        """Call back once, before the first of the user's modules with this pattern runs, or now if one is loaded."""
        guarded = _guarded(callback)
        when_source_has(self._process, {pattern: lambda _: guarded()})

    def say(self, text: str) -> None:
        """Write a line to standard error."""
        self._process.say(text)

    def warn(self, name: str, text: str) -> None:
        """Warn, once for each text, that something is not exact. `name` is the word by which a user silences it."""
        self._process.warn(name, text)

    # Seeds and global state

    @property
    def seed(self) -> int:
        """The seed for this process, below 2**32. Each rank, spawned child and task of a process pool has its own."""
        return self._process.seed

    @property
    def seed_was_chosen(self) -> bool:
        """The user has asked for a seed other than the default."""
        return self._process.settings.seed != type(self._process.settings)().seed

    def entropy(self) -> int:
        """Return 128 new bits in place of the system's. They are the same in each run, and after a resume."""
        return self._process.entropy.draw()

    def remember(self, name: str, value: Any) -> Any:
        """Return what the run first had for a setting that changes the bits, such as a number of threads (JSON)."""
        return self._process.remember(name, value)

    def add_global_state(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], None],
        reseed: Callable[[int], None] | None = None,
    ) -> None:
        """Save state that no variable holds. `read` returns a copy that can be pickled, and `write` puts one back.

        Give `reseed` for an RNG, so that each task of a process pool gets a stream of its own. Seed the RNG before
        this call, which writes the saved state at once if a resumed script imports the library inside its loop.
        """
        if not (callable(read) and callable(write) and (reseed is None or callable(reseed))):
            raise TypeError(f"`add_global_state` takes functions that read, write and reseed {name}, not their results")
        self._process.add_global_state(name, read, _guarded(write), reseed and _guarded(reseed))

    def add_global_object(self, name: str, obj: object) -> None:
        """Save an object that the library keeps globally, as if a variable of the script held it."""
        self._process.library_objects[name] = obj

    def swap_rngs(self, new: dict[str, Any] | int) -> dict[str, Any]:
        """Seed every global RNG, or give them the states from an earlier call. Return the states that they had."""
        rngs = {name: rng for name, rng in self._process.global_state.items() if rng.reseed}
        before = {name: rng.read() for name, rng in rngs.items() if isinstance(new, int) or name in new}
        for name in before:
            rngs[name].reseed(new) if isinstance(new, int) else rngs[name].write(new[name])  # type: ignore[misc]
        return before

    # Objects

    def register(self, classes: type | str, handler: TypeHandler | Chooser | None) -> TypeHandler | Chooser | None:
        """Say how to save the instances of a class and its subclasses. Return what was registered for it before.

        A string names a class in full, or a module with all of its classes, and imports nothing. With a string, None
        makes those classes ordinary again. A handler that could save a state but not restore it is refused.
        """
        if not isinstance(classes, type | str):
            raise TypeError(f"`register` takes a class or its name first, not a {type(classes).__name__}")
        if handler is not None or isinstance(classes, type):
            handler = _checked(handler)
        handlers = self._process.handlers
        if isinstance(classes, str):
            before = handlers._named.get(classes)
            handlers.register_named(classes, handler)
        else:
            before = handlers._registered.get(classes)
            handlers.register(classes, handler)  # type: ignore[arg-type]
        return before

    def register_plain(self, *classes: type) -> None:
        """Store instances of these immutable classes by value, through their own pickle."""
        self._process.handlers.register_plain(*classes)

    def register_in_bulk(
        self, cls: type, read: Callable[[Any], tuple[Any, ...]], accepts: Callable[[Any], bool]
    ) -> None:
        """Let a large container's objects of exactly this class be compared by `read`, if `accepts` holds for them.

        Call it after `register`. `read` gives all that the handler saves, bytes included, as numbers, strings, bytes,
        tuples of those, and objects that this one holds.
        """
        self._process.handlers.in_bulk[cls] = (read, accepts)

    def register_external(self, *modules: str) -> None:
        """Leave the objects of these modules as set-up made them. They must hold nothing that training needs."""
        for module in modules:
            self.register(module, External())

    def exclude(self, obj: object) -> None:
        """Leave this one object as set-up made it."""
        self._process.handlers.excluded[id(obj)] = obj

    def handler_of(self, obj: object) -> TypeHandler | None:
        """Return the handler that would save an object, or None for a plain value."""
        return self._process.handlers.of(obj)

    def add_model_finder(self, find: Callable[[Any], dict[str, Weight] | None]) -> None:
        """Offer for export the models that have no class of their own, such as a dictionary of arrays.

        At each snapshot, `find(value)` is asked about each variable. It returns the weights by name, or None.
        """
        finders = self._process.handlers.model_finders
        finders.append(guarded := _guarded(find))
        self.on_undo(lambda: finders.remove(guarded) if guarded in finders else None)

    def take_shares(self) -> None:
        """Have snapshots ask each handler for its `share`, so that the run can go on with another number of ranks."""
        self._process.state.takes_shares = True

    # Patches

    def feature(self, purpose: str, sole_saver_of: tuple[type, ...] = ()) -> AbstractContextManager[Feature]:
        """Install one part of the adapter in a `with` block, so that it alone is turned off if it does not fit.

        `purpose` fits the sentence "... is off". `sole_saver_of` names classes that a general restore would damage:
        with the feature off, a loop that can reach one is not saved.
        """
        return self._process.feature(purpose, sole_saver_of)

    def install_features(self, package: str, **purposes: str) -> None:
        """Import each named module of the adapter's package, and call its `install`, as a feature of its own."""
        for module, purpose in purposes.items():
            with self.feature(purpose):
                importlib.import_module(f"{package}.{module}").install(self)

    def on_import(self, module: str, callback: Callable[[ModuleType], Any]) -> None:
        """Call back with a module once the script has imported it, which may be now. The callback is a feature."""
        self._process.on_import(module, callback)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Make calls of a function or a plain method go to `wrapper(original, *args, **kwargs)`."""
        self._process.patcher.wrap(owner, name, wrapper)

    def stand_in(self, module: ModuleType, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        """Like `wrap`, for a function that libraries look up in tables. Return the replacement, which equals it."""
        return self._process.patcher.stand_in(module, name, wrapper)

    def patch(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a module, class or instance."""
        self._process.patcher.set(owner, name, value)

    @contextmanager
    def patched(self, owner: object, name: str, value: object) -> Iterator[None]:
        """Set an attribute for the length of a `with` block."""
        with Patcher() as patcher:
            patcher.set(owner, name, value)
            yield

    def setenv(self, name: str, value: str) -> None:
        """Set an environment variable."""
        self._process.patcher.setitem(os.environ, name, value)

    def on_undo(self, callback: Callable[[], object]) -> None:
        """Have a change undone that is none of the above, such as a switch in the library."""
        self._process.patcher.on_undo(callback)

    # Events

    def observe(
        self,
        *,
        entered: Callable[[], object] | None = None,
        restored: Callable[[], object] | None = None,
        abandoned: Callable[[], bool] | None = None,
        synchronize: Callable[[], object] | None = None,
        capturing: Callable[[], object] | None = None,
        flush: Callable[[], object] | None = None,
        forked: Callable[[int], object] | None = None,
    ) -> None:
        """Ask to be called at some of these moments.

        - `entered`: a training loop begins.
        - `restored`: a loop's snapshot has been written back.
        - `abandoned`: the run that was being resumed is not this one after all. Return True to have set-up run again.
        - `synchronize`: memory is about to be read or written. Wait for the library's devices, or raise `SaveLater`.
        - `capturing`: the objects are about to be read for a snapshot.
        - `flush`: the script's files are about to be saved or restored. Write out what the library has queued.
        - `forked`: this is a new child process. Its seed is passed, for an RNG that would ask the system again.
        """
        process = self._process
        if entered or restored or abandoned:
            process.observers.append(_Callbacks(entered, restored, abandoned))
        if synchronize:
            process.handlers.devices.append(_guarded(synchronize))
        if capturing:
            process.handlers.before_capture.append(_guarded(capturing))
        if flush:
            outputs.before_each_snapshot(process, _guarded(flush))
        if forked:
            process.entropy.in_each_child.append(_guarded(forked))

    # Pools

    @property
    def runs_tasks(self) -> bool:
        """This process is a pool's worker, and `seed` is that of its present task."""
        return streams_of(self._process).runs_tasks

    @property
    def in_thread_task(self) -> bool:
        """The calling thread is running a task of a thread pool."""
        return streams_of(self._process).thread.stream is not None

    def is_still(self, thread: threading.Thread) -> bool:
        """Tell whether a thread will do nothing while state is read: it is the calling one, has ended, or rests."""
        member = (crew := crew_of(self._process)) and crew.members.get(id(thread))
        return thread is threading.current_thread() or not thread.is_alive() or bool(member and member.is_saved)

    def add_task_rng(self, rng: TaskRng) -> None:
        """Give each task of a pool a stream of its own in place of the library's global RNG."""
        streams_of(self._process).add(rng)

    def import_before_threads(self, module: str) -> None:
        """Name a module with a global RNG that the library loads lazily, so that threads do not race to load it."""
        streams_of(self._process).lazy_modules.append(module)

    # The script's files

    @property
    def is_replay(self) -> bool:
        """`detrain-rewrite replay` is running past steps again. Files are taken care of; write to nothing else."""
        return self._process.is_replay

    @property
    def tracks_outputs(self) -> bool:
        """The files that the script writes are saved and restored."""
        return outputs.is_following(self._process)

    def hold_file(self, path: Any, holder: FileHolder, companions: Collection[str] = ()) -> None:
        """Save and restore a file through the library's object that has it open.

        A `Writer` must have announced the call that opened it. `companions` are endings such as `-journal`.
        """
        outputs.hold(self._process, path, holder, companions)

    def release_files(self) -> None:
        """Say that a holder has closed its file, so that any later change to it is somebody else's."""
        outputs.release(self._process)

    def leave_alone(self, path: Any, *, is_saved: bool = False) -> None:
        """Name a file or folder that is not to be rolled back, and is no input.

        Either the library shares it among runs, or it `is_saved` as part of some object's state.
        """
        outputs.leave_alone(self._process, path, is_saved)

    # A library's own training loop

    def wrap_loop(self, function: str, over: Collection[str] = ()) -> None:
        """Save the training loop of `package.module:Class.method` like one of the script's, with its variables.

        That is the function's largest loop over epochs or steps, and one over batches inside it. `over` chooses
        others: those whose `for ... in` or `while` has one of these names.
        """
        _library_loops.wrap(self._process, function, [over] if isinstance(over, str) else over)

    def add_trainer(
        self, find: Callable[[Any], Callable[..., Any] | None], method: tuple[type, str] | None = None
    ) -> None:
        """Drive calls such as `model.fit(...)`. `find(method)` returns what to call instead, or None for another's.

        Given the class and the name of that `method`, it is also driven where a library calls it for the script.
        """
        self._process.trainers.append(_guarded(find))
        if method:
            self._process.library_loops.packages.add(method[0].__module__.partition(".")[0])
            self._process.library_loops.trainer_methods.append(method)
            _library_calls.route_trainers(self._process)

    def drive_loop(
        self,
        roots: Mapping[str, Any],
        extent: str | None = None,
        iterator: Any = None,
        *,
        takes_batch: Callable[[FrameType], bool] | None = None,
    ) -> LoopDriver:
        """Open one of the library's loops just before its first iteration, within a call that `add_trainer` found.

        `roots` names the objects that hold the loop's state, beside the script's own variables. `extent` describes
        what the loop runs over, so that a resume over anything else is noticed. `iterator` is the source of its items,
        which `LoopDriver.restore` replays if it cannot be saved. `takes_batch(frame)` tells whether a call is the one
        that trains on a step's batch, where `replay --pdb` is to stop.
        """
        if (session := session_of(self._process)) is None:
            raise RuntimeError("`drive_loop` needs an open run; see `run_id`")
        loop = enter_loop(session, roots, extent, iterator)
        loop.takes_batch = takes_batch
        return LoopDriver(session, loop)

    def pass_through_when(self, is_tracing: Callable[[], bool]) -> None:
        """Make the inserted calls do nothing while the library is tracing the script's code into a graph."""
        self._process.tracing.append(_guarded(is_tracing))

    # Ranks that no launcher announced

    @property
    def shares_run(self) -> bool:
        """This process saves together with other ranks, and agrees with them on when to stop."""
        return bool(self._process.session and self._process.session.has_peers)

    def launching_ranks(self, ranks: int, nodes: int) -> AbstractContextManager[None]:
        """Surround the library's call that runs the script again for each other rank, and sets LOCAL_RANK for it."""
        return _ranks.launching_ranks(self._process, ranks, nodes)

    def found_ranks(self, rank: int, ranks: int, rendezvous: str = "env://") -> None:
        """Say that the library has made this process `rank` of `ranks`, which met at the URL `rendezvous`."""
        _ranks.found_ranks(self._process, rank, ranks, rendezvous)


class Iteration:
    """One iteration of a training loop. Two are equal if they stand for the same one."""

    def __init__(self, loop: LoopView) -> None:
        self._loop, self._count = loop, loop.count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Iteration) and other._loop is self._loop and other._count == self._count

    def __hash__(self) -> int:
        return hash((id(self._loop), self._count))

    def retract(self) -> None:
        """Withdraw the snapshot that was taken at its start, which has turned out to be incomplete."""
        self._loop.retract(self._count)


def fall_back(reason: str) -> NoReturn:
    """Reject the snapshot that was last restored, and start the script again from an earlier one.

    This is for an object that a recipe made, and that turns out to be inexact only when the script uses it.
    """
    process = current()
    if process is None or process.session is None:
        raise Inexact(reason)
    process.session.fall_back(reason)


def copy_file(source: str, target: str) -> None:
    """Copy a file for a `FileHolder`. A target that exists keeps its inode, and is on the disk afterwards."""
    if os.path.exists(target):
        outputs.copy_into(source, target, None)
    else:
        outputs.copy_file(source, target, durable=False)


def _checked(handler: object) -> TypeHandler | Chooser:
    """Refuse what is no handler. What a plug-in's chooser picks can be checked only when it is asked."""
    if isinstance(handler, TypeHandler | type) or not callable(handler):
        return _whole(handler)
    if not ((feature := installing.get()) and feature.plugin):
        return handler
    return lambda obj: None if (chosen := handler(obj)) is None else _whole(chosen)


def _whole(handler: object) -> TypeHandler:
    """Refuse a handler that lacks a method. The default `read` and `write` do nothing, so a resume would not tell."""
    cls = type(handler)
    if isinstance(handler, type):
        raise TypeError(f"a handler is an instance of a TypeHandler, not the class {handler.__name__}")
    if not isinstance(handler, TypeHandler):
        raise TypeError(f"{cls.__name__} is not a subclass of TypeHandler")
    if is_ours(cls):
        return handler

    def has(method: str) -> bool:
        return method in vars(handler) or getattr(cls, method) is not getattr(Memory, method)

    if isinstance(handler, Memory) and not (has("size") and (has("address") or (has("fetch") and has("put")))):
        raise TypeError(f"{cls.__name__} needs `size`, and either `address` or both `fetch` and `put`")
    if has("write") and not has("read"):
        raise TypeError(f"{cls.__name__} has `write` but no `read`")
    if has("read") and not (has("write") or handler.frozen):
        raise TypeError(f"{cls.__name__} has `read` but no `write`; add one, or set `frozen` if its parts are fixed")
    return handler


def _guarded(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Tie a callback to the feature that is being installed. An error in a plug-in's turns that feature off."""
    feature = installing.get()
    if feature is None:
        return callback

    def guarded(*args: Any) -> Any:
        try:
            return callback(*args) if feature.on else None
        except Exception as error:
            if not feature.plugin or isinstance(error, SaveLater | Inexact):
                raise
            feature.turn_off(error)
            return None

    return guarded


class _Callbacks(Observer):
    """Passes events on to an adapter, without the engine's objects."""

    def __init__(self, *callbacks: Callable[[], Any] | None) -> None:
        self._entered, self._restored, self._abandoned = (_guarded(each) if each else bool for each in callbacks)

    def entered(self, loop: LoopView) -> None:
        self._entered()

    def restored(self, loop: LoopView) -> None:
        self._restored()

    def abandoned(self) -> bool:
        return bool(self._abandoned())

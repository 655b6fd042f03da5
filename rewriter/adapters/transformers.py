"""`Trainer.train`: its loops over epochs and updates are both `for ... in range(...)`, with state in their locals.

Callbacks can neither see those locals nor move a loop, and the Trainer's own resume loads the skipped batches with
other random numbers. So while it trains, `range` in its module gives those two loops an iterator of ours.
"""

from __future__ import annotations

import ast
import inspect
import os
import sys
import textwrap
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from rewriter import debug
from rewriter.engine.unsavable import ITERATOR
from rewriter.patching.patcher import Patcher
from rewriter.state.code import Running
from rewriter.state.handler import Inexact, Parts
from rewriter.state.instances import Instance
from rewriter.state.registry import HANDLE

if TYPE_CHECKING:
    from rewriter.engine.loops import Loop
    from rewriter.engine.session import Session
    from rewriter.process import Process

_METHODS = ("_inner_training_loop", "_run_epoch")
_EPOCHS, _UPDATES = "on_epoch_begin", "get_batch_samples"
"""Each loop is known by a call in its body."""
_BROKEN = {"broken": True}
_OWNER, _THIS_PROCESS = "_generator_pid", "this process"


def install(process: Process) -> None:
    process.handlers.register_handles("huggingface_hub", "transformers.utils.notebook")
    process.on_import(
        "transformers.data.data_collator",
        lambda module: process.handlers.register(module.DataCollatorMixin, Collator()),
    )
    process.on_import("transformers.trainer", lambda module: _install_trainer(process, module))


class Collator(Instance):
    """One with a seed starts its generator anew when it finds itself in another process, which a resumed one is not."""

    def read(self, obj: Any) -> Parts:
        parts = super().read(obj)
        return parts | {_OWNER: _THIS_PROCESS} if parts.get(_OWNER) == os.getpid() else parts

    def write(self, obj: Any, parts: Parts) -> None:
        super().write(obj, parts | {_OWNER: os.getpid()} if parts.get(_OWNER) == _THIS_PROCESS else parts)


def _install_trainer(process: Process, module: ModuleType) -> None:
    trainings: list[Training] = []

    def before(notify: Callable[[Training], None], part: Callable[[Any], Any]) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
            if trainings and owner is part(trainings[-1].trainer):
                notify(trainings[-1])
            return original(owner, *args, **kwargs)

        return wrapper

    def driver(method: Any) -> Callable[..., Any] | None:
        trainer = getattr(method, "__self__", None)
        if not isinstance(trainer, module.Trainer) or method.__name__ != "train":
            return None
        sites = _find_loops(type(trainer))
        if set(sites.values()) != {_EPOCHS, _UPDATES}:
            name = type(trainer).__name__
            process.warn("not-saved", f"{name}.train is seeded but not saved: its loops are not those that we know")
            return method

        def train(*args: Any, **kwargs: Any) -> Any:
            assert process.session
            trainings.append(Training(process.session, trainer, sites))
            try:
                return trainings[-1].run(lambda: method(*args, **kwargs))
            finally:
                trainings.pop()

        return train

    handler, wrap = module.CallbackHandler, process.patcher.wrap
    wrap(handler, "on_step_begin", before(Training.check, lambda trainer: trainer.callback_handler))
    wrap(handler, "on_epoch_end", before(lambda each: each.close(_UPDATES), lambda trainer: trainer.callback_handler))
    if hasattr(module.Trainer, "_finalize_training"):  # Without it a resume does the last epoch's end again.
        wrap(module.Trainer, "_finalize_training", before(lambda each: each.close(_EPOCHS), lambda trainer: trainer))
    process.handlers.register(module.TrainerMemoryTracker, HANDLE)
    process.trainers.append(driver)


def _find_loops(cls: type) -> dict[tuple[CodeType, str, int], str]:
    """Return which loop begins at each code, module and line."""
    sites = {}
    for function in (
        inspect.unwrap(vars(base)[name]) for base in cls.__mro__ for name in _METHODS if name in vars(base)
    ):
        try:
            lines, first = inspect.getsourcelines(function)
            tree = ast.parse(textwrap.dedent("".join(lines)))
        except (OSError, TypeError, SyntaxError):
            debug.swallowed()
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.For) and ast.unparse(node.iter).startswith("range("):
                called = {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
                if role := next((name for name in (_EPOCHS, _UPDATES) if name in called), None):
                    sites[function.__code__, function.__module__, first + node.iter.lineno - 1] = role
    return sites


class Training:
    """One call of `train`."""

    def __init__(self, session: Session, trainer: Any, sites: dict[tuple[CodeType, str, int], str]) -> None:
        self.session, self.trainer, self._sites = session, trainer, sites
        self.open: dict[str, Loop] = {}

    def run(self, train: Callable[[], Any]) -> Any:
        patcher = Patcher()
        for module in {module for _, module, _ in self._sites}:
            if not self.session.process.project.owns_module(sys.modules[module]):  # Those are instrumented.
                patcher.set(sys.modules[module], "range", self._range)
        try:
            return train()
        except BaseException:
            self.session.left_by_error = True
            raise
        finally:
            patcher.undo()
            self._leave()

    def _leave(self) -> None:
        while self.open:
            self.open.popitem()[1].leave()

    def _range(self, *args: int) -> Any:
        frame = sys._getframe(1)
        role = self._sites.get((frame.f_code, frame.f_globals["__name__"], frame.f_lineno))
        if role is None or frame.f_locals.get("self") is not self.trainer:
            return range(*args)
        if role == _EPOCHS:
            self._leave()  # The Trainer is trying again with a smaller batch.
        return _Counter(self, role, range(*args), frame)

    def check(self) -> None:
        if not self.session.active:
            name = type(self.trainer).__name__
            self.session.process.warn("not-saved", f"{name}.train is seeded but not saved: it has a loop of its own")

    def close(self, role: str) -> None:
        """End a loop that was left by `break`."""
        if loop := self.open.pop(role, None):
            loop.tick(_BROKEN)
            loop.end()


class _Counter:
    """Not a generator, which would hear of a `break` only in its finaliser, where it can neither save nor stop."""

    def __init__(self, training: Training, role: str, numbers: range, frame: FrameType) -> None:
        self._training, self._role, self._numbers, self._frame = training, role, numbers, frame
        self._loop: Loop | None = None

    def __iter__(self) -> _Counter:
        return self

    def __next__(self) -> int:
        over = False
        if self._loop is None:
            over = self._enter()
        else:
            self._loop.tick()
        assert self._loop
        if over or self._loop.count >= len(self._numbers):
            self._training.open.pop(self._role).end()
            raise StopIteration
        return self._numbers[self._loop.count]

    def _enter(self) -> bool:
        """Return whether the loop is restored to its end."""
        session, trainer = self._training.session, self._training.trainer
        together = trainer.args.gradient_accumulation_steps
        roots = {"trainer": trainer, "@trainer's frame": Running(self._frame)}
        if self._role == _UPDATES:
            roots[ITERATOR] = self._frame.f_locals.get("epoch_iterator")
        extent = f"{self._numbers} of {trainer.state.max_steps} updates, with {together} batches to each"
        loop = self._loop = self._training.open[self._role] = session.enter(roots, extent)
        loop.begin()
        over = loop.saved_end or loop.saved == _BROKEN
        longer = over and self._role == _EPOCHS and loop.target is not None and loop.target.mark["extent"] != extent

        def replay(count: int) -> None:
            batches = sum(1 for _ in zip(range(count * together), loop.roots[ITERATOR], strict=False))
            if batches <= (count - 1) * together:
                raise Inexact(f"its loader now ends after {batches} batches")

        loop.restore(replay if self._role == _UPDATES else None)
        if longer and trainer.state.global_step < trainer.state.max_steps:
            trainer.control.should_training_stop = False
            session.reopen(loop)
            return False
        return over

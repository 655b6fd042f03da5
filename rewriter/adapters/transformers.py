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
from contextlib import ExitStack
from types import CodeType, FrameType, ModuleType
from typing import Any

from rewriter.plugin import IGNORED, Host, Inexact, Instance, LiveFrame, LoopDriver, Parts, above, debug

_METHODS = ("_inner_training_loop", "_run_epoch")
_EPOCHS, _UPDATES = "on_epoch_begin", "get_batch_samples"
"""Each loop is known by a call in its body."""
_OWNER, _THIS_PROCESS = "_generator_pid", "this process"


def install(host: Host) -> None:
    host.register_external("huggingface_hub", "transformers.utils.notebook")
    host.on_import(
        "transformers.data.data_collator",
        lambda module: host.register(module.DataCollatorMixin, Collator()),
    )
    host.on_import("transformers.trainer", lambda module: _install_trainer(host, module))


class Collator(Instance):
    """One with a seed starts its generator anew when it finds itself in another process, which a resumed one is not."""

    def read(self, obj: Any) -> Parts:
        parts = super().read(obj)
        return parts | {_OWNER: _THIS_PROCESS} if parts.get(_OWNER) == os.getpid() else parts

    def write(self, obj: Any, parts: Parts) -> None:
        super().write(obj, parts | {_OWNER: os.getpid()} if parts.get(_OWNER) == _THIS_PROCESS else parts)


def _install_trainer(host: Host, module: ModuleType) -> None:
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
            host.warn("not-saved", f"{name}.train is seeded but not saved: its loops are not those that we know")
            return method

        def train(*args: Any, **kwargs: Any) -> Any:
            trainings.append(Training(host, trainer, sites))
            try:
                return trainings[-1].run(lambda: method(*args, **kwargs))
            finally:
                trainings.pop()

        return train

    handler, wrap = module.CallbackHandler, host.wrap
    wrap(handler, "on_step_begin", before(Training.check, lambda trainer: trainer.callback_handler))
    wrap(handler, "on_epoch_end", before(lambda each: each.close(_UPDATES), lambda trainer: trainer.callback_handler))
    if hasattr(module.Trainer, "_finalize_training"):  # Without it a resume does the last epoch's end again.
        wrap(module.Trainer, "_finalize_training", before(lambda each: each.close(_EPOCHS), lambda trainer: trainer))
    host.register(module.TrainerMemoryTracker, IGNORED)
    host.add_trainer(driver, (module.Trainer, "train"))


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

    def __init__(self, host: Host, trainer: Any, sites: dict[tuple[CodeType, str, int], str]) -> None:
        self.host, self.trainer, self._sites = host, trainer, sites
        self.loops: dict[str, LoopDriver] = {}
        """The latest loop in each role."""

    def run(self, train: Callable[[], Any]) -> Any:
        with ExitStack() as patches:
            for module in {module for _, module, _ in self._sites}:
                if not self.host.owns(sys.modules[module]):  # Those are instrumented.
                    patches.enter_context(self.host.patched(sys.modules[module], "range", self._range))
            try:
                return train()
            except BaseException:
                self._leave(by_error=True)
                raise
            finally:
                self._leave()

    def _leave(self, by_error: bool = False) -> None:
        while self.loops:
            self.loops.popitem()[1].leave(by_error)

    def _range(self, *args: int) -> Any:
        frame = above(1)
        role = self._sites.get((frame.f_code, frame.f_globals["__name__"], frame.f_lineno))
        if role is None or frame.f_locals.get("self") is not self.trainer:
            return range(*args)
        if role == _EPOCHS:
            self._leave()  # The Trainer is trying again with a smaller batch.
        return _Counter(self, role, range(*args), frame)

    def check(self) -> None:
        if not self.host.in_loop:
            name = type(self.trainer).__name__
            self.host.warn("not-saved", f"{name}.train is seeded but not saved: it has a loop of its own")

    def close(self, role: str) -> None:
        """End a loop that was left by `break`."""
        if (loop := self.loops.get(role)) and loop.is_open:
            loop.break_off()


class _Counter:
    """Not a generator, which would hear of a `break` only in its finaliser, where it can neither save nor stop."""

    def __init__(self, training: Training, role: str, numbers: range, frame: FrameType) -> None:
        self._training, self._role, self._numbers, self._frame = training, role, numbers, frame
        self._loop: LoopDriver | None = None

    def __iter__(self) -> _Counter:
        return self

    def __next__(self) -> int:
        if self._loop is None:
            self._loop = self._enter()
        else:
            self._loop.step()
        if self._loop.is_open and self._loop.count >= len(self._numbers):
            self._loop.end()
        if not self._loop.is_open:
            raise StopIteration
        return self._numbers[self._loop.count]

    def _enter(self) -> LoopDriver:
        trainer, is_updates = self._training.trainer, self._role == _UPDATES
        together = trainer.args.gradient_accumulation_steps
        loop = self._training.loops[self._role] = self._training.host.drive_loop(
            {"trainer": trainer, "@trainer's frame": LiveFrame(self._frame)},
            f"{self._numbers} of {trainer.state.max_steps} updates, with {together} batches to each",
            iterator=self._frame.f_locals.get("epoch_iterator") if is_updates else None,
            takes_batch=lambda frame: frame.f_code.co_name == "training_step",
        )

        def replay(count: int) -> None:
            batches = sum(1 for _ in zip(range(count * together), loop.iterator, strict=False))
            if batches <= (count - 1) * together:
                raise Inexact(f"its loader now ends after {batches} batches")

        def goes_on() -> bool:
            if is_updates or not loop.has_other_extent or trainer.state.global_step >= trainer.state.max_steps:
                return False
            trainer.control.should_training_stop = False
            return True

        loop.restore(replay if is_updates else None, goes_on)
        return loop

"""`Trainer.fit`: its two loops are both `while not self.done`, and keep all their state in the trainer's objects.

So that test is the safe point, and the trainer is saved like any other object. Callbacks will not do: none is called
between a batch's validation and the next fetch, and none can move a loop to a place. Hence the private loops.
"""

from __future__ import annotations

import importlib
import signal
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rewriter.adapters.torch.models import Module
from rewriter.engine.unsavable import ITERATOR
from rewriter.patching.patcher import Moved, require
from rewriter.state.handler import Inexact
from rewriter.state.instances import Instance
from rewriter.state.registry import HANDLE

if TYPE_CHECKING:
    from rewriter.engine.loops import Loop
    from rewriter.process import Process

_DRIVEN = "_detrain_driven"
"""Marks a trainer during a `fit` that the script wrapped. An attribute, so that it reaches spawned ranks."""


def install(process: Process, package: ModuleType) -> None:
    def part(name: str) -> Any:
        return importlib.import_module(f"{package.__name__}.{name}")

    loops, signals = part("loops"), part("trainer.connectors.signal_connector")
    require(loops, "_FitLoop", "_TrainingEpochLoop")
    require(signals, "_SignalConnector")
    for cls in (loops._FitLoop, loops._TrainingEpochLoop):
        if "done" not in cls.run.__code__.co_names or not isinstance(vars(cls).get("done"), property):
            raise Moved(f"this release has another `{cls.__name__}`; upgrade detrain-rewrite, or use an older release")
    if "_data_fetcher" not in loops._FitLoop.__init__.__code__.co_names:
        raise Moved("this release's `_FitLoop` has no `_data_fetcher`; upgrade detrain-rewrite, or use an older one")
    stop = part("utilities.exceptions").SIGTERMException
    Epochs(process, stop).install(loops._FitLoop)
    Batches(process, stop).install(loops._TrainingEpochLoop)
    # These follow what this process has shown or timed, and expect a start for each end.
    for cls in (part("callbacks").ProgressBar, part("profilers").Profiler, signals._SignalConnector):
        process.handlers.register(cls, HANDLE)
    process.handlers.register(package.LightningModule, Logging(process))
    for cls in (package.Trainer, part("callbacks").ModelCheckpoint):
        process.handlers.register(cls, Clocked())

    def notice(original: Callable[..., None], connector: Any, *args: Any) -> None:
        if process.coordinator and _DRIVEN in vars(connector.trainer):
            connector.received_sigterm = True  # The ranks have agreed, and telling them again would cross.
        else:
            original(connector, *args)

    def driver(method: Any) -> Callable[..., Any] | None:
        trainer = getattr(method, "__self__", None)
        if not isinstance(trainer, package.Trainer) or method.__name__ != "fit":
            return None

        def fit(*args: Any, **kwargs: Any) -> Any:
            vars(trainer)[_DRIVEN] = True
            try:
                return method(*args, **kwargs)
            finally:
                vars(trainer).pop(_DRIVEN, None)

        return fit

    process.patcher.wrap(signals._SignalConnector, "_sigterm_notifier_fn", notice)
    process.trainers.append(driver)


class Logging(Module):
    @property
    def ignored(self) -> frozenset[str]:  # type: ignore[override]
        """A cache by `id` means nothing in another process. Lightning fills it when it is missing."""
        return Module.ignored | {"_metric_attributes"}


class Clocked(Instance):
    ignored = frozenset({"_last_val_time", "_train_start_time", "_last_time_checked"})
    """Readings of a clock that starts anew with each machine."""


class _Level:
    def __init__(self, process: Process, stop: type[BaseException]) -> None:
        self.process, self._stop = process, stop
        self._open: dict[int, Loop | None] = {}
        """By the id of each of Lightning's loops that is running; None until its first test."""

    def install(self, cls: Any) -> None:
        run, is_done = cls.run.__code__, cls.done.fget

        def done(theirs: Any) -> bool:
            if id(theirs) in self._open and sys._getframe(1).f_code is run:
                return self._turn(theirs, lambda: is_done(theirs))
            return is_done(theirs)

        self.process.patcher.set(cls, "done", property(done))
        self.process.patcher.wrap(cls, "run", self._run)

    def _run(self, original: Callable[..., None], theirs: Any, *args: Any, **kwargs: Any) -> None:
        session = self.process.session
        if session is None or _DRIVEN not in vars(theirs.trainer):
            return original(theirs, *args, **kwargs)
        self._open[id(theirs)] = None
        try:
            original(theirs, *args, **kwargs)
            if (loop := self._open[id(theirs)]) in session.active and loop:  # The data ran out.
                loop.end()
                self._heed(theirs.trainer)
        except BaseException:
            session.left_by_error = True
            raise
        finally:
            if loop := self._open.pop(id(theirs)):
                loop.leave()

    def _turn(self, theirs: Any, is_done: Callable[[], bool]) -> bool:
        loop = self._open[id(theirs)]
        if loop is None:
            loop = self._open[id(theirs)] = self.enter(theirs)
            loop.begin()
            ended = loop.saved_end
            self.restore(loop)
            done = is_done() or (ended and not self.goes_on(loop))
        else:
            loop.tick()
            self._heed(theirs.trainer)
            done = is_done()
        if done:
            loop.end()
            self._heed(theirs.trainer)
        return done

    def _heed(self, trainer: Any) -> None:
        """Lightning would train one more batch after SIGTERM, and then exit as if all were well."""
        if trainer.received_sigterm:
            raise self._stop(128 + signal.SIGTERM)

    def enter(self, theirs: Any) -> Loop:
        raise NotImplementedError

    def restore(self, loop: Loop) -> None:
        loop.restore()

    def goes_on(self, loop: Loop) -> bool:
        """Called for a loop that had ended, although Lightning's test says that there is more to do."""
        return False


class Epochs(_Level):
    def enter(self, theirs: Any) -> Loop:
        assert self.process.session
        trainer = theirs.trainer
        if any(type(callback).__name__ == "Timer" for callback in trainer.callbacks):
            self.process.warn("clock", "a Trainer with `max_time` stops by the clock, and a resume starts that anew")
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            self.process.warn("clock", "a Trainer with a timed `val_check_interval` validates at steps that vary")
        if (strategy := type(trainer.strategy).__name__).startswith(("DeepSpeed", "XLA", "SingleDeviceXLA")):
            self.process.warn("engine", f"{strategy} keeps state that we do not know of, so a resume may not be exact")
        extent = f"max_epochs={trainer.max_epochs}, max_steps={trainer.max_steps}"
        return self.process.session.enter({"trainer": trainer}, extent)

    def goes_on(self, loop: Loop) -> bool:
        if loop.session.forced:
            loop.session.reopen(loop)
        return loop.session.forced


class Batches(_Level):
    def enter(self, theirs: Any) -> Loop:
        assert self.process.session
        trainer = theirs.trainer
        roots = {"trainer": trainer, ITERATOR: trainer.fit_loop._data_fetcher}
        extent = f"{trainer.num_training_batches} batches, {trainer.accumulate_grad_batches} to an update"
        return self.process.session.enter(roots, extent)

    def restore(self, loop: Loop) -> None:
        def replay(count: int) -> None:
            for done in range(count):
                if next(loop.roots[ITERATOR], None) is None:
                    raise Inexact(f"its loader now ends after {done} batches")

        loop.restore(replay)

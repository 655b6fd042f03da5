"""`Trainer.fit`: its two loops are both `while not self.done`, and keep all their state in the trainer's objects.

So that test is the safe point, and the trainer is saved like any other object. Callbacks will not do: none is called
between a batch's validation and the next fetch, and none can move a loop to a place. Hence the private loops.
"""

from __future__ import annotations

import importlib
import signal
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from rewriter.adapters.torch.models import ModuleHandler
from rewriter.plugin import IGNORED, REMEDY, Host, Inexact, Instance, LoopDriver, Moved, require

_DRIVEN = "_detrain_driven"
"""Marks a trainer during a `fit` that the script wrapped. An attribute, so that it reaches spawned ranks."""


def install(host: Host, package: ModuleType) -> None:
    def part(name: str) -> Any:
        return importlib.import_module(f"{package.__name__}.{name}")

    loops, signals = part("loops"), part("trainer.connectors.signal_connector")
    require(loops, "_FitLoop", "_TrainingEpochLoop")
    require(signals, "_SignalConnector")
    for cls in (loops._FitLoop, loops._TrainingEpochLoop):
        if "done" not in cls.run.__code__.co_names or not isinstance(vars(cls).get("done"), property):
            raise Moved(f"this release has another `{cls.__name__}`", REMEDY)
    if "_data_fetcher" not in loops._FitLoop.__init__.__code__.co_names:
        raise Moved("this release's `_FitLoop` has no `_data_fetcher`", REMEDY)
    stop = part("utilities.exceptions").SIGTERMException
    Epochs(host, stop).install(loops._FitLoop)
    Batches(host, stop).install(loops._TrainingEpochLoop)
    # These follow what this process has shown or timed, and expect a start for each end.
    for cls in (part("callbacks").ProgressBar, part("profilers").Profiler, signals._SignalConnector):
        host.register(cls, IGNORED)
    host.register(package.LightningModule, Logging(host))
    for cls in (package.Trainer, part("callbacks").ModelCheckpoint):
        host.register(cls, Clocked())

    def notice(original: Callable[..., None], connector: Any, *args: Any) -> None:
        if host.shares_run and _DRIVEN in vars(connector.trainer):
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

    host.wrap(signals._SignalConnector, "_sigterm_notifier_fn", notice)
    host.add_trainer(driver, (package.Trainer, "fit"))


class Logging(ModuleHandler):
    @property
    def ignored(self) -> frozenset[str]:  # type: ignore[override]
        """A cache by `id` means nothing in another process. Lightning fills it when it is missing."""
        return ModuleHandler.ignored | {"_metric_attributes"}


class Clocked(Instance):
    ignored = frozenset({"_last_val_time", "_train_start_time", "_last_time_checked"})
    """Readings of a clock that starts anew with each machine."""


class _Level:
    """Drives one of Lightning's two loop classes from its test `done`."""

    def __init__(self, host: Host, stop: type[BaseException]) -> None:
        self.host, self._stop = host, stop
        self._open: dict[int, LoopDriver | None] = {}
        """By the id of each of Lightning's loops that is running; None until its first test."""

    def install(self, cls: Any) -> None:
        run, is_done = cls.run.__code__, cls.done.fget

        def done(theirs: Any) -> bool:
            if id(theirs) in self._open and sys._getframe(1).f_code is run:
                return self._turn(theirs, lambda: is_done(theirs))
            return is_done(theirs)

        self.host.patch(cls, "done", property(done))
        self.host.wrap(cls, "run", self._run)

    def _run(self, original: Callable[..., None], theirs: Any, *args: Any, **kwargs: Any) -> None:
        if self.host.run_id is None or _DRIVEN not in vars(theirs.trainer):
            return original(theirs, *args, **kwargs)
        self._open[id(theirs)] = None
        try:
            original(theirs, *args, **kwargs)
            if (loop := self._open[id(theirs)]) and loop.is_open:  # The data ran out.
                loop.end()
                self._heed(theirs.trainer)
        except BaseException:
            if loop := self._open[id(theirs)]:
                loop.leave(by_error=True)
            raise
        finally:
            del self._open[id(theirs)]

    def _turn(self, theirs: Any, is_done: Callable[[], bool]) -> bool:
        loop = self._open[id(theirs)]
        if loop is None:
            loop = self._open[id(theirs)] = self.enter(theirs.trainer)
            done = not self.restore(loop, is_done) or is_done()
        else:
            loop.step()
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

    def enter(self, trainer: Any) -> LoopDriver:
        raise NotImplementedError

    def restore(self, loop: LoopDriver, is_done: Callable[[], bool]) -> bool:
        raise NotImplementedError


class Epochs(_Level):
    def enter(self, trainer: Any) -> LoopDriver:
        if any(type(callback).__name__ == "Timer" for callback in trainer.callbacks):
            self.host.warn("clock", "a Trainer with `max_time` stops by the clock, and a resume starts that anew")
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            self.host.warn("clock", "a Trainer with a timed `val_check_interval` validates at steps that vary")
        if (strategy := type(trainer.strategy).__name__).startswith(("DeepSpeed", "XLA", "SingleDeviceXLA")):
            self.host.warn("engine", f"{strategy} keeps state that we do not know of, so a resume may not be exact")
        extent = f"max_epochs={trainer.max_epochs}, max_steps={trainer.max_steps}"
        return self.host.drive_loop({"trainer": trainer}, extent)

    def restore(self, loop: LoopDriver, is_done: Callable[[], bool]) -> bool:
        """A loop that had ended goes on only if the user has forced the resume, say with more epochs."""
        return loop.restore(goes_on=lambda: not is_done() and loop.forced)


class Batches(_Level):
    def enter(self, trainer: Any) -> LoopDriver:
        extent = f"{trainer.num_training_batches} batches, {trainer.accumulate_grad_batches} to an update"

        def takes_batch(frame: FrameType) -> bool:
            return frame.f_code.co_name == "training_step" and frame.f_locals.get("self") is trainer.lightning_module

        fetcher = trainer.fit_loop._data_fetcher
        return self.host.drive_loop({"trainer": trainer}, extent, iterator=fetcher, takes_batch=takes_batch)

    def restore(self, loop: LoopDriver, is_done: Callable[[], bool]) -> bool:
        def replay(count: int) -> None:
            for done in range(count):
                if next(loop.iterator, None) is None:
                    raise Inexact(f"its loader now ends after {done} batches")

        return loop.restore(replay)

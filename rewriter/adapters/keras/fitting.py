"""`Model.fit` as two loops, epochs around batches, with Keras's own code still running both.

The safe points lie between calls to the callbacks, so no callback is muted or sees a step twice. A resume starts `fit`
at the saved epoch, and moves that epoch's count of batches on without training.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType
from typing import Any

import keras
from keras.src.trainers.data_adapters import py_dataset_adapter
from keras.src.trainers.epoch_iterator import EpochIterator

from rewriter.adapters.keras.objects import attach_values
from rewriter.plugin import REMEDY, Host, LoopDriver, Moved, frames, require, write_locals

_BACKENDS = ("tensorflow", "torch", "jax")
_LOCALS = {"self", "epoch_iterator", "epochs", "initial_epoch", "validation_data", "validation_steps", "batch_size"}
_HOOKS = ("on_train_begin", "on_epoch_begin", "on_train_batch_end", "on_epoch_end", "on_train_end")


def install(host: Host) -> None:
    require(keras.callbacks.CallbackList, "_flush_futures")
    require(keras.Model, "_get_metrics_result_or_logs")
    fits: list[Fit] = []

    def dispatch(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not fits or threading.current_thread() is not threading.main_thread():
            return original(*args, **kwargs)
        return getattr(fits[-1], name.lstrip("_"))(original, *args, **kwargs)

    def drive(method: Any, *args: Any, **kwargs: Any) -> Any:
        fits.append(Fit(host, method.__self__))
        try:
            return method(*args, **kwargs)
        finally:
            fits.pop().leave()

    def driver(method: Any) -> Callable[..., Any] | None:
        is_ours = isinstance(getattr(method, "__self__", None), keras.Model) and keras.backend.backend() in _BACKENDS
        return functools.partial(drive, method) if is_ours else None

    def load_in_turn(original: Any, adapter: Any, *args: Any, **kwargs: Any) -> None:
        original(adapter, *args, **kwargs)
        if adapter.enqueuer is None:
            return
        name = type(adapter.py_dataset).__name__
        if host.deterministic:
            adapter.enqueuer = None
            if name not in told:
                host.say(f"the batches of {name} are loaded in turn, as workers would race; see DETRAIN_DETERMINISTIC")
            told.add(name)
        else:
            host.warn("keras-workers", f"the workers of {name} run ahead of training, so a resume may not be exact")

    def attach_all() -> None:
        for fit in fits:
            attach_values(fit.model)

    told: set[str] = set()
    for name in _HOOKS:
        host.wrap(keras.callbacks.CallbackList, name, functools.partial(dispatch, name))
    for owner, name in ((EpochIterator, "_enumerate_iterator"), (keras.Model, "_get_metrics_result_or_logs")):
        host.wrap(owner, name, functools.partial(dispatch, name))
    host.wrap(py_dataset_adapter.PyDatasetAdapter, "__init__", load_in_turn)
    host.add_trainer(driver, (keras.Model, "fit"))
    if keras.backend.backend() == "jax":
        host.observe(synchronize=attach_all)


class Fit:
    """One call of `fit`. Each hook is given the stock method, and passes on whatever is not this call's own."""

    def __init__(self, host: Host, model: Any) -> None:
        self._host, self.model = host, model
        self._callbacks: Any = None
        self._data: Any = None
        self._epochs: LoopDriver | None = None
        self._last_epoch = 0
        self._logs: dict[str, Any] = {"batch": None, "epoch": None}
        """What `fit` keeps in its own variables, and has not got after a resume."""
        self._idle = False
        self._first_epoch: list[Any] = []

    def leave(self) -> None:
        self._put_back_first_epoch()
        if self._epochs:
            self._epochs.leave()
        self._epochs = self._callbacks = self._data = None

    def on_train_begin(self, original: Any, callbacks: Any, *args: Any, **kwargs: Any) -> None:
        original(callbacks, *args, **kwargs)
        if self._callbacks is not None:
            return
        try:
            scope = dict(_frame_of_fit(self.model).f_locals)
        except Moved as error:
            self._host.warn("adapter", f"`fit` is not being saved: {error}")
            return
        model, self._callbacks, self._data = self.model, callbacks, scope["epoch_iterator"]
        self._last_epoch = scope["epochs"]
        validation = None if scope["validation_data"] is None else _start_validation(model, scope)
        self._roots = {"model": model, "callbacks": callbacks, "data": self._data, "logs": self._logs}
        self._roots["validation"] = validation and validation.data_adapter
        self._roots["validation data"] = getattr(validation, "_distributed_dataset", None)
        extent = f"{range(scope['initial_epoch'], scope['epochs'])!r} of {self._data.num_batches} batches"
        loop = self._epochs = self._host.drive_loop(self._roots, extent)

        def next_epoch() -> int:
            model.make_train_function()
            return int(self._last_epoch if model.stop_training else loop.saved["epoch"])

        loop.restore(goes_on=lambda: next_epoch() < self._last_epoch)
        if loop.saved is not None:
            self._first_epoch = [model._initial_epoch]
            model._initial_epoch = next_epoch()  # As `BackupAndRestore` does.

    def _put_back_first_epoch(self) -> None:
        if self._first_epoch:
            self.model._initial_epoch = self._first_epoch.pop()

    def on_epoch_begin(self, original: Any, callbacks: Any, *args: Any, **kwargs: Any) -> None:
        self._put_back_first_epoch()
        original(callbacks, *args, **kwargs)

    def enumerate_iterator(self, original: Any, data: Any) -> Iterator[Any]:
        return self._batches(original(data)) if data is self._data else original(data)

    def _batches(self, stock: Iterator[tuple[int, int, Any]]) -> Iterator[Any]:
        batch = next(stock, None)
        if batch is None:
            return
        must_wait = any(getattr(callback, "async_safe", False) for callback in self._callbacks.callbacks)
        with self._host.drive_loop({**self._roots, "batches": batch[2]}) as loop:
            resumed = self._idle = loop.saved is not None
            if resumed:  # Past the last batch, Keras tells the data that the epoch is over.
                deque(islice(stock, None if loop.had_ended else loop.saved["batches"] - 1), maxlen=0)
            loop.restore()
            if resumed:
                self.model.make_train_function()
                batch = next(stock, None)
                if keras.backend.backend() == "jax":  # Its `fit` leaves this unset in an epoch with no batch left.
                    write_locals(_frame_of_fit(self.model), {"logs": self._logs["batch"]})
            while batch is not None:
                yield batch[0], batch[1], loop.roots.get("batches", batch[2])
                if must_wait:
                    self._callbacks._flush_futures()
                loop.step(lambda: {"batches": loop.count})
                batch = next(stock, None)
            loop.end({"batches": loop.count})

    def on_train_batch_end(self, original: Any, callbacks: Any, batch: int, logs: Any = None) -> None:
        if callbacks is self._callbacks:
            self._logs["batch"], self._idle = logs, False
        original(callbacks, batch, logs)

    def get_metrics_result_or_logs(self, original: Any, model: Any, logs: Any) -> Any:
        if self._idle and model is self.model:  # The checkpoint was on the epoch's last batch.
            logs, self._idle = self._logs["batch"], False
        return original(model, logs)

    def on_epoch_end(self, original: Any, callbacks: Any, epoch: int, logs: Any = None) -> None:
        original(callbacks, epoch, logs)
        if callbacks is self._callbacks and self._epochs:
            self._logs["epoch"] = logs
            is_last = self.model.stop_training or epoch + 1 >= self._last_epoch
            (self._epochs.end if is_last else self._epochs.step)({"epoch": epoch + 1})

    def on_train_end(self, original: Any, callbacks: Any, logs: Any = None) -> None:
        if callbacks is self._callbacks:
            logs = logs or self._logs["epoch"]
            self.leave()
            self._logs = dict.fromkeys(self._logs)
        original(callbacks, logs)


def _frame_of_fit(model: Any) -> FrameType:
    """Return the frame of Keras's `fit`, for its variables. A subclass may pass on other arguments than it got."""
    for frame in frames():
        if frame.f_code.co_name == "fit" and frame.f_globals["__name__"].startswith("keras."):
            scope = dict(frame.f_locals)
            if scope.keys() >= _LOCALS and scope["self"] is model and hasattr(model, "_initial_epoch"):
                return frame
    raise Moved("this release of Keras runs it in another way", REMEDY)


def _start_validation(model: Any, scope: dict[str, Any]) -> Any:
    """Make now what `fit` makes at the first validation, so that it is part of set-up and never saved."""
    training = scope["epoch_iterator"]
    spread = {"distribute_strategy": model.distribute_strategy} if keras.backend.backend() == "tensorflow" else {}
    model._eval_epoch_iterator = type(training)(
        x=scope["val_x"],
        y=scope["val_y"],
        sample_weight=scope["val_sample_weight"],
        batch_size=scope["validation_batch_size"] or scope["batch_size"],
        steps_per_execution=model.steps_per_execution,
        steps_per_epoch=scope["validation_steps"],
        shuffle=False,
        **spread,
    )
    return model._eval_epoch_iterator

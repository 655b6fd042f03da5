"""Hold a request to stop until the next safe point, and then pass it on.

Our handler stays installed whatever the script does: `signal.signal` only notes the script's handler for us to call.
"""

from __future__ import annotations

import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Sized
from time import monotonic
from types import FrameType
from typing import Any, Protocol

from rewriter import debug
from rewriter.process import Process
from rewriter.script import relaunch, stack

# Schedulers give notice by these, so a script that handles one is about to stop or to requeue itself.
_NOTICES = tuple(getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name))
_BUSY_IN = {f"rewriter.engine.{name}" for name in ("driver", "loops", "resume", "save", "session", "signals")}
_DISTRUST_SECONDS = 60.0
_NUDGE_SECONDS = 0.2
_DEADLINE_SECONDS = 15.0
"""How long a signal waits for a safe point. Schedulers kill about 30 s after it, and a write may be needed first."""


class _Session(Protocol):
    @property
    def active(self) -> Sized: ...
    def request_save(self) -> None: ...
    def is_training(self, frame: FrameType | None) -> bool: ...
    def save_overdue(self) -> bool: ...
    def wait(self) -> None: ...
    def close(self, finished: bool) -> None: ...


class Signals:
    """Stands between the system and the script's handlers, which are `_theirs`."""

    def __init__(self, process: Process, session: _Session) -> None:
        self._process, self._session = process, session
        self._set = signal.signal
        self._theirs: dict[int, Any] = {}
        self._installed = False
        self._calm = threading.Event()
        self._nudger: threading.Thread | None = None
        self.pending: list[int] = []
        """The signals that are being held back."""
        self.stopped = False
        """SIGTERM or Ctrl-C came while training, so the run is not finished however the script ends."""
        self.noticed = False
        """A signal other than Ctrl-C came during the present outermost loop, which it may have cut short."""
        self.has_reached_script = False
        """A signal to stop was passed on to the script, whose course is from then on not that of an unbroken run."""
        self.distrusted_until = 0.0
        """Until this time the state may hold a flag by which a handler stops the training, and must not be saved."""
        self.holds_interrupt = False
        """The first Ctrl-C, too, waits for a safe point. That suits a notebook, whose process lives on."""
        self._deadline = 0.0

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self._installed = True
        for number in (signal.SIGTERM, signal.SIGINT, *_NOTICES):
            self._theirs[number] = signal.getsignal(number)
            self._take(number, self._theirs[number])
        patcher = self._process.patcher
        patcher.on_undo(self.uninstall)
        patcher.wrap(signal, "signal", self._signal)
        patcher.wrap(signal, "getsignal", self._getsignal)

    def uninstall(self) -> None:
        """Put the script's own handlers in force."""
        if self._installed:
            self._installed = False
            for number, handler in self._theirs.items():
                if handler is not None:
                    self._set(number, handler)

    def leave_to_parent(self) -> None:
        """Call this in a forked child. A loader's workers must outlive a Ctrl-C for as long as it is held back."""
        was_installed, theirs = self._installed, self._theirs.get(signal.SIGINT)
        self.uninstall()

        def interrupt(number: int, frame: FrameType | None) -> None:
            multiprocessing = sys.modules.get("multiprocessing")
            if callable(theirs) and not (multiprocessing and multiprocessing.current_process().daemon):
                theirs(number, frame)

        if was_installed and self.holds_interrupt:
            self._set(signal.SIGINT, interrupt)

    def _take(self, number: int, handler: Any) -> None:
        ours = callable(handler) or (number == signal.SIGTERM and handler is not None)
        if ours or handler is not None:
            self._set(number, self._receive if ours else handler)
        self._theirs[number] = handler

    def _signal(self, original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
        if not self._installed or signalnum not in self._theirs or handler is None:
            return original(signalnum, handler)
        before = self._theirs[signalnum]
        self._take(signalnum, handler)
        return before

    def _getsignal(self, original: Callable[[int], Any], signalnum: int) -> Any:
        return self._theirs[signalnum] if self._installed and signalnum in self._theirs else original(signalnum)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        training = self._session.is_training(frame)
        if number == signal.SIGINT:
            self.stopped |= training
            if number in self.pending:
                self.pending.remove(number)
            elif training and self.holds_interrupt and not self.has_reached_script:
                self._hold_interrupt()
                return
            self.has_reached_script |= training
            if training and self._theirs[number] is not signal.default_int_handler:
                self._distrust(self._theirs[number])
            self._theirs[number](number, frame)
            return
        self.note(number, training)
        is_overdue = training and monotonic() > self._deadline and not _is_engine_busy(frame)
        if is_overdue:
            self._deadline = monotonic() + _DEADLINE_SECONDS
        if not training or (is_overdue and self._session.save_overdue()):
            self.deliver(frame)

    def _hold_interrupt(self) -> None:
        self.pending.append(signal.SIGINT)
        self.noticed = True
        self._session.request_save()
        self._process.say("stopping after this step, to save it; interrupt again to stop at once")

    def note(self, number: int, training: bool = True) -> None:
        """Take note of a signal, which may also have come to another rank."""
        if number not in self.pending:
            debug.log(f"signal {number} came {'while' if training else 'outside'} training")
            self.pending.append(number)
            self._deadline = monotonic() + _DEADLINE_SECONDS
        if training:
            self.stopped |= number == signal.SIGTERM
            self.noticed = True
            self._session.request_save()
            if self._nudger is None and hasattr(signal, "pthread_kill"):
                self._calm.clear()
                self._nudger = threading.Thread(target=self._nudge, args=(number,), name="detrain-signal", daemon=True)
                self._nudger.start()

    def _nudge(self, number: int) -> None:
        """A loop may be left, or may have no safe point for long, so the handler must look again now and then."""
        while not self._calm.wait(_NUDGE_SECONDS):
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def deliver(self, frame: FrameType | None) -> None:
        """Finish pending writes, and do what the signal would have done without us."""
        if self._nudger is not None:
            self._calm.set()
            self._nudger.join()
            self._nudger = None
        self._session.wait()
        while self.pending:
            number = self.pending.pop(0)
            handler = self._theirs.get(number, signal.SIG_DFL)
            if callable(handler):
                self.has_reached_script |= self.noticed
                self._distrust(handler)
                handler(number, frame)
            elif handler != signal.SIG_IGN:
                self._die(number)

    def _distrust(self, handler: Any) -> None:
        """A handler may set a flag that stops the training. Saved, that flag would stop the resumed run too."""
        code = getattr(getattr(handler, "func", handler), "__code__", None)
        if code is None or not self._process.project.owns(code.co_filename):
            self.distrusted_until = max(self.distrusted_until, monotonic() + _DISTRUST_SECONDS)
        elif self._session.active:
            self.distrusted_until = math.inf

    def _die(self, number: int) -> None:
        self._set(number, signal.SIG_IGN)
        self._session.close(finished=False)
        relaunch.end_children()
        relaunch.flush()
        self._set(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        os._exit(128 + number)  # The first process of a container is not ended by a signal that it does not handle.


def _is_engine_busy(frame: FrameType | None) -> bool:
    """Tell whether a signal has interrupted a save or a restore, which must be left to finish."""
    return frame is not None and any(stack.module_of(each) in _BUSY_IN for each in stack.frames(frame))

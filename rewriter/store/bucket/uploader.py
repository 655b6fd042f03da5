"""The two threads of a rank that saves to a bucket: one uploads, through any outage, and one renews the lease."""

from __future__ import annotations

import threading
from collections.abc import Callable

from rewriter import debug, messages
from rewriter.store.bucket.lease import Fenced

_FIRST_RETRY_SECONDS = 0.5


class Uploader:
    """`push` runs at each `flush`, and both it and `renew` run every `seconds`."""

    def __init__(self, push: Callable[[], None], renew: Callable[[], None], seconds: float, url: str) -> None:
        self._push, self._renew, self._seconds, self._url = push, renew, seconds, url
        self.trouble: Exception | None = None
        """What the last request met, until a push succeeds."""
        self._changed = threading.Condition()
        self._asked = self._done = 0
        self._is_stopped = self._is_urgent = self._was_reported = False
        self._threads: list[threading.Thread] = []

    def start_renewing(self) -> None:
        self._start(self._keep_renewing, "detrain-lease")

    def start_pushing(self) -> None:
        self._start(self._keep_pushing, "detrain-upload")

    def check(self) -> None:
        if isinstance(self.trouble, Fenced):
            raise self.trouble

    def flush(self, *, insist: bool) -> None:
        """Wait for a push that begins now. While there is trouble raise it at once, unless told to `insist`."""
        with self._changed:
            self.check()
            self._asked += 1
            ticket, self._is_urgent = self._asked, insist or not self.trouble
            if insist:
                self.trouble = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._done >= ticket or self.trouble or self._is_stopped)
            if self._done < ticket and self.trouble:
                self._was_reported = not insist
                raise self.trouble

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        for thread in self._threads if not self.trouble else ():  # Else a request may hang for minutes.
            thread.join()

    def _start(self, work: Callable[[], None], name: str) -> None:
        self._threads.append(threading.Thread(target=work, name=name, daemon=True))
        self._threads[-1].start()

    def _keep_pushing(self) -> None:
        pause, retry = self._seconds, _FIRST_RETRY_SECONDS
        while self._sleep(pause, lambda: self._is_urgent):
            with self._changed:
                ticket, self._is_urgent = self._asked, False
            if self._attempt(self._push):
                pause, retry = self._seconds, _FIRST_RETRY_SECONDS
                self._succeeded(ticket)
            else:
                pause = min(retry, self._seconds)
                retry = 2 * pause

    def _keep_renewing(self) -> None:
        while self._sleep(self._seconds, lambda: False):
            self._attempt(self._renew)

    def _sleep(self, seconds: float, is_woken: Callable[[], bool]) -> bool:
        """Return whether to go on."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopped or is_woken(), seconds)
            return not (self._is_stopped or isinstance(self.trouble, Fenced))

    def _attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            debug.swallowed()
            with self._changed:
                self.trouble = self.trouble if isinstance(self.trouble, Fenced) else error
                self._changed.notify_all()
            return False
        return True

    def _succeeded(self, ticket: int) -> None:
        with self._changed:
            if isinstance(self.trouble, Fenced):
                return
            self._done, self.trouble, self._is_urgent = ticket, None, self._asked > ticket
            was_reported, self._was_reported = self._was_reported, False
            self._changed.notify_all()
        if was_reported:
            messages.say(f"checkpoints reach {self._url} again")

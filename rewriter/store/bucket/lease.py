"""The lease that keeps two machines off one run.

Taking it gives the run's index a new epoch, and every later write names the version of the index that it replaces.
So a holder that was only slow, and comes back, can commit nothing. Clocks decide only how long a successor waits.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rewriter import debug, messages
from rewriter.store import disk
from rewriter.store.bucket import index as indexes
from rewriter.store.bucket.client import Bucket, BucketError, Conflict, Unavailable
from rewriter.store.bucket.index import Holder, Index
from rewriter.workspace import computer

RENEWALS = 6
"""How often a holder renews within the lease's length."""


class Fenced(BucketError):
    """The run is no longer this process's."""

    def __init__(self, url: str, now: Index) -> None:
        who = f"a process on {now.holder.host}" if now.holder else "another process"
        what = f"{who} has taken over {url}" if now.version else f"{url} has been removed"
        super().__init__(f"{what}, so this process saves no more; stop it")


class Lease:
    def __init__(self, bucket: Bucket, prefix: str, seconds: float) -> None:
        self._bucket, self._prefix = bucket, prefix
        self._url, self._key = f"{bucket.url}/{prefix}", f"{prefix}/{indexes.NAME}"
        self._holder = Holder(computer.host(), _machine(), os.getpid(), seconds)
        self._epoch = disk.token()
        self._lock = threading.Lock()
        self.index = Index()
        """As this process last wrote it."""

    def take(self, *, wait: bool) -> bool:
        """False if the holder is alive. With `wait`, find that out by watching whether it renews its lease."""
        watched: tuple[int, float] | None = None
        while True:
            found = indexes.read(self._bucket, self._prefix)
            if found.epoch == self._epoch:  # Our write arrived, and its answer did not.
                self.index = found
                return True
            if found.holder and is_held(found, self._bucket.now()):
                if not wait or (watched and watched[0] != found.serial):
                    debug.log(f"the holder of {self._url} on {found.holder.host} is alive")
                    return False
                if watched is None:
                    watched = found.serial, time.monotonic() + found.holder.seconds
                    left = min(found.time + found.holder.seconds - self._bucket.now(), found.holder.seconds)
                    messages.say(f"{found.holder.host} held {self._url}; waiting up to {left:.0f} s for it to lapse")
                if time.monotonic() < watched[1]:
                    time.sleep(min(1.0, found.holder.seconds / RENEWALS))
                    continue
            with debug.suppress(Conflict):
                self._swap(replace(found, epoch=self._epoch, holder=self._holder, applied={}))
                debug.log(f"took the lease of {self._url}" + (f" from {found.holder.host}" if found.holder else ""))
                return True

    def write(self, change: Callable[[Index], Index] = lambda index: index) -> None:
        """Change the index, which renews the lease. Raises `Fenced` if the run has been taken over."""
        with self._lock:
            for _ in range(5):
                try:
                    self._swap(change(self.index))
                    return
                except Conflict:  # Perhaps only with a write of our own, whose answer was lost.
                    debug.swallowed()
                    found = indexes.decode(self._bucket.get(self._key), f"{self._url}/{indexes.NAME}")
                if found.epoch != self._epoch:
                    raise Fenced(self._url, found)
                self.index = found
        raise Unavailable(f"{self._url} keeps refusing a conditional write")

    def release(self) -> None:
        self.write(lambda index: replace(index, holder=None))

    def _swap(self, index: Index) -> None:
        index = replace(index, serial=index.serial + 1, time=self._bucket.now())
        self.index = replace(index, version=self._bucket.swap(self._key, index.encode(), index.version))


def is_held(index: Index, now: float) -> bool:
    holder = index.holder
    # A bucket gives times in whole seconds.
    return holder is not None and now < index.time + holder.seconds + 1 and not _has_ended(holder)


def _has_ended(holder: Holder) -> bool:
    """Spare a restart on the same machine the wait. Our own id is that of the program which we have replaced."""
    if not holder.machine or holder.machine != _machine():
        return False
    try:
        state = Path(f"/proc/{holder.process}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except OSError:
        debug.swallowed()
        return not _exists(holder.process)  # /proc may hide other users' processes.
    return holder.process == os.getpid() or state == b"Z"


def _exists(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        debug.swallowed()
        return isinstance(error, PermissionError)
    return True


def _machine() -> str:
    """Name this boot and this container's process ids, since a host name may be shared. Only Linux tells."""
    with debug.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{computer.host()} {boot} {os.stat('/proc/self/ns/pid').st_ino}"
    return ""

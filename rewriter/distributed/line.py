"""A rank's connection to the hub. The ranks find it through a notice in CKPT_DIR, so they share that."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rewriter import debug, messages
from rewriter.distributed.hub import Hub, encode
from rewriter.distributed.rank_info import RankInfo, is_loopback
from rewriter.errors import DetrainError
from rewriter.identity.run import digest
from rewriter.store import location
from rewriter.workspace.computer import host
from rewriter.workspace.project import prepare_checkpoint_folder

Values = list[Any]
"""One for each rank; None for a rank that has gone."""

PATIENCE = "DETRAIN_RANK_TIMEOUT"
_DEFAULT_PATIENCE = 600.0
_QUIET_SECONDS = 20.0
_HANG_UP_SECONDS = 2.0


def patience() -> float:
    """Return how many seconds a rank waits for the others where all must be present."""
    text = os.environ.get(PATIENCE) or str(_DEFAULT_PATIENCE)
    if not text.replace(".", "", 1).isdecimal():
        raise DetrainError(f"{PATIENCE} is {text!r}; give a number of seconds")
    return float(text)


class Line:
    """Callbacks run on the line's own thread, so a rank answers even while it is blocked in a collective."""

    def __init__(self, connection: socket.socket, ranks: int, hub: Hub | None) -> None:
        self._connection, self._ranks, self._hub = connection, ranks, hub
        self.changed = threading.Condition()  # Reentrant, since signal handlers send too.
        self.on_ask: Callable[[str], None] = lambda topic: None
        self._waiting: dict[str, Callable[[Values], object]] = {}
        self._open = True
        self._thread = threading.Thread(target=self._listen, name="detrain-ranks", daemon=True)
        self._thread.start()

    def ask(self, topic: str) -> None:
        """Have `on_ask` called once on every rank."""
        with self.changed:
            if not self._send(topic):
                self.on_ask(topic)

    def offer(self, topic: str, value: Any, then: Callable[[Values], object] = lambda values: None) -> None:
        """Give this rank's value without waiting. `then` gets everybody's."""
        with self.changed:
            self._waiting[topic] = then
            if not self._send(topic, value):
                self._conclude(topic, [None] * self._ranks)

    def gather(self, topic: str, value: Any, seconds: float | None) -> Values | None:
        """Give this rank's value and wait for everybody's. None if they take too long."""
        heard: list[Values] = []
        with self.changed:
            self.offer(topic, value, heard.append)
            self.changed.wait_for(lambda: heard, seconds)
        return heard[0] if heard else None

    def close(self) -> None:
        """Hang up. The others see this rank as gone, and if it is rank 0 the hub ends too."""
        with debug.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._thread.join(_HANG_UP_SECONDS)
        self._connection.close()
        if self._hub:
            self._hub.thread.join(_HANG_UP_SECONDS)

    def _send(self, *message: Any) -> bool:
        try:
            if self._open:
                self._connection.sendall(encode(*message))
        except OSError:
            debug.swallowed()
            return False
        return self._open

    def _listen(self) -> None:
        unread = b""
        with debug.suppress(OSError):
            while data := self._connection.recv(1 << 16):
                *lines, unread = (unread + data).split(b"\n")
                for topic, *values in map(json.loads, lines):
                    with self.changed:
                        self._conclude(topic, values[0]) if values else self.on_ask(topic)
        with self.changed:
            self._open = False
            self.on_ask("")
            for topic in list(self._waiting):
                self._conclude(topic, [None] * self._ranks)

    def _conclude(self, topic: str, values: Values) -> None:
        if then := self._waiting.pop(topic, None):
            then(values)
        self.changed.notify_all()

    def forget(self) -> None:
        """Call this in a forked child: a loader's worker that outlives its rank must not make the rank look alive."""
        self._open, self.changed = False, threading.Condition()
        self._connection.close()
        if self._hub:
            self._hub.forget()


def meet(rank_info: RankInfo, folder: Path, script: str, *, trust: bool = False) -> Line:
    """Return once every rank of this launch is here."""
    name, spool = f"ranks-{digest(f'{rank_info.launch} {script}')}.json", location.spool_at(folder)
    notice = spool.notice(name) if spool else _NoticeFile(folder / name, trust)
    deadline = time.monotonic() + patience()
    remedy = f"they must all run this script and share {location.shown(folder)} (CKPT_DIR)"
    slow = threading.Timer(
        _QUIET_SECONDS, messages.say, [f"rank {rank_info.rank}: waiting for the other ranks; {remedy}"]
    )
    slow.daemon = True
    slow.start()
    hub = None
    try:
        prepare_checkpoint_folder(folder)
        if not os.access(folder, os.W_OK):
            raise DetrainError(f"cannot write to {folder}; set CKPT_DIR to another folder")
        if rank_info.rank == 0:
            hub = Hub(rank_info)
            notice.post(_address(rank_info, hub))
        while (connection := _call(notice.read(), rank_info)) is None and time.monotonic() < deadline:
            time.sleep((0.1 if spool else 0.02) if rank_info.local else 0.5)
        line = connection and Line(connection, rank_info.ranks, hub)
        # Only rank 0 gives up on the rest, and hangs up, so that all come to the same verdict.
        present = line and line.gather("present", True, max(deadline - time.monotonic(), 0) if hub else None)
        if line and present and all(present):
            return line
        if line:
            line.close()
        raise DetrainError(f"the {rank_info.ranks} ranks did not find one another; {remedy}")
    except OSError as error:
        raise DetrainError(f"the ranks cannot meet in {folder}: {error.strerror or error}") from None
    finally:
        slow.cancel()
        if hub:
            notice.remove()


class _NoticeFile:
    def __init__(self, path: Path, trust: bool) -> None:
        self._path, self._trust = path, trust

    def post(self, data: bytes) -> None:
        partial = self._path.with_suffix(f".{os.getpid()}.tmp")
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
        os.replace(partial, self._path)

    def read(self) -> bytes:
        with debug.suppress(OSError):
            os.listdir(self._path.parent)  # NFS remembers that a file was absent until its folder is read again.
            if self._trust or not hasattr(os, "geteuid") or self._path.stat().st_uid == os.geteuid():
                return self._path.read_bytes()
        return b""

    def remove(self) -> None:
        with debug.suppress(OSError):
            self._path.unlink()


def _address(rank_info: RankInfo, hub: Hub) -> bytes:
    hosts = [each for each in (rank_info.address, host()) if each and not is_loopback(each)]
    address = {"hosts": ["127.0.0.1"] if rank_info.local else hosts, "port": hub.port, "token": hub.token}
    return json.dumps(address).encode()


def _call(notice: bytes, rank_info: RankInfo) -> socket.socket | None:
    """A notice that a killed launch left leads to nobody, or to somebody who does not know its token."""
    try:
        posted = json.loads(notice)
        hosts, port, token = posted["hosts"], posted["port"], posted["token"]
    except (ValueError, KeyError, TypeError):
        debug.swallowed()
        return None
    welcome = encode("welcome")
    for name in hosts if rank_info.rank else ["127.0.0.1"]:
        with debug.suppress(OSError), contextlib.ExitStack() as unless_welcome:
            connection = unless_welcome.enter_context(socket.create_connection((name, port), timeout=30))
            connection.sendall(encode(token, rank_info.rank))
            if connection.recv(len(welcome)) == welcome:
                connection.settimeout(None)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                unless_welcome.pop_all()
                return connection
    return None

"""A thread of rank 0 that gathers one small JSON value from each rank, and tells all of them the lot.

The ranks' own process group will not do: it may not exist yet, and a call of ours in it would have to be matched,
in order, on ranks that are busy with theirs.
"""

from __future__ import annotations

import json
import os
import selectors
import socket
import threading
from typing import Any

from rewriter import debug
from rewriter.distributed.rank_info import RankInfo

_LONGEST_GREETING = 200


def encode(*message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Hub:
    """A rank sends `[topic, value]`, or `[topic]` to have the others asked. It hears `[topic, values]` or `[topic]`.

    A rank that has gone is not waited for: its value is None.
    """

    def __init__(self, rank_info: RankInfo) -> None:
        self.token = os.urandom(16).hex()
        self._ranks = rank_info.ranks
        both = not rank_info.local and socket.has_dualstack_ipv6()
        self._listener = socket.create_server(
            ("127.0.0.1" if rank_info.local else "", 0),
            family=socket.AF_INET6 if both else socket.AF_INET,
            dualstack_ipv6=both,
            backlog=min(rank_info.ranks + 8, socket.SOMAXCONN),
        )
        self.port: int = self._listener.getsockname()[1]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._unread: dict[socket.socket, bytes] = {}
        self._members: dict[socket.socket, int] = {}
        self._gone: set[int] = set()
        self._topics: dict[str, dict[int, Any]] = {}
        self._asked: set[str] = set()
        self.thread = threading.Thread(target=self._serve, name="detrain-hub", daemon=True)
        self.thread.start()

    def forget(self) -> None:
        """In a forked child, whose copies of the sockets would hide the death of rank 0."""
        for each in (self._listener, *self._unread):
            each.close()

    def _serve(self) -> None:
        while self._selector.get_map():
            for key, _ in self._selector.select():
                if key.fileobj is not self._listener:
                    self._read(key.fileobj)  # type: ignore[arg-type]
                    continue
                with debug.suppress(OSError):
                    connection = self._listener.accept()[0]
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._unread[connection] = b""
                    self._selector.register(connection, selectors.EVENT_READ)
        self._selector.close()

    def _read(self, connection: socket.socket) -> None:
        if connection not in self._unread:
            return
        try:
            data = connection.recv(1 << 16)
            *lines, rest = (self._unread[connection] + data).split(b"\n")
            self._unread[connection] = rest
            for line in lines:
                (self._hear if connection in self._members else self._admit)(connection, *json.loads(line))
            if data and (connection in self._members or len(rest) < _LONGEST_GREETING):
                return
        except (OSError, ValueError, TypeError, RecursionError):
            debug.swallowed()
        self._drop(connection)

    def _admit(self, connection: socket.socket, token: str, rank: int) -> None:
        if token != self.token or rank not in range(self._ranks) or rank in (*self._members.values(), *self._gone):
            raise ValueError("not a rank of this launch")
        self._members[connection] = rank
        connection.sendall(encode("welcome"))
        if len(self._members) + len(self._gone) == self._ranks:
            self._stop_listening()

    def _hear(self, connection: socket.socket, topic: str, *value: Any) -> None:
        if value:
            self._topics.setdefault(topic, {})[self._members[connection]] = value[0]
            self._conclude(topic)
        elif topic not in self._asked:
            self._asked.add(topic)
            self._tell(topic)

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._unread[connection]
        connection.close()
        rank = self._members.pop(connection, None)
        if rank == 0:
            self._stop_listening()
            for other in list(self._unread):
                self._members.pop(other, None)
                self._drop(other)
        elif rank is not None:
            self._gone.add(rank)
            for topic in list(self._topics):
                self._conclude(topic)

    def _stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            self._selector.unregister(self._listener)
            self._listener.close()

    def _conclude(self, topic: str) -> None:
        values = self._topics[topic]
        if len(values) + len(self._gone - values.keys()) == self._ranks:
            del self._topics[topic]
            self._tell(topic, [values.get(rank) for rank in range(self._ranks)])

    def _tell(self, *message: Any) -> None:
        data = encode(*message)
        # Rank 0 last: once it has heard, it may end, and this thread with it.
        for connection in sorted(self._members, key=lambda each: -self._members[each]):
            with debug.suppress(OSError):
                connection.sendall(data)

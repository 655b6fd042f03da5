"""Ranks that the script starts through multiprocessing, as `mp.spawn` does. They share a run of their own.

It stays unfinished until the parent has ended too, so that a script which starts several in turn does not train the
earlier ones again.
"""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any

from rewriter import debug, store
from rewriter.engine.session import Session, session_of
from rewriter.errors import DetrainError
from rewriter.process import Process
from rewriter.process.observer import Observer
from rewriter.process.spawning import send_to_spawned

_TICKET = "_DETRAIN_PARENT"
_STOP_SECONDS = 60.0


class Parent(Observer):
    """Hands each child a ticket, since any may become a rank, and at the end finishes or stops the children's runs."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._name = os.urandom(8).hex()
        send_to_spawned(process, self._ticket_text, _receive_ticket)

    def ticket(self, session: Session) -> dict[str, Any]:
        """Return what a child needs to open a run of its own: who started it, the seed, and the inputs so far."""
        selector = session.selector
        return {"parent": self._name, "seed": selector.seed, "read": selector.identity.read_so_far()}

    def _ticket_text(self) -> str | None:
        session = session_of(self._process)
        return json.dumps(self.ticket(session)) if session else None

    def closed(self, finished: bool) -> None:
        session, multiprocessing = session_of(self._process), sys.modules.get("multiprocessing")
        if session is None or session.has_peers:
            return
        listed = store.list_runs(session.selector.folder) if multiprocessing else []
        runs = [run for run in listed if run.record.get("parent") == self._name]
        if finished and session.selector.saves and not (runs or session.loops_entered):
            self._process.say("the script reached none of its wrapped loops, so nothing was saved")
        # If ranks are still running, we are being stopped. Let them save: torch's die with their parent.
        if multiprocessing and any(run.is_live() for run in runs):
            children, deadline = multiprocessing.active_children(), time.monotonic() + _STOP_SECONDS
            for child in children:
                child.terminate()
            for child in children:
                child.join(max(deadline - time.monotonic(), 0))
        for run in runs:
            if finished and run.record.get("done"):
                with debug.suppress(OSError):
                    run.update(state="finished")


def _receive_ticket(text: str) -> None:
    """This runs in a spawned child, as a rule before it has imported the script."""
    os.environ[_TICKET] = text


def ticket_from_parent(process: Process) -> dict[str, Any] | None:
    """Return what a child needs of its parent's run to open its own. None if the parent was not being saved."""
    parent = next((each for each in process.observers if isinstance(each, Parent)), None)
    if parent and isinstance(process.forked_from, Session):
        return parent.ticket(process.forked_from)
    return json.loads(os.environ.pop(_TICKET)) if _TICKET in os.environ else None


def close_at_exit(session: Session) -> None:
    from multiprocessing.util import Finalize  # A forked child never runs `atexit`.

    _note(session, parent=session.selector.identity.given["parent"], done=False)
    Finalize(None, _close, (session,), exitpriority=100)


def _close(session: Session) -> None:
    error, signals, coordinator = sys.exc_info()[1], session.signals, session.selector.coordinator
    clean = error is None or (isinstance(error, SystemExit) and not error.code)
    normal = clean and not (session.left_by_error or signals.stopped or signals.noticed or session.top.pending)
    session.active.clear()
    session.wait()
    if coordinator and coordinator.all_finished(normal):
        _note(session, done=True)
        session.saver.writer().finish()
    session.close(finished=False)


def _note(session: Session, **fields: Any) -> None:
    if session.process.rank == 0:
        with debug.suppress(OSError, DetrainError):
            session.run.update(**fields)

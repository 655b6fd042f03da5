"""Ranks that the script starts through multiprocessing, as `mp.spawn` does. They share a run of their own.

It stays unfinished until the parent has ended too, so that a script which starts several in turn does not train the
earlier ones again.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rewriter import store
from rewriter.errors import DetrainError
from rewriter.runtime.identity import digest
from rewriter.runtime.observer import Observer
from rewriter.runtime.opening import Opening
from rewriter.runtime.ranks import joining
from rewriter.runtime.ranks.seat import Seat
from rewriter.runtime.relaunch import Launch

if TYPE_CHECKING:
    from rewriter.runtime.process import Process
    from rewriter.runtime.session import Session

_TICKET = "_DETRAIN_PARENT"
_STOP_SECONDS = 60.0


class Parent(Observer):
    """In any process that has a run, since we cannot know what its children will become."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._name = os.urandom(8).hex()
        process.on_import(
            "multiprocessing.spawn", lambda spawn: process.patcher.wrap(spawn, "get_preparation_data", self._prepare)
        )

    def ticket(self, session: Session) -> dict[str, Any]:
        opening = session.opening
        return {"parent": self._name, "seed": opening.seed, "read": opening.identity.read_so_far()}

    def _prepare(self, original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        session = self._process.session
        return {**original(name), "detrain parent": session and _Ticket(json.dumps(self.ticket(session)))}

    def closed(self, finished: bool) -> None:
        session, multiprocessing = self._process.session, sys.modules.get("multiprocessing")
        if session is None or self._process.team:
            return
        listed = store.list_runs(session.opening.folder) if multiprocessing else []
        runs = [run for run in listed if run.record.get("parent") == self._name]
        if finished and session.opening.saves and not (runs or session.top.entered):
            self._process.say("the script reached none of its wrapped loops, so nothing was saved")
        if multiprocessing and any(
            run.is_live() for run in runs
        ):  # We are being stopped, and torch's ranks die with their parent.
            children, deadline = multiprocessing.active_children(), time.monotonic() + _STOP_SECONDS
            for child in children:
                child.terminate()
            for child in children:
                child.join(max(deadline - time.monotonic(), 0))
        for run in runs:
            if finished and run.record.get("done"):
                with contextlib.suppress(OSError):
                    run.update(state="finished")


class _Ticket:
    def __init__(self, text: str) -> None:
        self.text = text

    def __reduce__(self) -> tuple[Callable[[str], None], tuple[str]]:
        return hand_over, (self.text,)


def hand_over(text: str) -> None:
    os.environ[_TICKET] = text


def opening_for(process: Process, seat: Seat) -> Opening | None:
    """Meet the child's siblings. None if they do not come, or if its parent was not being saved."""
    parent = next((each for each in process.observers if isinstance(each, Parent)), None)
    if parent and process.forked_from:
        ticket = parent.ticket(process.forked_from)
    elif _TICKET in os.environ:
        ticket = json.loads(os.environ.pop(_TICKET))
    else:
        return None
    process.child, process.forked_from, process.team = False, None, None
    if not joining.join(process, seat):
        return None
    opening = Opening(process, Launch(None))
    # A child's stream is drawn from its parent's, so it tells this group from the parent's others, in every run.
    opening.identity.given |= {"launched_by": digest(repr(process.entropy.read()[0])), "parent": ticket["parent"]}
    opening.identity.adopt(ticket["read"])
    opening.seed = ticket["seed"]
    return opening


def close_at_exit(session: Session) -> None:
    from multiprocessing.util import Finalize  # A forked child never runs `atexit`.

    _note(session, parent=session.opening.identity.given["parent"], done=False)
    Finalize(None, _close, (session,), exitpriority=100)


def _close(session: Session) -> None:
    error, signals, team = sys.exc_info()[1], session.signals, session.process.team
    clean = error is None or (isinstance(error, SystemExit) and not error.code)
    normal = clean and not (session.left_by_error or signals.stopped or signals.noticed or session.top.pending)
    session.active.clear()
    session.wait()
    if team and team.all_finished(normal):
        _note(session, done=True)
        session.writer().finish()
    session.close(finished=False)


def _note(session: Session, **fields: Any) -> None:
    if session.process.rank == 0:
        with contextlib.suppress(OSError, DetrainError):
            session.run.update(**fields)

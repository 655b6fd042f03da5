"""Ranks that the script starts through multiprocessing, as `mp.spawn` does. They share a run of their own.

It stays unfinished until the parent has ended too, so that a script which starts several in turn does not train the
earlier ones again.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rewriter import debug, store
from rewriter.distributed import joining
from rewriter.distributed.rank_info import RankInfo
from rewriter.engine.selection import RunSelector
from rewriter.errors import DetrainError
from rewriter.identity.run import digest
from rewriter.process.observer import Observer
from rewriter.script.relaunch import Launch

if TYPE_CHECKING:
    from rewriter.engine.session import Session
    from rewriter.process import Process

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
        selector = session.selector
        return {"parent": self._name, "seed": selector.seed, "read": selector.identity.read_so_far()}

    def _prepare(self, original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        session = self._process.session
        return {**original(name), "detrain parent": session and _Ticket(json.dumps(self.ticket(session)))}

    def closed(self, finished: bool) -> None:
        session, multiprocessing = self._process.session, sys.modules.get("multiprocessing")
        if session is None or self._process.coordinator:
            return
        listed = store.list_runs(session.selector.folder) if multiprocessing else []
        runs = [run for run in listed if run.record.get("parent") == self._name]
        if finished and session.selector.saves and not (runs or session.top.entered):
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
                with debug.suppress(OSError):
                    run.update(state="finished")


class _Ticket:
    def __init__(self, text: str) -> None:
        self.text = text

    def __reduce__(self) -> tuple[Callable[[str], None], tuple[str]]:
        return hand_over, (self.text,)


def hand_over(text: str) -> None:
    os.environ[_TICKET] = text


def opening_for(process: Process, rank_info: RankInfo) -> RunSelector | None:
    """Meet the child's siblings. None if they do not come, or if its parent was not being saved."""
    parent = next((each for each in process.observers if isinstance(each, Parent)), None)
    if parent and process.forked_from:
        ticket = parent.ticket(process.forked_from)
    elif _TICKET in os.environ:
        ticket = json.loads(os.environ.pop(_TICKET))
    else:
        return None
    process.child, process.forked_from, process.coordinator = False, None, None
    if not joining.join(process, rank_info):
        return None
    selector = RunSelector(process, Launch(None))
    # A child's stream is drawn from its parent's, so it tells this group from the parent's others, in every run.
    selector.identity.given |= {"launched_by": digest(repr(process.entropy.read()[0])), "parent": ticket["parent"]}
    selector.identity.adopt(ticket["read"])
    selector.seed = ticket["seed"]
    return selector


def close_at_exit(session: Session) -> None:
    from multiprocessing.util import Finalize  # A forked child never runs `atexit`.

    _note(session, parent=session.selector.identity.given["parent"], done=False)
    Finalize(None, _close, (session,), exitpriority=100)


def _close(session: Session) -> None:
    error, signals, coordinator = sys.exc_info()[1], session.signals, session.process.coordinator
    clean = error is None or (isinstance(error, SystemExit) and not error.code)
    normal = clean and not (session.left_by_error or signals.stopped or signals.noticed or session.top.pending)
    session.active.clear()
    session.wait()
    if coordinator and coordinator.all_finished(normal):
        _note(session, done=True)
        session.writer().finish()
    session.close(finished=False)


def _note(session: Session, **fields: Any) -> None:
    if session.process.rank == 0:
        with debug.suppress(OSError, DetrainError):
            session.run.update(**fields)

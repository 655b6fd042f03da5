"""Inside the script's process: reporting its state after each step, and holding it where `verify` wants to end it."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from rewriter import debug
from rewriter.diagnose.verify.state import State, read_state
from rewriter.diagnose.verify.trail import Trail
from rewriter.launch.order import Order
from rewriter.process import Process, current
from rewriter.process.observer import Observer
from rewriter.store import disk

if TYPE_CHECKING:
    from rewriter.engine.loops import Loop


def attach() -> None:
    """The rewritten script calls this right after `start`."""
    process, order = current(), Order.received()
    if process and order and order.witness and not any(isinstance(each, Witness) for each in process.observers):
        process.observers.append(Witness(process, order.witness))


class Witness(Observer):
    def __init__(self, process: Process, wishes: dict[str, Any]) -> None:
        self._process, self._wishes = process, wishes
        self._descriptor: int | None = None
        self._state: State = {}
        self._trail = Trail(process) if wishes["trail"] else None

    def entered(self, loop: Loop) -> None:
        if self._descriptor is None:
            process, opening = self._process, loop.session.selector
            path = f"{self._wishes['log']}.{process.rank}"
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | disk.BINARY, 0o600)
            hash_seed = os.environ.get("PYTHONHASHSEED")
            self._tell(pid=os.getpid(), ranks=process.ranks, seed=opening.seed, hash_seed=hash_seed)
            if opening.checkpoint is None:
                self._observe(0, loop)

    def stepped(self, loop: Loop) -> None:
        step = loop.session.step
        self._observe(step, loop)
        if step >= self._wishes["last"]:
            loop.session.wait()
            self._hold()

    def closed(self, finished: bool) -> None:
        if finished and self._descriptor is not None and self._process.session:
            self._observe(self._process.session.step + 1, None)

    def _observe(self, step: int, loop: Loop | None) -> None:
        """With no loop, the script has ended."""
        session, before = self._process.session, self._state
        assert session
        with self._trail.paused() if self._trail else contextlib.nullcontext():
            roots = {name: root for each in session.active for name, root in each.roots.items()}
            self._state = state = read_state(self._process, session.scopes(), roots)
        self._tell(
            step=step,
            is_end=loop is None,
            changed={path: leaf for path, leaf in state.items() if before.get(path) != leaf},
            gone=[path for path in before if path not in state],
            trail=self._trail.take() if self._trail else [],
            lines=self._trail.lines() if self._trail else [],
            files=list(self._process.project.sources),
        )

    def _tell(self, **report: object) -> None:
        assert self._descriptor is not None
        disk.write_all(self._descriptor, json.dumps(report).encode() + b"\n")

    def _hold(self) -> NoReturn:
        """Wait to be killed. Nothing of the script's may run on: neither a `finally` nor an exit handler."""
        self._tell(held=True)
        while _is_alive(self._wishes["parent"]) and Path(self._wishes["log"]).parent.exists():
            time.sleep(0.1)
        os._exit(1)


def _is_alive(pid: int) -> bool:
    try:
        if os.name == "posix":
            os.kill(pid, 0)
    except ProcessLookupError:
        debug.swallowed()
        return False
    return True

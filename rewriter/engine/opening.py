"""Make a process's selector and session. Under `detrain-rewrite replay` they are that command's, which save nothing."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from rewriter.engine.selection import RunSelector
from rewriter.engine.session import Session
from rewriter.process import Process
from rewriter.script.relaunch import Launch

if TYPE_CHECKING:
    from rewriter.distributed.coordinator import Coordinator

_REPLAY = "rewriter.diagnose.replay.inside"
"""It is loaded by name, since it is a layer above this one."""


def new_selector(process: Process, launch: Launch, coordinator: Coordinator | None) -> RunSelector:
    cls = importlib.import_module(f"{_REPLAY}.selection").ReplaySelector if process.is_replay else RunSelector
    return cls(process, launch, coordinator)


def new_session(process: Process, selector: RunSelector) -> Session:
    cls = importlib.import_module(f"{_REPLAY}.session").ReplaySession if process.is_replay else Session
    return cls(process, selector)

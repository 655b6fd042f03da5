"""From the first line of the script to an open run."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from types import FrameType

from rewriter import messages, outputs, record
from rewriter.determinism import pools, readings, seeding
from rewriter.distributed import joining, spawned
from rewriter.distributed.rank_info import RankInfo
from rewriter.engine import ending
from rewriter.engine.selection import RunSelector
from rewriter.engine.session import Session
from rewriter.errors import DetrainError
from rewriter.process import Current, Process
from rewriter.runtime.header import fix_hash_seed, script_of
from rewriter.script.relaunch import Launch
from rewriter.workspace.project import find_root
from rewriter.workspace.settings import load_settings


def start_in(
    frame: FrameType, name: str, *, seed: int | str | None = None, every: str | None = None, saves: bool = True
) -> None:
    if Current.process or Current.disabled:
        return
    script = script_of(frame)
    root = find_root(Path(script))
    try:
        settings = load_settings(root, seed=seed, every=every)
        Current.disabled = settings.disable
        child = name == "__mp_main__" or seeding.STREAM in os.environ
        if settings.disable or not (name == "__main__" or child or settings.run):
            return
        if settings.trace:
            Current.disabled = True
            if not child:
                importlib.import_module("rewriter.diagnose.tracing.inplace").begin(frame)
            return
        process, launch = Process(settings, root, script), Launch(frame)
        process.child = child
        if child:
            seeding.install(process, 0 if settings.seed == "random" else settings.seed)
            pools.install(process)
            readings.install(process)
        else:
            if not fix_hash_seed(launch, settings.seed):
                process.warn(
                    "hash-seed",
                    "the order of sets will differ between runs; start Python with PYTHONHASHSEED=0 to fix it",
                )
            if joining.at_start(process):
                _open(process, launch, frame, saves)
            else:
                seeding.install(
                    process, int.from_bytes(os.urandom(4), "little") if settings.seed == "random" else settings.seed
                )
                pools.install(process)
    except DetrainError as error:
        raise messages.stop(error) from None
    Current.process = process


def _open(process: Process, launch: Launch, frame: FrameType, saves: bool) -> None:
    selector = RunSelector(process, launch)
    selector.saves = saves
    selector.open()
    session = process.session = Session(process, selector)
    Current.process = process
    seeding.install(process, selector.seed)
    for part in (pools, readings, outputs, record):
        part.install(process)
    process.observers.append(spawned.Parent(process))
    ending.install(session, frame)
    _begin(process, session)
    if not saves and process.rank == 0:
        process.warn(
            "not-saved",
            "no loop of this script is wrapped, so it is seeded but would start again from zero after a kill; "
            "name its training loop with `--loop FILE:LINE`",
        )


def start_rank(process: Process, rank_info: RankInfo) -> bool:
    """Open a run in a child process that has turned out to be one of several ranks. It is seeded already."""
    selector = spawned.opening_for(process, rank_info)
    if selector is None:
        return False
    try:
        selector.open()
    except DetrainError as error:
        raise messages.stop(error) from None
    session = process.session = Session(process, selector)
    for part in () if "open files" in process.global_state else (outputs, record):  # A forked child has its parent's.
        part.install(process)
    _begin(process, session)
    spawned.close_at_exit(session)
    return True


def _begin(process: Process, session: Session) -> None:
    if process.coordinator:
        process.coordinator.attach(session)
    session.signals.install()
    for observer in process.observers:
        observer.opened(session.run, session.selector.checkpoint)
    session.selector.identity.watch()

"""From the first line of the script to an open run."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from types import FrameType

from rewriter.errors import DetrainError
from rewriter.runtime import ending, messages, outputs, pools, readings, record, seeding
from rewriter.runtime.header import fix_hash_seed, script_of
from rewriter.runtime.opening import Opening
from rewriter.runtime.process import Current, Process
from rewriter.runtime.ranks import joining, spawned
from rewriter.runtime.ranks.seat import Seat
from rewriter.runtime.relaunch import Launch
from rewriter.runtime.session import Session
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
    opening = Opening(process, launch)
    opening.saves = saves
    opening.open()
    session = process.session = Session(process, opening)
    Current.process = process
    seeding.install(process, opening.seed)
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


def start_rank(process: Process, seat: Seat) -> bool:
    """Open a run in a child process that has turned out to be one of several ranks. It is seeded already."""
    opening = spawned.opening_for(process, seat)
    if opening is None:
        return False
    try:
        opening.open()
    except DetrainError as error:
        raise messages.stop(error) from None
    session = process.session = Session(process, opening)
    for part in () if "open files" in process.ambient else (outputs, record):  # A forked child has its parent's.
        part.install(process)
    _begin(process, session)
    spawned.close_at_exit(session)
    return True


def _begin(process: Process, session: Session) -> None:
    if process.team:
        process.team.attach(session)
    session.signals.install()
    for observer in process.observers:
        observer.opened(session.run, session.opening.checkpoint)
    session.opening.identity.watch()

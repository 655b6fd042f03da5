"""Open and close a run. A script opens one through `start`; a notebook may open and close many in one process."""

from __future__ import annotations

from types import FrameType

from rewriter import debug, messages, outputs, record
from rewriter.determinism import pools, readings, seeding, threads
from rewriter.engine import library_loops, opening, ranks, resume, spawned
from rewriter.engine.ending import Ending
from rewriter.engine.selection import RunSelector, new_seed
from rewriter.engine.session import Session, session_of
from rewriter.errors import DetrainError
from rewriter.process import Current, Process
from rewriter.script import stack
from rewriter.script.relaunch import Launch
from rewriter.store import location


def seed_child(process: Process) -> None:
    """A process that the script started through multiprocessing is made deterministic, and has no run."""
    process.child = True
    seeding.install(process, 0 if process.settings.seed == "random" else process.settings.seed)
    pools.install(process)
    threads.install(process)  # It may become a rank.
    readings.install(process)
    library_loops.install(process)
    Current.process = process


def open_run(process: Process, launch: Launch, *, saves: bool = True, main: FrameType | None = None) -> None:
    """Choose a run for a new `Process`, seed it, and follow the script until `close_run`.

    `Launch(None)` says that the process must never be started again. Given the script's top-level frame as `main`,
    the run ends when the interpreter exits. If opening fails, nothing stays installed. The cause is reported
    first, since closing ends the other ranks, and their launcher then stops this one.
    """
    if Current.process:
        raise DetrainError("a run is open in this process already; close it first")
    debug.configure()
    messages.Stop.was_raised = False
    process.on_close(location.close_all)
    try:
        _open(process, launch, saves, main)
    except DetrainError as error:
        stop = messages.stop(error)
        close_run(process, ended_normally=False)
        raise stop from None
    except BaseException as error:
        if process.ranks > 1 and isinstance(error, Exception):
            messages.say(f"error: rank {process.rank} cannot start: {messages.told(error)}")
        close_run(process, ended_normally=False)
        raise


def _open(process: Process, launch: Launch, saves: bool, main: FrameType | None) -> None:
    selector = ranks.selector_at_start(process, launch)
    if selector is None:  # A rank that cannot save is still seeded.
        seeding.install(process, new_seed(process))
        pools.install(process)
        Current.process = process
        return
    selector.saves = saves
    session = choose(selector)
    seeding.install(process, selector.seed)
    pools.install(process)
    threads.install(process)
    library_loops.install(process)
    follow(session, main)
    if not saves and process.rank == 0:
        process.warn(
            "not-saved",
            "no loop of this script is wrapped, so it is seeded but would start again from zero after a kill; "
            "name its training loop with `--loop FILE:LINE`",
        )


def choose(selector: RunSelector) -> Session:
    """Choose the run, roll its files back, and make it the one that the inserted calls find."""
    process = selector.process
    resume.choose_run(selector)
    session = process.session = opening.new_session(process, selector)
    Current.process = process
    return session


def follow(session: Session, main: FrameType | None = None) -> None:
    """Install what belongs to one run, in a process that has been seeded."""
    process = session.process
    for part in (readings, outputs, record):
        part.install(process)
    process.observers.append(spawned.Parent(process))
    if main:
        _end_at_exit(session, main)
    session.begin()


def _end_at_exit(session: Session, main: FrameType) -> None:
    """The patches stay, since the script's last writes, in finalisers and the like, must still be journalled."""
    ending = Ending(session, main)

    def at_exit() -> None:
        if session.process.session is session:  # Not in a forked child.
            _end(session, ending.was_normal(), main)

    session.process.patcher.at_exit(at_exit)


def close_run(process: Process, *, ended_normally: bool) -> None:
    """End the run as the exit handler would, release it, and undo all that `open_run` and the adapters installed.

    The run is recorded as finished if the script ended normally, had no signal to stop, and got as far as its
    checkpoint. Otherwise the next `open_run` of the same script resumes it.
    """
    try:
        if session := session_of(process):
            _end(session, ended_normally, stack.above(1))
    finally:
        process.close()


def _end(session: Session, ended_normally: bool, frame: FrameType) -> None:
    signals = session.signals
    session.exited_cleanly = ended_normally and not (signals.stopped or signals.noticed)
    finished = session.exited_cleanly and not session.top.pending
    session.loops.end_all(in_step=not signals.stopped)
    if signals.pending:
        signals.deliver(frame)
    session.close(finished)

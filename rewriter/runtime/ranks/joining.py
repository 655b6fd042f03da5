"""Take a place among the ranks: at the start, or late, in a script that goes on to start the others itself."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rewriter.errors import DetrainError
from rewriter.runtime.ranks import seat as seats
from rewriter.runtime.ranks.seat import Seat

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def at_start(process: Process) -> bool:
    """Meet the other ranks, if a launcher started several. False if this process must go on without saving."""
    if os.environ.get(seats.INVITED) == "":
        process.rank = int(os.environ.get("LOCAL_RANK", "0"))
        return False
    seat = seats.find(os.environ)
    return seat is None or join(process, seat)


def join(process: Process, seat: Seat) -> bool:
    from rewriter.runtime.ranks.line import patience  # A process that is alone never loads `socket`.
    from rewriter.runtime.ranks.team import Team

    patience()
    process.rank, process.ranks = seat.rank, seat.ranks
    seats.take(seat)
    try:
        process.team = Team(process, seat)
    except DetrainError as error:
        process.warn("ranks", f"nothing is being saved: {error}")
    return process.team is not None


@contextlib.contextmanager
def inviting(process: Process, ranks: int, nodes: int) -> Iterator[None]:
    """Surround a library's call that runs the script again for each other rank, and sets LOCAL_RANK for it."""
    session = process.session
    if session is None or process.team or ranks < 2:
        yield
        return
    possible = nodes == 1 and not session.top.entered
    seat = Seat(0, ranks, os.urandom(8).hex(), local=True)
    if not possible:
        when = "on several machines" if nodes > 1 else "after a training loop has begun"
        stand_down(process, f"the script starts its other ranks {when}; start them all with torchrun or srun")
    elif (checkpoint := session.opening.checkpoint) and checkpoint.ranks != ranks:
        session.start_anew(f"the number of ranks changed from {checkpoint.ranks} to {ranks}")
    os.environ[seats.INVITED] = f"{ranks} {seat.launch}" if possible else ""
    try:
        yield
    finally:
        del os.environ[seats.INVITED]
    if not possible:
        return
    opening = session.opening
    opening.identity.given |= {"ranks": ranks, "ranks_at_start": 1}
    with contextlib.suppress(OSError):  # The writer tries again, and reports it.
        opening.run.update(ranks=ranks, ranks_at_start=1)
    if join(process, seat) and process.team:
        process.team.share(opening)
        process.team.attach(session)
    else:
        stand_down(process, None)


def stand_down(process: Process, why: str | None) -> None:
    """Stop saving, since what this rank saved by itself would not match the others."""
    session = process.session
    if why:
        process.warn("ranks", f"nothing is being saved: {why}")
    if session:
        session.signals.uninstall()
        session.top.covered = False
        for loop in session.active:
            loop.disarm()

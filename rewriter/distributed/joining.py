"""Take a place among the ranks: at the start, or late, in a script that goes on to start the others itself."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rewriter import debug
from rewriter.distributed import rank_info as seats
from rewriter.distributed.rank_info import RankInfo
from rewriter.errors import DetrainError

if TYPE_CHECKING:
    from rewriter.process import Process


def at_start(process: Process) -> bool:
    """Meet the other ranks, if a launcher started several. False if this process must go on without saving."""
    if os.environ.get(seats.INVITED) == "":
        process.rank = int(os.environ.get("LOCAL_RANK", "0"))
        return False
    rank_info = seats.find(os.environ)
    return rank_info is None or join(process, rank_info)


def join(process: Process, rank_info: RankInfo) -> bool:
    from rewriter.distributed.coordinator import Coordinator
    from rewriter.distributed.line import patience

    patience()
    process.rank, process.ranks = rank_info.rank, rank_info.ranks
    seats.take(rank_info)
    try:
        process.coordinator = Coordinator(process, rank_info)
    except DetrainError as error:
        process.warn("ranks", f"nothing is being saved: {error}")
    return process.coordinator is not None


@contextlib.contextmanager
def inviting(process: Process, ranks: int, nodes: int) -> Iterator[None]:
    """Surround a library's call that runs the script again for each other rank, and sets LOCAL_RANK for it."""
    session = process.session
    if session is None or process.coordinator or ranks < 2:
        yield
        return
    possible = nodes == 1 and not session.top.entered
    rank_info = RankInfo(0, ranks, os.urandom(8).hex(), local=True)
    if not possible:
        when = "on several machines" if nodes > 1 else "after a training loop has begun"
        stand_down(process, f"the script starts its other ranks {when}; start them all with torchrun or srun")
    elif (checkpoint := session.selector.checkpoint) and checkpoint.ranks != ranks:
        session.start_anew(f"the number of ranks changed from {checkpoint.ranks} to {ranks}")
    os.environ[seats.INVITED] = f"{ranks} {rank_info.launch}" if possible else ""
    try:
        yield
    finally:
        del os.environ[seats.INVITED]
    if not possible:
        return
    selector = session.selector
    selector.identity.given |= {"ranks": ranks, "ranks_at_start": 1}
    with debug.suppress(OSError):  # The writer tries again, and reports it.
        selector.run.update(ranks=ranks, ranks_at_start=1)
    if join(process, rank_info) and process.coordinator:
        process.coordinator.share(selector)
        process.coordinator.attach(session)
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

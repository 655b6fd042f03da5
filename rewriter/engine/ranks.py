"""Become one of several ranks: as a launcher announced, or later, in a script that starts the others itself."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from rewriter import debug, messages, outputs, record
from rewriter.distributed import rank_info
from rewriter.distributed.rank_info import RankInfo
from rewriter.engine import opening, resume, spawned
from rewriter.engine.selection import RunSelector, other_ranks
from rewriter.engine.session import Session, session_of
from rewriter.errors import DetrainError
from rewriter.identity.run import digest
from rewriter.patching.patcher import Patcher
from rewriter.process import Process
from rewriter.script.relaunch import Launch
from rewriter.store import location
from rewriter.workspace.computer import host

if TYPE_CHECKING:
    from rewriter.distributed.coordinator import Coordinator


def selector_at_start(process: Process, launch: Launch) -> RunSelector | None:
    """Meet the other ranks, if a launcher started several. None if this process must go on without saving."""
    if os.environ.get(rank_info.INVITED) == "":
        process.rank = int(os.environ.get("LOCAL_RANK", "0"))
        return None
    info = rank_info.find(os.environ)
    coordinator = _join(process, info) if info else None
    return None if info and not coordinator else opening.new_selector(process, launch, coordinator)


def _join(process: Process, info: RankInfo) -> Coordinator | None:
    from rewriter.distributed.coordinator import Coordinator  # A process that is alone need not load sockets.
    from rewriter.distributed.line import patience

    patience()  # A bad setting is an error, and no failure to meet. So is a bucket that cannot be used.
    home = location.open_home(process.root, process.settings)
    debug.log(f"this process is {info}")
    process.rank, process.ranks = info.rank, info.ranks
    rank_info.take(info, process.patcher)
    try:
        return Coordinator(process, info, home)
    except DetrainError as error:
        process.warn("ranks", f"nothing is being saved: {error}")
        return None


@contextlib.contextmanager
def launching_ranks(process: Process, ranks: int, nodes: int) -> Iterator[None]:
    """Surround a library's call that runs the script again for each other rank, and sets LOCAL_RANK for it."""
    session = session_of(process)
    if session is None or session.has_peers or ranks < 2:
        yield
        return
    selector, is_possible = session.selector, nodes == 1 and not session.loops_entered
    info = RankInfo(0, ranks, os.urandom(8).hex(), local=True)
    if not is_possible:
        when = "on several machines" if nodes > 1 else "after a training loop has begun"
        _stop_saving(session, f"the script starts its other ranks {when}; start them all with torchrun or srun")
    elif selector.checkpoint and selector.checkpoint.ranks != ranks:
        session.resumer.give_up(other_ranks(selector.checkpoint.ranks, ranks))
    with Patcher() as patcher:
        patcher.setitem(os.environ, rank_info.INVITED, f"{ranks} {info.launch}" if is_possible else "")
        yield
    if not is_possible:
        return
    selector.identity.given |= {"ranks": ranks, "ranks_at_start": 1}
    with debug.suppress(OSError):  # The writer tries again, and reports it.
        selector.run.update(ranks=ranks, ranks_at_start=1)
    selector.coordinator = _join(process, info)
    if selector.coordinator:
        selector.share()
        session.save_with_peers()
    else:
        _stop_saving(session, None)


def found_ranks(process: Process, rank: int, ranks: int, rendezvous: str = "env://") -> None:
    """Say that a library has made this process `rank` of `ranks`, which met at the URL `rendezvous`.

    A child of the script, as under `mp.spawn`, opens a run with its siblings. The script's own process should have
    known at its start, and otherwise stops saving.
    """
    session = session_of(process)
    if ranks > 1 and process.child:
        address = os.environ.get("MASTER_ADDR") if rendezvous.startswith("env:") else urlsplit(rendezvous).hostname
        local = rank_info.is_loopback(address) or os.environ.get("LOCAL_WORLD_SIZE") == str(ranks)
        launch = f"{ranks} {rendezvous} {address} {os.environ.get('MASTER_PORT')} {host() if local else ''}"
        _open_in_child(process, RankInfo(rank, ranks, launch, local, address))
    elif ranks > 1 and session and process.ranks != ranks:
        _stop_saving(
            session,
            f"the script makes itself rank {rank} of {ranks}, which its environment did not say when it started; "
            "set RANK and WORLD_SIZE, or start it with torchrun",
        )


def _open_in_child(process: Process, info: RankInfo) -> None:
    """The child is seeded already. It opens no run if its parent was not being saved, or its siblings do not come."""
    if (ticket := spawned.ticket_from_parent(process)) is None:
        return
    was_forked = process.forked_from is not None
    process.child, process.forked_from = False, None
    if (coordinator := _join(process, info)) is None:
        return
    selector = opening.new_selector(process, Launch(None), coordinator)
    # A child's stream is drawn from its parent's, so it tells this group from the parent's others, in every run.
    selector.identity.given |= {"launched_by": digest(repr(process.entropy.read()[0])), "parent": ticket["parent"]}
    selector.identity.adopt(ticket["read"])
    selector.seed = ticket["seed"]
    try:
        resume.choose_run(selector)
    except DetrainError as error:
        raise messages.stop(error) from None
    session = process.session = opening.new_session(process, selector)
    for part in () if was_forked else (outputs, record):  # A forked child has its parent's.
        part.install(process)
    session.begin()
    spawned.close_at_exit(session)


def _stop_saving(session: Session, why: str | None) -> None:
    """What this rank saved by itself would not match the others."""
    if why:
        session.process.warn("ranks", f"nothing is being saved: {why}")
    session.signals.uninstall()
    session.top.covered = False
    for loop in session.active:
        session.loops.stop_saving(loop)

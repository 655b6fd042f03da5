"""Which rank is this process? Launchers say so in the environment, before the script has imported anything."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.patching.patcher import Patcher
from rewriter.workspace.computer import host

TAKEN = "_DETRAIN_SEAT_TAKEN"
"""A program that a rank starts inherits the launcher's variables, but is not that rank."""

INVITED = "_DETRAIN_INVITED"
"""Set by a script that starts the other ranks itself: their number and the launch, or nothing if they must not save."""

_TORCH = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
_MPI = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "SLURM_JOB_ID", "PBS_JOBID")
# The variables for the rank, the number of ranks, the number on this machine, and those that tell launches apart.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", _TORCH),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", _MPI),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", _MPI),
)
_SHELL_STEPS = ("0", "4294967290")
"""A job's first step, and the one that Slurm keeps for the shell of `salloc`."""


@dataclass(frozen=True)
class RankInfo:
    rank: int
    ranks: int
    launch: str
    """The same for the ranks of one launch, and for no two launches that run at once."""
    local: bool
    """All ranks are on this machine."""
    address: str | None = None
    """How other machines reach that of rank 0, if the launcher says."""


def is_loopback(address: str | None) -> bool:
    return address is not None and (address in ("localhost", "::1") or address.startswith("127."))


def find(environment: Mapping[str, str]) -> RankInfo | None:
    """Return this process's place among several ranks, or None if it is alone."""
    if invitation := environment.get(INVITED):
        ranks, launch = invitation.split(" ", 1)
        return RankInfo(int(environment["LOCAL_RANK"]), int(ranks), launch, local=True)
    for rank_name, size_name, local_name, others in _LAUNCHERS:
        rank, size = environment.get(rank_name, ""), environment.get(size_name, "")
        if not (rank.isdecimal() and size.isdecimal()):
            continue
        if rank_name in ("SLURM_PROCID", "PMI_RANK") and _is_srun_shell(environment):
            return None
        address = environment.get("MASTER_ADDR")
        local = environment[local_name] == size if local_name in environment else is_loopback(address)
        launch = " ".join([size, *(environment.get(name, "") for name in others), host() if local else ""])
        if int(size) < 2 or environment.get(TAKEN) == f"{rank} {launch}":
            return None
        if int(rank) >= int(size):
            raise DetrainError(f"{rank_name} is {rank}, but {size_name} is {size}; ranks count from 0")
        # Several launchers that meet at a loopback address, such as containers of one pod, share a machine too.
        is_near = rank_name == "RANK" and is_loopback(address)
        return RankInfo(int(rank), int(size), launch, local or is_near, address)
    return None


def _is_srun_shell(environment: Mapping[str, str]) -> bool:
    """`srun -n4 --pty bash` gives its one shell the variables of four tasks.

    An `srun` that is typed into that shell passes the terminal's port on to real ranks. They are of a later step, and
    have no terminal.
    """
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID", "0") != "0":
        return False
    return environment.get("SLURM_STEP_ID", "0") in _SHELL_STEPS or _has_terminal()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        debug.swallowed()
        return False
    return True


def take(rank_info: RankInfo, patcher: Patcher) -> None:
    """Keep the programs that this rank starts from taking themselves for it."""
    patcher.delitem(os.environ, INVITED)
    patcher.setitem(os.environ, TAKEN, f"{rank_info.rank} {rank_info.launch}")

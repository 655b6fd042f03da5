"""Know a job that its scheduler has restarted, and wait out the trouble that such a job meets at its start.

A lock outlives its dead holder on a network filesystem, and reads fail while a mount comes back. Neither says anything
about the run, so neither may make the job start from zero.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from rewriter import messages, store
from rewriter.errors import DetrainError
from rewriter.store import locks
from rewriter.workspace.computer import host

T = TypeVar("T")

# The variable with a job's id: the one that counts its starts, and what that reads at the first.
_JOBS = {
    "SLURM_JOB_ID": ("SLURM_RESTART_COUNT", "0"),
    "TORCHELASTIC_RUN_ID": ("TORCHELASTIC_RESTART_COUNT", "0"),
    "AWS_BATCH_JOB_ID": ("AWS_BATCH_JOB_ATTEMPT", "1"),
}
_LOCK_SECONDS = 120.0
"""An NFS server keeps a silent client's locks for 90 s by default."""
_READ_SECONDS = 30.0
_STRAGGLER_SECONDS = 30.0


class Held(DetrainError):
    """The run that this job must go on with is locked by a process that may be dead."""


def this_job() -> dict[str, Any]:
    """Return the fields by which a run's record says who ran it last."""
    return {"job": {name: os.environ[name] for name in _JOBS if name in os.environ}, "host": host()}


def is_restart(record: dict[str, Any] | None = None) -> bool:
    """Tell whether the scheduler has restarted this job, and, given a run's record, that it is that run's job."""
    job = (record or {}).get("job", {})
    return any(
        os.environ.get(count, first) not in ("", first) and job.get(name) in (None, os.environ.get(name))
        for name, (count, first) in _JOBS.items()
    )


def is_own(record: dict[str, Any]) -> bool:
    """Tell whether an earlier start of this very job ran the run. `is_restart` also takes one that no job ran."""
    return bool(record.get("job")) and is_restart(record)


def ran_elsewhere(record: dict[str, Any]) -> bool:
    """A lock of this machine ends with its process. One of another machine may outlast it."""
    return bool(record.get("host", host()) != host())


def may_be_restart() -> bool:
    """Kubernetes does not tell a pod that it replaces another."""
    return is_restart() or "KUBERNETES_SERVICE_HOST" in os.environ


def others_have_left(run: store.Run) -> bool:
    """The ranks of a killed launch may take a moment to follow rank 0, whose lock this process now holds."""
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while any(locks.is_held(run.folder, rank) for rank in locks.ranks_seen(run.folder) if rank):
        if time.monotonic() > deadline:
            run.release()
            return False
        time.sleep(0.1)
    return True


def patiently(attempt: Callable[[], T], seconds: float | None = None) -> T:
    """Call `attempt` until it meets neither a read error nor `Held`, and raise `GaveUp` if that takes too long.

    `seconds` is the user's `DETRAIN_WAIT`.
    """
    began, pause, told = time.monotonic(), 0.1, set()
    while True:
        try:
            return attempt()
        except (Held, store.Unreadable, OSError) as error:
            cause = error
        usual = _LOCK_SECONDS if isinstance(cause, Held) else _READ_SECONDS
        problem = str(cause)
        if isinstance(cause, OSError):
            problem = f"{cause.filename or 'a file'} cannot be read ({cause.strerror})"
        limit = usual if seconds is None else seconds
        left = began + limit - time.monotonic()
        if left <= 0:
            remedy = "try again later, allow more seconds by DETRAIN_WAIT, or start over by DETRAIN_RESUME=never"
            raise GaveUp(f"{problem}; {remedy}") from cause
        if problem not in told:
            told.add(problem)
            messages.say(f"{problem}; waiting up to {left:.0f} s")
        time.sleep(min(pause, left))
        pause = min(2 * pause, 2.0)


class GaveUp(DetrainError):
    """The trouble did not pass in time."""

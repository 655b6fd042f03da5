"""Checkpoints on disk. Knows no framework and never unpickles; docs/format.md describes the files."""

from rewriter.store.chunks import ChunkedTensor
from rewriter.store.problems import Damaged, NewerFormat, Unreadable, Untrusted
from rewriter.store.run import (
    Checkpoint,
    Run,
    create_run,
    list_runs,
    next_number,
    open_checkpoint,
    open_run,
    plan_run,
    users_home,
)
from rewriter.store.snapshot import LoopSnapshot, Tensor
from rewriter.store.writer import Writer

__all__ = [
    "Checkpoint",
    "ChunkedTensor",
    "Damaged",
    "LoopSnapshot",
    "NewerFormat",
    "Run",
    "Tensor",
    "Unreadable",
    "Untrusted",
    "Writer",
    "create_run",
    "list_runs",
    "next_number",
    "open_checkpoint",
    "open_run",
    "plan_run",
    "users_home",
]

"""A committed checkpoint: describing it, trusting it, loading it."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.store import disk, names
from rewriter.store.part import read_part
from rewriter.store.problems import Damaged, Unreadable, Untrusted
from rewriter.store.reading import MappedFiles, Progress
from rewriter.store.snapshot import LoopSnapshot, StoredSnapshot, Tensor

if TYPE_CHECKING:
    from rewriter.store.run import Run
    from rewriter.store.survey import Group


class Checkpoint:
    """`path` is the manifest of rank 0, and `meta` what that rank submitted.

    A checkpoint whose manifest is damaged is still listed, so that it is not passed over in silence: `problem` says
    what is wrong, `load` raises it, and the step and position in `meta` may be None.
    """

    def __init__(self, run: Run, group: Group) -> None:
        self.run = run
        self.number = group.number
        self.path = run.folder / names.FOLDER / names.manifest(group.number, 0)
        self.problem = group.problem
        first = next(iter(group.parts.values()), None)
        self.meta: dict[str, Any] = first.meta if first else {"step": None, "position": None}
        self.ranks = first.ranks if first else 1
        self.time = max((part.time for part in group.parts.values()), default=None)
        self._group = group

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r})"

    def files(self) -> list[Path]:
        """Return every file that this checkpoint needs. Other checkpoints may need some of them too."""
        own = [entry.name for entry in self._group.entries]
        return [self.path.parent / name for name in (*own, *sorted(self._group.files))]

    def size(self) -> int:
        return sum(map(disk.size_of, self.files()))

    def describe(self, rank: int = 0) -> list[StoredSnapshot]:
        """Return a rank's links as the manifest has them, outermost first, without reading their data."""
        if self.problem:
            for entry in self._group.entries:
                if entry.rank not in self._group.parts:
                    read_part(self.path.parent / entry.name)  # This tells damage from a failed read.
                    raise Unreadable(self.problem)
            raise Damaged(self.problem)
        if rank not in self._group.parts:
            raise DetrainError(f"{self.path} has no rank {rank}; its ranks are 0 to {self.ranks - 1}")
        return self._group.parts[rank].snapshots

    def check_readable(self) -> None:
        """Raise `OSError` if the filesystem fails to give the start of any file. This does not look for damage."""
        for path in self.files():
            with debug.suppress(FileNotFoundError, PermissionError), open(path, "rb", buffering=0) as file:
                file.read(1)

    def check_trust(self) -> None:
        """Raise `Untrusted` if another user owns any of it, or anyone may write to it."""
        if not hasattr(os, "geteuid"):  # Windows has neither owners nor modes of this kind.
            return
        for path in (self.run.folder, *self.run.record_files(), self.path.parent, *self.files()):
            try:
                status = os.stat(path)
            except FileNotFoundError:
                debug.swallowed()
                continue  # `load` tells of this.
            if status.st_uid != os.geteuid():
                reason = f"belongs to another user (uid {status.st_uid})"
            elif status.st_mode & stat.S_IWOTH:
                reason = "may be written by anyone"
            else:
                continue
            raise Untrusted(
                f"{path} {reason}, and resuming runs code from it; if you trust it, set DETRAIN_RESUME={self.path}, "
                "or DETRAIN_TRUST=1 where the filesystem shows every file so"
            )

    def load(
        self, rank: int = 0, *, progress: Progress | None = None, check_all_ranks: bool = True
    ) -> list[LoopSnapshot]:
        """Check every checksum, then return the rank's links, outermost first, with their tensors mapped.

        The other ranks' data is checked as well, so that all ranks reach the same verdict without talking.
        A caller that shares the verdict among the ranks itself can spare that reading.
        """
        own = self.describe(rank)
        everyone = [snapshot for part in self._group.parts.values() for snapshot in part.snapshots]
        files = MappedFiles(self.path.parent, everyone if check_all_ranks else own)
        files.check(progress)
        snapshots = []
        for stored in own:
            tensors = [Tensor(name, dtype, shape, files.view(extent)) for name, dtype, shape, extent in stored.tensors]
            snapshots.append(LoopSnapshot(stored.id, stored.meta, bytes(files.view(stored.objects)), tensors))
            snapshots[-1].stored = stored
        return snapshots

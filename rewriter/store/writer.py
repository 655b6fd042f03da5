"""Saving in the background, one checkpoint at a time, without ever raising into training."""

import contextlib
import copy
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rewriter import debug, messages
from rewriter.errors import DetrainError
from rewriter.store import location, names, replicas, retention
from rewriter.store.manifests import Group, Part, Survey, survey
from rewriter.store.problems import Damaged
from rewriter.store.run import Run
from rewriter.store.saving import Save
from rewriter.store.snapshot import LoopSnapshot, StoredSnapshot
from rewriter.store.stock import Stock


@dataclass
class _Job:
    part: Part
    snapshots: list[LoopSnapshot]
    first: list[Callable[[], None]]
    save: Save | None = None
    started: float = field(default_factory=time.perf_counter)
    written: threading.Event = field(default_factory=threading.Event)
    """The snapshots' memory will not be read again. An upload may yet follow."""
    done: threading.Event = field(default_factory=threading.Event)


class Writer:
    """Writes one rank's parts. The callbacks run on the background thread.

    `on_commit(number, seconds)` tells that the part is durable, and how long that took. Until then its snapshots count
    as unwritten: after `on_failure` the next `submit` reads their memory again. `on_damage` tells of an earlier
    checkpoint's file that a save has found damaged, and has done without.

    `attempt` is the first number that this start of the job may submit. Ranks that can agree on it should, so that one
    which misses the first save still counts as of the same start.
    """

    def __init__(
        self,
        run: Run,
        *,
        rank: int = 0,
        ranks: int = 1,
        keep: int | None = None,
        max_size: int | None = None,
        attempt: int | None = None,
        on_failure: Callable[[Exception], None],
        on_commit: Callable[[int, float], None],
        on_damage: Callable[[Damaged], None] = lambda error: None,
    ) -> None:
        self.run = run
        self._folder = run.folder / names.FOLDER
        self._rank, self._ranks = rank, ranks
        self._keep, self._max_size = keep, max_size
        self._on_failure, self._on_commit = on_failure, on_commit
        self._process = os.getpid()
        self._job: _Job | None = None
        self._thread: threading.Thread | None = None
        self._attempt = attempt
        self._last: Part | None = None
        self._stock = Stock(self._folder, on_damage, in_bucket=run.mirror is not None)
        self._manifests: dict[str, Part] = {}
        self._undiscarded: int | None = None
        self._told_of_ranks = False
        self._mirror, self._peers = run.mirror, replicas.Peers()
        if self._mirror:
            from rewriter.store.bucket.peers import BucketPeers

            self._peers = BucketPeers(self._mirror)

    def submit(
        self, number: int, snapshots: list[LoopSnapshot], meta: dict[str, Any], first: Sequence[Callable[[], None]] = ()
    ) -> None:
        """Wait for the save before, then start this one. Numbers rise, and all ranks submit the same ones.

        `first` write other files that the checkpoint needs. They run in the background, before it is committed.
        """
        if os.getpid() != self._process:  # A forked child has a copy of us, but the run is its parent's.
            return
        self.wait()
        if self._attempt is None:
            self._attempt = number
        with self._reporting():
            part = Part(number, self._rank, self._ranks, self._attempt, 0.0, copy.deepcopy(meta), [])
            job = _Job(part, list(snapshots), list(first))
            # Not a daemon, so the interpreter waits for it at exit; and gone between saves, so most forks meet none.
            thread = threading.Thread(target=self._work, args=(job,), name="detrain-writer", daemon=False)
            # Once the interpreter has begun to exit, nobody would wait for a thread.
            if threading.main_thread().is_alive():
                with debug.suppress(RuntimeError):
                    self._thread, self._job = thread, job
                    thread.start()
                    return
            self._work(job)

    def wait(self, *, for_upload: bool = True) -> None:
        """Return when the last save has been committed or has failed; or, sooner, when its memory may be reused."""
        thread, job = self._thread, self._job
        if os.getpid() != self._process or thread is None or job is None or thread is threading.current_thread():
            return
        # Not `join`: interrupted by Ctrl-C, it can mark a running thread as ended, and exit would not wait for it.
        with messages.Progress("saving the checkpoint") as progress:
            while not (job.done if for_upload else job.written).wait(0.25):
                if thread.ident is None:  # Ctrl-C came before it was started.
                    job.written.set()
                    job.done.set()
                elif job.save and self._rank == 0:
                    progress(job.save.done, job.save.total)

    def finish(self) -> None:
        """Keep only the last checkpoint, unless the user has said how many to keep."""
        if os.getpid() != self._process:
            return
        self.wait()
        with self._reporting():
            if self._mirror:  # To hear of the other ranks' last parts.
                with debug.suppress(DetrainError):  # `Run.release` tries harder, and reports.
                    self._mirror.flush()
            found = survey(self._folder, self._manifests)
            kept = self._committed(found).complete[:1] if self._keep is None else self._worth_keeping(found)
            self.run.remove(found, retention.surplus(found, [*found.complete[:1], *kept], ended=True))

    def _worth_keeping(self, found: Survey) -> list[Group]:
        keep = retention.USUAL_KEEP if self._keep is None else self._keep
        return retention.worth_keeping(self._committed(found), keep, self._max_size)

    def discard_after(self, number: int) -> None:
        """Set aside what follows the checkpoint that is resumed. Each rank calls this before any of them saves."""
        self.wait()
        self._undiscarded = number
        with self._reporting():
            self._discard()

    def _discard(self) -> None:
        if self._undiscarded is not None:
            retention.set_aside(self._folder, self._undiscarded)
            self._undiscarded = None

    def _work(self, job: _Job) -> None:
        """This is the background thread: write and commit the part, upload it if there is a bucket, and prune."""
        part = job.part
        try:
            with self._reporting():
                self._write(job)
                if self._mirror:
                    job.snapshots.clear()
                    job.written.set()
                    with self._reporting():
                        self._mirror.flush()
                with self._reporting():
                    self._on_commit(part.number, time.perf_counter() - job.started)
                if self._rank == 0:
                    self._prune(survey(self._folder, self._manifests))
                if self._mirror:
                    self._mirror.shrink(survey(self._folder, self._manifests))
        finally:
            job.snapshots.clear()
            job.written.set()
            job.done.set()

    def _write(self, job: _Job) -> None:
        self.run.prepare()
        self._discard()
        for write in job.first:
            write()
        earlier = self._last.snapshots if self._last else self._inherit(job.snapshots)
        job.save = Save(self._folder, job.part, earlier, self._peers, self._stock)
        job.save.commit(job.snapshots)
        self._stock.committed(job.snapshots, job.part.snapshots)
        for snapshot, stored in zip(job.snapshots, job.part.snapshots, strict=True):
            snapshot.stored = stored
        self._last = self._manifests[names.manifest(job.part.number, job.part.rank)] = job.part

    def _committed(self, found: Survey) -> Survey:
        """Leave out the checkpoints that the bucket does not have yet."""
        return replace(found, groups=list(filter(self._mirror.has, found.groups))) if self._mirror else found

    def _inherit(self, snapshots: list[LoopSnapshot]) -> list[StoredSnapshot]:
        """Clear what killed writers left, which may be what fills the disk, and return the loaded snapshots.

        Other stored snapshots have not been checked by this process, so nothing new may build on them.
        """
        found = survey(self._folder, self._manifests)
        # The pending manifests stay until a later one is committed: `next_number` must not go down meanwhile.
        left = retention.remains(found, self._rank, self._attempt or 0)
        retention.remove(found, [entry for entry in left if entry.kind == "safetensors"])
        loaded = {snapshot.id for snapshot in snapshots}
        parts = [group.parts[self._rank] for group in reversed(found.groups) if self._rank in group.parts]
        for part in parts:  # Chunks are read back before anything builds on them.
            self._stock.remember(part.snapshots)
        self._stock.note_loaded(snapshots)
        return [stored for part in parts for stored in part.snapshots if stored.id in loaded]

    def _prune(self, found: Survey) -> None:
        # Windows refuses to delete a file that is mapped or open. It goes at a later save.
        with debug.suppress(*([PermissionError] if os.name == "nt" else [])):
            self.run.remove(found, retention.surplus(found, [*self._worth_keeping(found), *found.complete[:1]]))
        if len(retention.waiting(found)) > retention.MOST_WAITING and not self._told_of_ranks:
            self._told_of_ranks = True
            raise DetrainError(
                f"the last {retention.MOST_WAITING} checkpoints lack the part of some rank; "
                f"check that all {self._ranks} ranks can write to {location.shown(self._folder)}"
            )

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The usual cause of a failing callback is a closed or full standard error, which leaves nobody to tell.
            with debug.suppress(Exception):
                self._on_failure(error)

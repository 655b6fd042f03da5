"""A run (its folder and its record) and its committed checkpoints: finding, describing and loading them."""

from __future__ import annotations

import errno
import itertools
import os
import re
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.store import disk, location, locks, names, retention, sealed
from rewriter.store.manifests import Group, Survey, read_part, survey
from rewriter.store.names import RECORD_NAMES, RUNS
from rewriter.store.problems import Damaged, NewerFormat, Unreadable, Untrusted, read_failure
from rewriter.store.reading import MappedFiles, Progress
from rewriter.store.snapshot import LoopSnapshot, StoredSnapshot, Tensor
from rewriter.workspace import computer

if TYPE_CHECKING:
    from rewriter.store.bucket.mirror import Mirror


class Run:
    """One folder under `CKPT_DIR/runs`. The engine decides what `record` holds; change it only through `update`."""

    def __init__(self, folder: Path, record: dict[str, Any], created: float, refusal: str | None = None) -> None:
        self.folder = folder
        self.record = record
        self.created = created
        self._refusal = refusal
        self._unsaved: dict[str, Any] = {}
        self._ranks: set[int] = set()

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def mirror(self) -> Mirror | None:
        """What keeps the folder and the bucket alike, if the run is in one."""
        return location.mirror_of(self.folder)

    def check_format(self) -> None:
        """Raise `NewerFormat` for a later release's run. It is listed, so as to stop only whoever would use it."""
        if self._refusal:
            raise NewerFormat(self._refusal)

    def record_files(self) -> list[Path]:
        return [self.folder / name for name in RECORD_NAMES]

    def update(self, **fields: Any) -> None:
        """Change some fields of the record, atomically and durably. After an OSError the next call writes them."""
        self.check_format()
        mirror = self.mirror
        if mirror is None or mirror.is_open or not mirror.folder.was_synced():
            self._write(fields)
        elif self.is_live() or not mirror.hold(briefly=True):
            raise OSError(errno.EBUSY, "another process has the run")
        else:
            try:
                self._write(fields)
            finally:
                mirror.close()

    def _write(self, fields: dict[str, Any]) -> None:
        sealed.seal({"record": fields})  # What is not JSON must not get into the record and spoil every later update.
        self._unsaved.update(fields)
        try:
            self.record.update(open_run(self.folder).record)  # Another rank may have added to it.
        except DetrainError:
            debug.swallowed()
            disk.make_folder(self.folder)
        self.record.update(self._unsaved)
        data = sealed.seal({"created": self.created, "record": self.record}, indent=1)
        for path in self.record_files():
            disk.replace(path, data)
        disk.sync_folder(self.folder)
        self._unsaved.clear()

    def acquire(self, rank: int = 0, *, ticket: str | None = None) -> bool:
        """Take the rank's place in this run until `release` or the process ends. False if another process has it.

        A rank other than 0 that means to save gives the `ticket` which rank 0 got from `share`.
        """
        mirror = self.mirror
        if mirror:
            disk.make_folder(self.folder)
        if not locks.acquire(self.folder, rank):
            return False
        self._ranks.add(rank)
        if mirror is None or mirror.is_open:
            return True
        was = self.record.get("state")
        try:
            if ticket:
                mirror.join(rank, ticket)
            elif rank == 0 and mirror.hold():
                self.record.update(open_run(self.folder).record)  # Its holder may have gone on while we waited.
        except OSError as error:
            self.release()
            raise DetrainError(f"cannot write to {self.folder}: {error.strerror}; set DETRAIN_SPOOL") from None
        if rank == 0 and not (mirror.is_open and self.record.get("state") == was):
            self.release()
            return False
        return True

    def share(self, ranks: int) -> str | None:
        """Rank 0 calls this when the run is ready for the other ranks. Return their ticket for `acquire`."""
        mirror = self.mirror
        return mirror.share(ranks) if mirror else None

    def release(self) -> None:
        """In a bucket, this waits for the last upload."""
        try:
            if self._ranks and (mirror := self.mirror):
                mirror.close()
        finally:
            while self._ranks:
                locks.release(self.folder, self._ranks.pop())

    def is_live(self) -> bool:
        """Whether any process, this one included, holds any rank."""
        if (mirror := self.mirror) and mirror.is_live():
            return True
        return any(locks.is_held(self.folder, rank) for rank in locks.ranks_seen(self.folder))

    def checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints that every rank committed, newest first. Only `load` tells whether one is sound."""
        self.check_format()
        if mirror := self.mirror:
            mirror.describe()
        groups = survey(self.folder / names.FOLDER).groups
        return [Checkpoint(self, group) for group in groups if group.complete or group.problem]

    def progress(self) -> tuple[int, float]:
        """Return the step and the time of the newest checkpoint whose manifests are sound, or zeros."""
        for checkpoint in self.checkpoints():
            try:
                checkpoint.describe()
            except Unreadable:
                raise
            except Damaged:
                debug.swallowed()
                continue
            return checkpoint.meta.get("step") or 0, checkpoint.time or 0.0
        return 0, 0.0

    def remove(self, found: Survey, doomed: list[names.Entry]) -> None:
        """Delete files of checkpoints, from the bucket too."""
        if mirror := self.mirror:
            mirror.removing(doomed)
        retention.remove(found, doomed)

    def prepare(self) -> None:
        """Make ready for a save, even if the folder could not be written before or was deleted under us."""
        if mirror := self.mirror:
            mirror.check()
        if self._unsaved or not os.path.exists(self.folder / RECORD_NAMES[0]):
            self.update()
        if not all(locks.renew(self.folder, rank) for rank in tuple(self._ranks)):
            raise DetrainError(f"another process has taken over {self.folder}; stop one of the two")
        disk.make_folder(self.folder / names.FOLDER)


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
        """Return a rank's snapshots as the manifest has them, outermost first, without reading their data."""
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
        """Check every checksum, then return the rank's snapshots, outermost first, with their tensors mapped.

        The other ranks' data is checked as well, so that all ranks reach the same verdict without talking.
        A caller that shares the verdict among the ranks itself can spare that reading.
        """
        own = self.describe(rank)
        everyone = [snapshot for part in self._group.parts.values() for snapshot in part.snapshots]
        mirror = self.run.mirror
        if mirror is None:
            files = self._check(everyone if check_all_ranks else own, progress)
        elif mirror.view:
            files = self._fetch(mirror, everyone if check_all_ranks else own, progress)
        else:
            files = self._fetch_own(mirror, rank, check_all_ranks, progress)
        return _mapped(own, files)

    def load_all(self, progress: Progress | None = None) -> list[list[LoopSnapshot]]:
        """Like `load`, for every rank. From a bucket, all of the checkpoint is downloaded."""
        chains = [self.describe(rank) for rank in range(self.ranks)]
        everyone, mirror = [snapshot for chain in chains for snapshot in chain], self.run.mirror
        files = self._fetch(mirror, everyone, progress) if mirror else self._check(everyone, progress)
        return [_mapped(chain, files) for chain in chains]

    def _check(self, snapshots: list[StoredSnapshot], progress: Progress | None) -> MappedFiles:
        files = MappedFiles(self.path.parent, snapshots)
        files.check(progress)
        return files

    def _fetch(self, mirror: Mirror, snapshots: list[StoredSnapshot], progress: Progress | None) -> MappedFiles:
        paths = {self.path.parent / name for snapshot in snapshots for name in snapshot.files}
        if mirror.fetch(paths):
            with debug.suppress(Damaged):  # It may be only the spool's copy.
                return self._check(snapshots, progress)
            mirror.fetch(paths, again=True)
        return self._check(snapshots, progress)

    def _fetch_own(self, mirror: Mirror, rank: int, check_all_ranks: bool, progress: Progress | None) -> MappedFiles:
        """No rank downloads the others' data. One that finds its own damaged withdraws it, for the next start."""
        if check_all_ranks and self.ranks > 1 and not mirror.is_intact(self._group):
            raise Damaged(f"{location.shown(self.path)} lacks some of its objects")
        try:
            return self._fetch(mirror, self.describe(rank), progress)
        except Damaged as error:
            if rank and mirror.is_open and not isinstance(error, Unreadable):
                mirror.removing(entry for entry in self._group.entries if entry.rank == rank)
                mirror.flush(insist=True)
            raise


def _mapped(chain: list[StoredSnapshot], files: MappedFiles) -> list[LoopSnapshot]:
    snapshots = []
    for stored in chain:
        tensors = [Tensor(name, dtype, shape, files.view(extent)) for name, dtype, shape, extent in stored.tensors]
        objects, chunked = bytes(files.view(stored.objects)), map(files.chunked, stored.chunked)
        snapshots.append(LoopSnapshot(stored.id, stored.meta, objects, [*tensors, *chunked]))
        snapshots[-1].stored = stored
    return snapshots


def users_home(run: Run) -> Path:
    """Return the folder that holds the script's logs and models. A branch goes on in those of its source."""
    if run.mirror:  # Only its holder may write to a run in a bucket.
        return run.folder
    return run.folder.with_name(run.record.get("home") or run.folder.name)


def create_run(ckpt_dir: Path, record: dict[str, Any]) -> Run:
    """Make a new run, whose folder no other call gets. It is not locked yet."""
    home = Path(os.path.abspath(ckpt_dir), RUNS)
    disk.make_folder(home)
    for count in itertools.count(1):
        # Machines with one name may start in one second, and only a shared folder would tell them so.
        suffix = None if location.spool_at(home.parent) else f"-{count}" if count > 1 else ""
        run = plan_run(ckpt_dir, record, suffix=suffix)
        try:
            run.folder.mkdir(disk.FOLDER_MODE)
        except FileExistsError:
            debug.swallowed()
            continue
        break
    debug.log(f"made the run {run.folder}")
    run.update()
    disk.sync_folder(home)
    return run


def plan_run(ckpt_dir: Path, record: dict[str, Any], *, suffix: str | None = None) -> Run:
    """Return a run that is not on disk yet, for when `create_run` failed. Each save tries to create it."""
    now = time.time()
    host = re.sub(r"[^A-Za-z0-9_-]", "_", computer.host().partition(".")[0])[:40] or "host"
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(now))}-{host}"
    name += f"-{disk.token()}" if suffix is None else suffix
    return Run(Path(os.path.abspath(ckpt_dir), RUNS, name), dict(record), now)


def open_run(folder: Path) -> Run:
    folder = Path(os.path.abspath(folder))
    problem: Exception | None = None
    for name in RECORD_NAMES:
        try:
            data = (folder / name).read_bytes()
            body = sealed.unseal(data, folder / name)
            return Run(folder, body["record"], body["created"])
        except NewerFormat as error:
            record = sealed.loose(data).get("record")
            return Run(folder, record if isinstance(record, dict) else {}, folder.stat().st_mtime, str(error))
        except (FileNotFoundError, NotADirectoryError):
            debug.swallowed()
            continue
        except (Damaged, KeyError, IsADirectoryError, PermissionError) as error:  # The last is another user's run.
            problem = problem or error
        except OSError as error:
            problem = read_failure(folder / name, error)
    if isinstance(problem, Unreadable):
        raise problem
    if problem or names.scan(folder / names.FOLDER):
        raise Damaged(f"the record of the run in {folder} is unusable ({problem or 'run.json is missing'})")
    raise DetrainError(f"{folder} is not a run's folder; `detrain-rewrite checkpoints list` shows the runs")


def list_runs(ckpt_dir: Path, on_damaged: Callable[[Damaged], None] | None = None) -> list[Run]:
    """Return the runs, newest first. One whose record is lost in both copies goes to `on_damaged` instead."""
    home = Path(ckpt_dir, RUNS)
    try:
        found = sorted(os.listdir(home))
    except (FileNotFoundError, NotADirectoryError):
        debug.swallowed()
        return []
    runs = []
    for name in found:
        try:
            runs.append(open_run(home / name))
        except Damaged as error:
            debug.swallowed()
            # Users have folders named `runs` too, and may well have a `run.json` in them.
            if on_damaged and names.RUN.fullmatch(name):
                on_damaged(error)
        except DetrainError:
            debug.swallowed()
            continue
    return sorted(runs, key=lambda run: (run.created, run.folder.name), reverse=True)


def open_checkpoint(path: Path) -> Checkpoint:
    """Open the checkpoint that one of its manifests names, or the newest one of a run's folder."""
    path = Path(os.path.abspath(os.path.expanduser(path)))
    entry = names.parse(path.name)
    hint = "`detrain-rewrite checkpoints list` shows what there is"
    if not path.exists():
        raise DetrainError(f"there is no checkpoint at {location.shown(path)}; {hint}")
    if entry and entry.kind == "json":
        found = [each for each in open_run(path.parent.parent).checkpoints() if each.number == entry.number]
        lack = f"{path} is not a whole checkpoint, since not every rank wrote its part"
    elif path.is_dir():
        inside = path.name == names.FOLDER and not (path / RECORD_NAMES[0]).exists()
        found = open_run(path.parent if inside else path).checkpoints()
        lack = f"the run in {path} has no checkpoint"
    else:
        found, lack = [], f"{path} is neither a checkpoint's manifest nor a run's folder"
    if not found:
        raise DetrainError(f"{lack}; {hint}")
    return found[0]


def next_number(run: Run) -> int:
    """Return a number above that of every file in the run, so that no leftover can join a new checkpoint.

    All ranks get the same answer, provided that each asks before any of them saves.
    """
    return 1 + max((entry.number for entry in names.scan(run.folder / names.FOLDER)), default=0)

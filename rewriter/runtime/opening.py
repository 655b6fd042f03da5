"""Choose the run at the start of the process, and keep its record."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewriter import store
from rewriter.errors import DetrainError
from rewriter.runtime import messages
from rewriter.runtime.identity import Identity, recorded
from rewriter.runtime.outputs import others
from rewriter.runtime.ranks.parts import others_have_left, usable_links
from rewriter.runtime.relaunch import Launch
from rewriter.store import Checkpoint, Link, Run
from rewriter.workspace.project import checkpoint_folder, prepare_checkpoint_folder

if TYPE_CHECKING:
    from rewriter.runtime.process import Process

_PASSED_OVER = "_DETRAIN_PASSED_OVER"
_JOBS = {"SLURM_JOB_ID": "SLURM_RESTART_COUNT", "TORCHELASTIC_RUN_ID": "TORCHELASTIC_RESTART_COUNT"}
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Opening:
    run: Run

    def __init__(self, process: Process, launch: Launch) -> None:
        self.process, self.launch = process, launch
        self.identity = Identity(process, launch)
        self.folder = checkpoint_folder(process.root)
        self.checkpoint: Checkpoint | None = None
        self.links: list[Link] = []
        self.forced = False
        asked = process.settings.seed
        self.seed = int.from_bytes(os.urandom(4), "little") if asked == "random" else asked
        self._passed_over = os.environ.pop(_PASSED_OVER, "").split()
        self._others = False
        self._recorded: dict[str, Any] = {}
        self._recorded_later: dict[str, Any] = {}

    def open(self) -> None:
        """Pick an unfinished run of this very command and load its checkpoint, or else make a new run."""
        note = None if self.process.rank else self._choose()
        if self.process.team:
            self.process.team.share(self)
        self._apply_threads()
        self._announce(note)

    def can_relaunch(self) -> bool:
        return self.launch.is_ours and self.process.ranks == 1

    def _is_ours(self, run: Run) -> bool:
        return all(run.record.get(key) == self.identity.given.get(key) for key in ("script", "launched_by"))

    def _choose(self) -> str | None:
        resume = self.process.settings.resume
        runs = store.list_runs(self.folder, lambda error: self.process.warn("damaged", str(error)))
        ours = filter(self._is_ours, runs)
        unfinished = [run for run in ours if run.record.get("state") == "unfinished"]
        note = None
        if resume not in ("auto", "never", "force"):
            self._open_path(os.path.abspath(os.path.expanduser(resume)), unfinished)
        elif resume != "never":
            note = self._pick(
                [run for run in unfinished if run.folder.name not in self._passed_over], resume == "force"
            )
        if not hasattr(self, "run"):
            self._create()
        return note

    def _pick(self, runs: list[Run], force: bool) -> str | None:
        """Take the best of these runs. Return why an unfinished one was not taken."""
        identity = self.identity
        same = [run for run in runs if identity.other_command(run.record) is None]
        changes = {run: identity.change(run.record) for run in same}
        if force:
            fitting = [run for run in same if identity.has_same_ranks(run.record) and "identity" in run.record]
        else:
            fitting = self._best_first([run for run in same if not changes[run]])
        note = None
        for run in fitting:
            if not self._acquire(run):
                note = f"another process is running the same command in {_short(run.folder)}"
            elif self._take(run, run.checkpoints(), trusted=False):
                self.forced = force and self.checkpoint is not None
                self._others = run is not fitting[-1]
                return note
            else:
                note = f"no checkpoint of {_short(run.folder)} is usable; its files are kept"
        for run in (*same, *runs):
            if note is None and "identity" in run.record and not run.is_live():
                change = changes.get(run) or identity.other_command(run.record)
                note = change and self._tell_of(run, change, same_command=run in same)
        return note

    def _best_first(self, runs: list[Run]) -> list[Run]:
        if len(runs) > 1:  # The key reads all of a run's inputs, as set-up is about to do.
            runs = sorted(runs, key=lambda run: not self.identity.has_same_files(run.record))
        return [run for run in runs if "identity" in run.record] + list(filter(self._may_start_again, runs))

    def _may_start_again(self, run: Run) -> bool:
        """A run that never saved is taken over for the sake of its files. A branch's are those of its source."""
        if "identity" in run.record or "resumed_from" in run.record:
            return False
        return "begun" not in run.record or self.identity.began_alike(run.record, self._written_by(run))

    def _written_by(self, run: Run) -> set[str]:
        return others.written_by(run.folder, self.process.root)

    def _acquire(self, run: Run) -> bool:
        run.check_format()
        try:
            return run.acquire(self.process.rank) and others_have_left(run)
        except OSError:
            return True  # A read-only run can be resumed; the failure to save is reported when it comes.

    def _take(self, run: Run, checkpoints: list[Checkpoint], trusted: bool) -> bool:
        """Go on with the run, from the newest checkpoint that is sound. False if it has some and none is."""
        rejected = run.record.get("rejected", [])
        for checkpoint in checkpoints:
            try:
                if not trusted:
                    checkpoint.check_trust()
                with messages.Progress("checking the checkpoint") as progress:
                    links = checkpoint.load(self.process.rank, progress=progress)
            except store.Damaged as error:
                self.process.warn("damaged", f"{error}; trying the checkpoint before")
                continue
            usable = usable_links(checkpoint, rejected)
            if usable:
                self.checkpoint, self.links = checkpoint, links[:usable]
                break
        if checkpoints and self.checkpoint is None:
            with contextlib.suppress(OSError):
                run.update(state="unusable")
            run.release()
            return False
        self.run, self.seed = run, run.record["seed"]
        self.process.remembered.update(run.record.get("remembered", {}))
        return True

    def _open_path(self, path: str, unfinished: list[Run]) -> None:
        """Resume from a named checkpoint. A job that is restarted with the same setting goes on from its newest."""
        self.forced = True
        earlier = [run for run in unfinished if run.record.get("resumed_from") == path and self._is_as_started(run)]
        for run in earlier:
            if run.checkpoints() and self._acquire(run) and self._take(run, run.checkpoints(), trusted=False):
                return
        checkpoint = store.open_checkpoint(Path(path))
        source = checkpoint.run
        if source.record.get("launched_by") not in (None, self.identity.given.get("launched_by")):
            self.forced = False  # It is for ranks that this script starts through multiprocessing.
            return
        if not self.identity.has_same_ranks(source.record):
            raise DetrainError(f"{path} has {checkpoint.ranks} ranks, not {self.process.ranks}; start as many")
        if not self._take(source, source.checkpoints() if os.path.isdir(path) else [checkpoint], trusted=True):
            raise DetrainError(f"{path} cannot be used; name another checkpoint")
        assert self.checkpoint
        # Only the same experiment goes on in place. Any other must not cost the source the checkpoints that it has.
        local = source.folder.parent.parent == self.folder
        newest = source.checkpoints()[0].number == self.checkpoint.number
        same = source.record.get("state") != "finished" and self._is_as_started(source)
        if local and newest and same and self._acquire(source):
            self._recorded_later = {"resumed_from": path}
        elif unsaved := next((run for run in earlier if not run.checkpoints() and self._acquire(run)), None):
            self.run = unsaved  # Its journal knows what it has done to the files.
        else:
            self._create(resumed_from=path, home=store.users_home(source).name if local else None)

    def _is_as_started(self, run: Run) -> bool:
        return not (self.identity.other_command(run.record) or self.identity.changed_variable(run.record))

    def _create(self, **origin: str | None) -> None:
        job = {name: os.environ[name] for name in _JOBS if name in os.environ}
        record = {**self.identity.given, "seed": self.seed, "state": "unfinished", "job": job, **origin}
        try:
            prepare_checkpoint_folder(self.folder)
            self.run = store.create_run(self.folder, record)
            while not self.run.acquire(self.process.rank):
                self.run = store.create_run(self.folder, record)
        except OSError as error:
            self.process.warn(
                "save-failed", f"cannot write to {self.folder}: {error.strerror}; set CKPT_DIR to another folder"
            )
            self.run = store.plan_run(self.folder, record)

    def _apply_threads(self) -> None:
        """The number of compute threads changes the bits, and defaults to the cores at hand."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        default = os.environ.get(_THREADS[0], str(cores))
        for name, now in {name: os.environ.get(name, default) for name in _THREADS}.items():
            if (first := self.process.remember(name, now)) != now:
                os.environ[name] = first

    def _announce(self, note: str | None) -> None:
        if self.process.rank == 0:
            opening = f"resuming from step {self.links[-1].meta['step']}" if self.links else "new run"
            messages.say(f"{opening}, seed {self.seed}, saving to {_short(self.run.folder)}")
            if note:
                messages.say(note)

    def _tell_of(self, run: Run, change: str, same_command: bool) -> str:
        """Say what changed and how to go on with the old run. A restart of the same job must not start over unseen."""
        remedy = f"DETRAIN_RESUME={_short(run.folder)}"  # `force` would pick the new run, once that has saved.
        if "number of ranks" in change or not self.identity.has_same_ranks(run.record):
            remedy = f"{run.record.get('ranks')} ranks"
        for job, restarts in _JOBS.items():
            same_job = run.record.get("job", {}).get(job) in (None, os.environ.get(job))
            if same_command and same_job and os.environ.get(restarts, "0") not in ("", "0"):
                raise messages.stop(
                    f"this job was restarted, but {change}; go on with {remedy}, or start over by DETRAIN_RESUME=never"
                )
        return f"{change}, so this is a new run; the old one is kept, and goes on with {remedy}"

    def end_set_up(self) -> str | None:
        """Return a change that shows only now that set-up has run."""
        self.identity.end_set_up()
        if self.checkpoint and self.checkpoint.ranks != self.process.ranks:
            return f"the number of ranks changed from {self.checkpoint.ranks} to {self.process.ranks}"
        if not self.checkpoint or self.forced:
            return None
        return self.identity.inputs.change(recorded(self.run.record), lambda: self._written_by(self.run))

    def abandon(self, reason: str) -> None:
        old = self.run
        if self.forced:
            raise messages.stop(f"the checkpoint cannot be forced on this script: {reason}")
        note = self._tell_of(old, reason, same_command=True)
        if self.process.rank == 0:
            messages.say(note)
        again = [observer.abandoned() for observer in self.process.observers]
        old.release()
        if (any(again) or self._others) and self.can_relaunch():
            self.launch.again(**{_PASSED_OVER: " ".join([*self._passed_over, old.folder.name])})
        self.checkpoint = None
        if self.process.rank == 0:
            self._create()
        if self.process.team:
            self.process.team.share(self)
        self._announce(None)
        for observer in self.process.observers:
            observer.opened(self.run, None)

    def record_beginning(self) -> None:
        """Called as the script writes files, so that another experiment does not take them for its own."""
        if "identity" not in self.run.record and not self.forced:
            self._record({"begun": self.identity.details(recorded(self.run.record))})

    def record_identity(self) -> None:
        """Called before each checkpoint; writes only when the script has loaded more of its modules."""
        before = recorded(self.run.record) if self.checkpoint and not self.forced else {}
        fields: dict[str, Any] = {
            "identity": self.identity.details(before),
            "begun": None,
            "remembered": dict(self.process.remembered),
            "state": "unfinished",
        }
        self._record(fields | {**self.identity.given, **self._recorded_later} if self.forced else fields)

    def _record(self, fields: dict[str, Any]) -> None:
        if fields != self._recorded and self.process.rank == 0:
            with contextlib.suppress(OSError):  # The writer tries again, and reports it.
                self.run.update(**fields)
            self._recorded = fields

    def reject(self, link: Link) -> None:
        source = self.checkpoint.run if self.checkpoint else self.run
        try:
            source.update(rejected=[*source.record.get("rejected", []), link.id])
        except OSError as error:
            raise messages.stop(
                f"cannot write to {source.folder}: {error.strerror}; set DETRAIN_RESUME=never"
            ) from None

    def finish(self) -> None:
        if self.process.rank == 0:
            self.run.update(state="finished")


def _short(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return str(path.relative_to(Path.cwd()))
    return str(path)

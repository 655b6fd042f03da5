"""Choose the run at the start of the process, and keep its record."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from rewriter import debug, messages, store
from rewriter.engine import chain, rank_change, restarts
from rewriter.engine.passing_over import PassedOver
from rewriter.errors import DetrainError
from rewriter.identity.change import Change
from rewriter.identity.run import Identity, recorded
from rewriter.outputs import start as files
from rewriter.process import Process
from rewriter.script.relaunch import Launch
from rewriter.store import Checkpoint, LoopSnapshot, Run, location, names, retention
from rewriter.workspace.computer import usable_cores
from rewriter.workspace.project import prepare_checkpoint_folder

if TYPE_CHECKING:
    from rewriter.distributed.coordinator import Coordinator

_PASSED_OVER = "_DETRAIN_PASSED_OVER"
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class RunSelector:
    """Rank 0 compares this start with the unfinished runs, and takes the one that it continues, or makes a new one."""

    run: Run
    """Not set until `choose` has found or made it, or `share` has brought it from rank 0."""

    def __init__(self, process: Process, launch: Launch, coordinator: Coordinator | None) -> None:
        self.process, self.launch = process, launch
        self.coordinator = coordinator
        """The other ranks that share the run, if there are any."""
        self.identity = Identity(process, launch)
        self.folder = location.open_home(process.root, process.settings)
        self.checkpoint: Checkpoint | None = None
        self.snapshots: list[LoopSnapshot] = []
        """The usable part of this rank's chain in the checkpoint, until the `Resumer` takes it over."""
        self.reshards = False
        """The checkpoint has another number of ranks. Then `old_chains` has all of theirs, for the `Resharder`."""
        self.old_chains: list[list[LoopSnapshot]] = []
        self.forced = False
        self.saves = True
        """False for a script that has no wrapped loop."""
        self.seed = new_seed(process)
        self._passed_over = os.environ.pop(_PASSED_OVER, "").split()
        """The runs that this process tried, and left, before it started itself again."""
        self._has_other_candidates = False
        self._needs_held = False
        """Whether a locked run that is being waited for is this job's own, so that no other will do."""
        self._waits = True
        """False once the wait for a locked run has been given up."""
        self._recorded: dict[str, Any] = {}
        self._recorded_later: dict[str, Any] = {}
        """Fields that go into the run's record only with its next checkpoint."""
        process.on_close(self._release)

    def _release(self) -> None:
        if hasattr(self, "run"):
            self.run.release()

    def can_relaunch(self) -> bool:
        return self.launch.is_ours and self.process.ranks == 1

    def _is_ours(self, run: Run) -> bool:
        return all(run.record.get(key) == self.identity.given.get(key) for key in ("script", "launched_by"))

    def choose(self) -> PassedOver | None:
        """Take a run and load its checkpoint, or else make a new run. Return why an unfinished one was not taken."""
        try:
            note = restarts.patiently(self._find, self.process.settings.wait)
        except restarts.GaveUp as error:
            if not isinstance(error.__cause__, restarts.Held) or self._needs_held:
                raise
            debug.swallowed()
            self._waits = False  # Its holder is alive after all.
            note = restarts.patiently(self._find, self.process.settings.wait)
        if not hasattr(self, "run"):
            self._create()
            if self._passed_over:
                self.note_misfit()
        elif any(self.run.record.get(key) != value for key, value in restarts.this_job().items()):
            with debug.suppress(OSError):
                self.run.update(**restarts.this_job())
        return note

    def _find(self) -> PassedOver | None:
        """Take the run that `DETRAIN_RESUME` asks for, if there is one. After an error this is simply called again."""
        resume = self.process.settings.resume
        vars(self).pop("run", None)
        self.checkpoint, self.snapshots, self.forced, self.reshards = None, [], False, False
        debug.log(f"looking for a run in {self.folder}, with DETRAIN_RESUME={resume}")
        if resume == "never":
            return None
        location.refresh(self.folder)
        ours = list(filter(self._is_ours, store.list_runs(self.folder, self._on_damage)))
        unfinished = [run for run in ours if run.record.get("state") == "unfinished"]
        if resume in ("auto", "force"):
            runs = [run for run in unfinished if run.folder.name not in self._passed_over]
            return self._pick(runs, force=resume == "force")
        if resume != "last":
            self._open_path(location.locate(resume, self.process.root, self.process.settings), unfinished)
        elif saved := {
            run: time for run in ours if run.record.get("state") != "unusable" and (time := run.progress()[1])
        }:
            self._open_path(max(saved, key=saved.__getitem__).folder, unfinished, named=False)
        else:
            return self._pick(unfinished, force=False)
        return None

    def _on_damage(self, error: store.Damaged) -> None:
        if isinstance(error, store.Unreadable):
            raise error
        self.process.warn("damaged", str(error))

    def _pick(self, runs: list[Run], force: bool) -> PassedOver | None:
        """Take the best of these runs. Return why an unfinished one was not taken."""
        identity = self.identity
        same = [run for run in runs if identity.other_command(run.record) is None]
        changes = {run: identity.change(run.record) or self._changed_file(run) for run in same}
        if force:
            saved = [run for run in same if "identity" in run.record]
            fitting = [run for run in saved if identity.has_same_ranks(run.record) or rank_change.is_possible(run)]
            fitting.sort(key=Run.progress, reverse=True)
        else:
            fitting = self._best_first([run for run in same if not changes[run]])
            movable = list(filter(self._differs_only_in_ranks, same))
            fitting[:0] = rank_change.unasked(movable, fitting, same, self.process.ranks)
        for run in runs if debug.enabled else ():
            verdict = changes.get(run) or identity.other_command(run.record) or "nothing that we compare has changed"
            debug.log(f"{run.folder.name} is {'a' if run in fitting else 'no'} candidate: {verdict}")
        note, held = None, []
        for run in fitting:
            if not self._acquire(run):
                held.append(run)
                note = PassedOver(run, f"another process is running the same command in {_short(run.folder)}")
            elif self._take(run, run.checkpoints(), trusted=False):
                self.forced = force and self.checkpoint is not None
                self._has_other_candidates = run is not fitting[-1]
                self._branch_if_resharding(runs)
                break
            else:
                note = PassedOver(run, f"no checkpoint of {_short(run.folder)} is usable; its files are kept")
        if self.checkpoint:
            return note or rank_change.further_branch(self.run, same)
        changed = [run for run in same if changes[run] and "identity" in run.record]
        if not (hasattr(self, "run") and restarts.is_own(self.run.record)):  # Else this job has yet to save.
            for run in held:
                self._wait_for(run)
            for run in changed:
                self._refuse_restart(run, changes[run] or "")
        changed = sorted(filter(_has_our_format, changed), key=Run.progress, reverse=True)
        for checkpoint in changed[0].checkpoints()[:1] if changed else ():
            checkpoint.check_readable()  # While reads fail, what looks like a change may be one more failure.
        others = [run for run in runs if run not in same and "identity" in run.record]
        for run in (*changed, *others):
            if note is None and not run.is_live():
                note = PassedOver(run, str(changes.get(run) or identity.other_command(run.record)), self._remedy(run))
        return note

    def _differs_only_in_ranks(self, run: Run) -> bool:
        if "identity" not in run.record or self.identity.has_same_ranks(run.record):
            return False
        return not (self.identity.change(run.record, but_ranks=True) or self._changed_file(run))

    def _branch_if_resharding(self, runs: list[Run], path: str | None = None) -> None:
        """Leave the run that was taken as it is, for its own number of ranks, and go on in a new one."""
        if not (self.checkpoint and self.reshards):
            return
        source, origin = self.run, rank_change.origin(self.checkpoint)
        source.release()
        for run in rank_change.unsaved_branches(source, runs, self.process.ranks):
            if run.record["resharded"] == origin and self._acquire(run):
                self.run = run  # Its journal knows what it has done to the files.
                return
        home = store.users_home(source).name if source.folder.parent.parent == self.folder else None
        self._create(resumed_from=path or location.shown(source.folder), home=home, resharded=origin)

    def _best_first(self, runs: list[Run]) -> list[Run]:
        if len(runs) > 1:  # The key reads all of a run's inputs, as set-up is about to do.
            runs = sorted(runs, key=lambda run: not self.identity.has_same_files(run.record))
        return [run for run in runs if "identity" in run.record] + list(filter(self._may_start_again, runs))

    def _may_start_again(self, run: Run) -> bool:
        """A run that never saved is taken over for the sake of its files. A branch's are those of its source."""
        if "identity" in run.record or "resumed_from" in run.record:
            return False
        history = files.History(run, self.process.root)
        written = list(filter(history.is_written, recorded(run.record).get("files", {})))
        is_alike = "begun" not in run.record or self.identity.began_alike(run.record, written)
        return is_alike and not history.is_overtaken()

    def _changed_file(self, run: Run) -> str | None:
        """Check what the run's set-up read, since another use of the script must not see its files rolled back."""
        before = recorded(run.record)
        is_here = before.get("folder") == self.process.project.relative(self.launch.folder)
        if not (self.process.settings.outputs and is_here):
            return None
        history = files.History(run, self.process.root)
        return self.identity.inputs.change_on_disk(before, history.is_restorable, history.is_written)

    def _acquire(self, run: Run) -> bool:
        """Take the run's lock. Raises `Held` where the holder is this job's own earlier start."""
        run.check_format()
        try:
            taken = run.acquire(self.process.rank) and restarts.others_have_left(run)
        except OSError:
            debug.swallowed()
            return True  # A read-only run can be resumed; the failure to save is reported when it comes.
        if not taken and restarts.is_own(run.record):
            self._wait_for(run)
        return taken

    def _wait_for(self, run: Run) -> None:
        """Raise `Held` if the process that has locked the run may be dead."""
        if "identity" in run.record and self._waits and (restarts.is_restart() or restarts.ran_elsewhere(run.record)):
            self._needs_held = restarts.may_be_restart()
            raise restarts.Held(f"{_short(run.folder)} is still locked by a process that ran it")

    def _take(self, run: Run, checkpoints: list[Checkpoint], trusted: bool) -> bool:
        """Go on with the run, from the newest checkpoint that is sound. False if it has some and none is."""
        rejected, reshards = run.record.get("rejected", []), not self.identity.has_same_ranks(run.record)
        for checkpoint in checkpoints:
            try:
                if not (trusted or self.process.settings.trust):
                    checkpoint.check_trust()
                with messages.Progress("checking the checkpoint") as progress:
                    snapshots = self._own_chain(checkpoint, reshards, progress=progress)
            except store.Unreadable:
                raise
            except store.Damaged as error:
                self.process.warn("damaged", f"{error}; trying the checkpoint before")
                continue
            usable = chain.usable_length(checkpoint, rejected)
            debug.log(f"{usable} of the {len(snapshots)} snapshots in {checkpoint.path.name} are usable")
            if usable:
                self.checkpoint, self.snapshots = checkpoint, snapshots[:usable]
                break
        if checkpoints and self.checkpoint is None:
            with debug.suppress(OSError):
                run.update(state="unusable")
            run.release()
            return False
        self.run, self.seed = run, run.record["seed"]
        debug.log(f"taking {run.folder.name}, with {self.checkpoint.path.name if self.checkpoint else 'no checkpoint'}")
        self.reshards = reshards and self.checkpoint is not None
        self.process.remembered.update({} if reshards else run.record.get("remembered", {}))
        return True

    def _own_chain(self, checkpoint: Checkpoint, reshards: bool, **options: Any) -> list[LoopSnapshot]:
        """Return the chain that this rank is to restore."""
        if not reshards:
            return checkpoint.load(self.process.rank, **options)
        if not rank_change.has_notes(checkpoint):
            path = location.shown(checkpoint.path)
            raise DetrainError(f"{path} has {checkpoint.ranks} ranks, not {self.process.ranks}; start as many")
        self.old_chains = checkpoint.load_all(options.get("progress"))
        return self.old_chains[rank_change.donor(self.process.rank, checkpoint.ranks)]

    def _open_path(self, local_path: Path, unfinished: list[Run], named: bool = True) -> None:
        """Resume from this checkpoint or run. A job that is restarted with the same path goes on from its newest."""
        self.forced, path = True, location.shown(local_path)
        earlier = [run for run in unfinished if run.record.get("resumed_from") == path and self._is_as_started(run)]
        for run in earlier if named else ():
            if run.checkpoints() and not self._acquire(run):
                self._wait_for(run)
            elif run.checkpoints() and self._take(run, run.checkpoints(), trusted=False):
                self._branch_if_resharding(unfinished, path)
                return
        checkpoint = store.open_checkpoint(local_path)
        source = checkpoint.run
        if source.record.get("launched_by") not in (None, self.identity.given.get("launched_by")):
            self.forced = False  # It is for ranks that this script starts through multiprocessing.
            return
        if not self._take(source, source.checkpoints() if local_path.is_dir() else [checkpoint], trusted=named):
            raise DetrainError(f"{path} cannot be used; name another checkpoint")
        assert self.checkpoint
        if self.reshards:
            self._branch_if_resharding(unfinished, path)
            return
        # Only the same experiment goes on in place. Any other must not cost the source the checkpoints that it has.
        local = source.folder.parent.parent == self.folder
        newest = source.checkpoints()[0].number == self.checkpoint.number
        same = source.record.get("state") != "finished" and self._is_as_started(source)
        if local and newest and same and self._acquire(source):
            self._recorded_later = {"resumed_from": path} if named else {}
        elif unsaved := next((run for run in earlier if not run.checkpoints() and self._acquire(run)), None):
            self.run = unsaved  # Its journal knows what it has done to the files.
        else:
            self._create(resumed_from=path, home=store.users_home(source).name if local else None)

    def _is_as_started(self, run: Run) -> bool:
        """Tell whether the run was started with this command and these variables. Its code may differ."""
        return not (self.identity.other_command(run.record) or self.identity.changed_variable(run.record))

    def _create(self, **origin: object) -> None:
        record = {**self.identity.given, "seed": self.seed, "state": "unfinished", **restarts.this_job(), **origin}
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

    def share(self) -> None:
        """Rank 0 has chosen the run and the checkpoint; the others take the same."""
        if self.coordinator:
            own = None if self.process.rank else self._describe_choice()
            choice = self.coordinator.exchange(own, "choosing the run", patient=True)[0]
            self.coordinator.count_from(choice["number"])
            if self.process.rank:
                self._adopt(choice)

    def _describe_choice(self) -> dict[str, Any]:
        run, checkpoint = self.run, self.checkpoint
        if checkpoint and checkpoint.run.folder == run.folder:
            with debug.suppress(OSError):  # Here, since no rank can be writing yet.
                retention.set_aside(run.folder / names.FOLDER, checkpoint.number)
        path = checkpoint and location.shown(checkpoint.path)
        return {
            "ticket": run.share(self.process.ranks),
            "run": [run.folder.name, run.record, run.created],
            "checkpoint": path and (path if "://" in path else os.path.relpath(path, self.folder)),
            "rejected": checkpoint and checkpoint.run.record.get("rejected", []),
            "number": store.next_number(run),
            "seed": self.seed,
            "forced": self.forced,
            "reshards": self.reshards,
        }

    def _adopt(self, choice: dict[str, Any]) -> None:
        rank, (name, record, created) = self.process.rank, choice["run"]
        self.run = Run(self.folder / names.RUNS / name, record, created)
        self.seed, self.forced, self.checkpoint = choice["seed"], choice["forced"], None
        self.reshards = choice["reshards"]
        if not self.run.acquire(rank, ticket=choice["ticket"]):
            raise DetrainError(f"another process is rank {rank} of {self.run.folder}; stop it, and start again")

        def load() -> tuple[Checkpoint, list[LoopSnapshot]]:
            path = choice["checkpoint"] if "://" in choice["checkpoint"] else str(self.folder / choice["checkpoint"])
            found = store.open_checkpoint(location.locate(path, self.process.root, self.process.settings))
            return found, self._own_chain(found, self.reshards, check_all_ranks=False)  # Rank 0 has checked them all.

        if choice["checkpoint"]:
            self.checkpoint, snapshots = restarts.patiently(load, self.process.settings.wait)
            self.snapshots = snapshots[: chain.usable_length(self.checkpoint, choice["rejected"])]
            self.process.remembered.update({} if self.reshards else self.checkpoint.run.record.get("remembered", {}))

    def apply_threads(self) -> None:
        """The number of compute threads changes the bits, and defaults to the cores at hand."""
        default = os.environ.get(_THREADS[0], str(usable_cores()))
        for name, now in {name: os.environ.get(name, default) for name in _THREADS}.items():
            if (first := self.process.remember(name, now)) != now:
                self.process.patcher.setitem(os.environ, name, first)

    def announce(self, note: PassedOver | None) -> None:
        if self.process.rank == 0:
            start = f"resuming from step {self.snapshots[-1].meta['step']}" if self.snapshots else "new run"
            where = f"saving to {_short(self.run.folder)}" if self.saves else "saving nothing"
            messages.say(f"{start}, seed {self.seed}, {where}")
            if note and self.snapshots:
                messages.say(note.reason)
            elif note:
                note.tell()
            if self.checkpoint and not self.forced and (edited := self.identity.edited(self.run.record)):
                messages.say(f"the edits to {messages.some(edited, 3)} cannot have changed the steps so far")

    def _remedy(self, run: Run, change: str = "") -> str:
        """Return what the user must give for the run to go on in spite of the change."""
        if (isinstance(change, Change) and change.cause == "ranks") or not self.identity.has_same_ranks(run.record):
            can_change = _has_our_format(run) and rank_change.is_possible(run)
            return f"{run.record.get('ranks')} ranks" + f", or with DETRAIN_RESUME={_short(run.folder)}" * can_change
        remedy = f"DETRAIN_RESUME={_short(run.folder)}"  # `force` would pick the new run, once that is further.
        if variable := self.identity.rotated_secret(run.record):
            remedy += f" (or, if {variable} is a credential, with DETRAIN_IGNORE={variable})"
        return remedy

    def _refuse_restart(self, run: Run, change: str) -> None:
        """A restart of the same job must not start over unseen."""
        if restarts.is_restart(run.record):
            remedy = self._remedy(run, change)
            raise messages.stop(
                f"this job was restarted, but {change}; go on with {remedy}, or start over by DETRAIN_RESUME=never"
            )

    def end_set_up(self) -> str | None:
        """Return a change that shows only now that set-up has run."""
        self.identity.end_set_up()
        if self.checkpoint and self.checkpoint.ranks != self.process.ranks and not self.reshards:
            return other_ranks(self.checkpoint.ranks, self.process.ranks)
        if not self.checkpoint or self.forced:
            return None
        is_written = files.History(self.run, self.process.root).is_written
        return self.identity.inputs.change(recorded(self.checkpoint.run.record), is_written)

    def has_changed(self) -> bool:
        """Tell whether the checkpoint was made with other code, arguments or inputs."""
        if self.checkpoint is None:
            return False
        identity, record = self.identity, self.checkpoint.run.record
        change = identity.other_command(record) or identity.change(record, but_ranks=self.reshards)
        return bool(change or not identity.has_same_files(record))

    def abandon(self, reason: str) -> None:
        """Leave the chosen run as it is, before any of it has been restored, and go on with another."""
        old = self.run
        if self.forced:
            raise messages.stop(f"the checkpoint cannot be forced on this script: {reason}")
        self._refuse_restart(old, reason)
        if self.process.rank == 0:
            PassedOver(old, reason, self._remedy(old, reason)).tell()
        again = [observer.abandoned() for observer in self.process.observers]
        old.release()
        if (any(again) or self._has_other_candidates) and self.can_relaunch():
            self.pass_over()
        self.checkpoint = None
        if self.process.rank == 0:
            self._create()
        self.share()
        self.announce(None)
        for observer in self.process.observers:
            observer.opened(self.run, None)

    def note_misfit(self) -> None:
        """A checkpoint did not fit what set-up made. That may happen again, so from now on this run stores more."""
        if self.process.rank == 0:
            with debug.suppress(OSError):
                self.run.update(misfit=True)

    def pass_over(self) -> NoReturn:
        """Start the process again, and have it leave this run alone."""
        self.launch.again(**{_PASSED_OVER: " ".join([*self._passed_over, self.run.folder.name])})

    def record_beginning(self) -> None:
        """Called as the script writes files, so that another experiment does not take them for its own."""
        if "identity" not in self.run.record and not self.forced:
            self._record({"begun": self.identity.details(recorded(self.run.record))})

    def record_identity(self) -> None:
        """Called before each checkpoint; writes only when more of the script's code has run."""
        if self.process.rank:
            return
        resumed = recorded(self.checkpoint.run.record) if self.checkpoint else None
        fields: dict[str, Any] = {
            "identity": self.identity.at_checkpoint(resumed, self.forced),
            "begun": None,
            "remembered": dict(self.process.remembered),
            "state": "unfinished",
            **self.identity.command,
        }
        self._record(fields | {**self.identity.given, **self._recorded_later} if self.forced else fields)
        self.process.source_cache.write()

    def _record(self, fields: dict[str, Any]) -> None:
        if fields != self._recorded and self.process.rank == 0:
            with debug.suppress(OSError):  # The writer tries again, and reports it.
                self.run.update(**fields)
            self._recorded = fields

    def reject(self, snapshot: LoopSnapshot) -> None:
        """Record that no resume may use this snapshot, or any that follows it."""
        holders = {self.run.folder: self.run}
        if self.checkpoint and any(each.id == snapshot.id for each in self.checkpoint.describe(self.process.rank)):
            holders[self.checkpoint.run.folder] = self.checkpoint.run  # For a branch, this is another run.
        for folder, run in holders.items():
            try:
                run.update(rejected=[*run.record.get("rejected", []), snapshot.id])
            except OSError as error:
                raise messages.stop(f"cannot write to {folder}: {error.strerror}; set DETRAIN_RESUME=never") from None


def new_seed(process: Process) -> int:
    """Return the seed for a new run. A resumed one has its own."""
    asked = process.settings.seed
    return int.from_bytes(os.urandom(4), "little") if asked == "random" else asked


def other_ranks(before: int, now: int) -> Change:
    return Change("ranks", f"the number of ranks changed from {before} to {now}")


def _has_our_format(run: Run) -> bool:
    try:
        run.check_format()
    except store.NewerFormat:
        debug.swallowed()
        return False
    return True


def _short(path: Path) -> str:
    if (url := location.shown(path)) != str(path):
        return url
    with debug.suppress(OSError, ValueError):
        return str(path.relative_to(Path.cwd()))
    return str(path)

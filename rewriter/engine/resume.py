"""A resume, from the start of the process to the first new step.

1. Choose the run and load its checkpoint.
2. Roll the script's files back, so that its set-up finds what it found the first time.
3. The set-up runs again, and makes the same objects. It ends at the first loop.
4. Match each loop that the script enters with the checkpoint's chain.
5. Take the loop's baseline, and check the snapshot against it. Nothing has been touched so far.
6. Restore the snapshot, and move the loop's iterator. Steps 4 to 6 repeat for the loops inside and after it.
7. Where something does not fit, fall back: to a new run, to the state restored so far, or to an earlier checkpoint.

Ranks take each decision together. A new run takes the same path, with nothing to match.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from itertools import starmap
from typing import NoReturn

import xxhash

from rewriter import credentials, debug, messages
from rewriter.engine import chain, unsavable
from rewriter.engine.loops import Loop, LoopStack
from rewriter.engine.resharder import Resharder
from rewriter.engine.selection import RunSelector
from rewriter.identity import environment
from rewriter.identity.run import recorded
from rewriter.outputs import start as files
from rewriter.process import Process
from rewriter.state.baseline import Baseline, Node
from rewriter.state.chunk_entry import note_chunks
from rewriter.state.handler import Inexact, Memory
from rewriter.state.reshard import Resharding
from rewriter.state.restore import Restoration
from rewriter.store import LoopSnapshot, names

Replay = Callable[[int], None]
"""Moves a fresh iterator past so many iterations, or raises `Inexact`."""


# 1 and 2. Choose the run, and roll its files back.


def choose_run(selector: RunSelector) -> None:
    """Choose the run, and roll its files back. Rank 0 does both while the others wait, before any rank's set-up."""
    process, passed_over = selector.process, None
    if process.rank == 0:
        if process.settings.outputs:
            files.return_stranded(process, selector.folder / names.RUNS)
        passed_over = selector.choose()
        if process.settings.outputs:
            source = selector.checkpoint.run if selector.checkpoint else selector.run
            asked = selector.identity.inputs.asked(recorded(source.record))
            files.roll_back(process, selector.run, selector.checkpoint, asked, reshards=selector.reshards)
    selector.share()
    selector.apply_threads()
    selector.announce(passed_over)


class Resumer:
    """Meets each loop that the script enters. It takes every baseline, also in a new run, since a resume checks it."""

    def __init__(self, process: Process, selector: RunSelector, loops: LoopStack) -> None:
        """Lay out the chosen checkpoint's chain, for the script's loops to meet."""
        self._process, self._selector, self._loops = process, selector, loops
        self.changed = selector.forced and selector.has_changed()
        """The checkpoint is forced on a script that has other code, arguments or inputs."""
        self.resharder = Resharder(process, selector, loops) if selector.reshards else None
        """It has a say in steps 5 to 7 if the checkpoint has another number of ranks."""
        process.state.relies_on_set_up = not selector.run.record.get("misfit")
        self.restoring = False
        self._restored: LoopSnapshot | None = None
        loaded, selector.snapshots = selector.snapshots, []
        saved = chain.unfold(loaded, undo_exits=self.changed)
        loops.top.pending, kept = saved.children, saved.snapshots()
        self.first_step: int = kept[-1].meta["step"] if kept else 0
        """The step of the last snapshot that this start will restore."""
        if loaded and not (kept and kept[-1] is loaded[-1]) and process.rank == 0:
            why = "the change may put off the end of the loop" if self.changed else "a resume cannot jump to that exit"
            messages.say(f"going back to step {self.first_step}, since {why}")

    # 3. The set-up has run again.

    def end_set_up(self) -> None:
        """Some changes show only now: other inputs, or another number of ranks."""
        change = self._selector.end_set_up()
        environment.follow(self._process)
        if self._selector.checkpoint:
            self._go_on_unless(change)

    # 4. Match.

    def match(self, loop: Loop) -> None:
        """Complete the loop's mark, and make the checkpoint's entry with that mark its target."""
        pending, mark, identity = loop.parent.pending, loop.mark, self._selector.identity
        mark["zeroed"] = True
        if loop.outer is None:
            mark["random"] = xxhash.xxh3_64_hexdigest(repr(random.getstate()).encode())
        if function := self._process.project.library_function(loop.frame):
            mark["code"] = function.digest
        if read := identity.inputs.take_later():
            mark["read"] = read
        if not pending or pending[0].mark["ordinal"] != mark["ordinal"]:
            return
        saved = pending.pop(0)
        objection: str | None = identity.inputs.later_change(saved.mark.get("read", {}), read)
        if saved.mark["site"] != mark["site"]:
            objection = f"the checkpoint has a loop in {saved.mark['site']} where the script now enters {mark['site']}"
        elif function and saved.mark.get("code") != function.digest:
            objection = f"the checkpoint was made with another version of {function.name}"
        elif saved.mark["extent"] != mark["extent"] and not self.resharder:
            objection = f"{loop} ran over {saved.mark['extent']}, and now over {mark['extent']}"
        elif saved.mark.get("random", mark.get("random")) != mark.get("random"):
            # An import may draw: scikit-learn loads rich, which does.
            for module in identity.edited(self._selector.run.record)[:1]:
                objection = f"the code of {module} changed, and with it the numbers that `random` gives"
        debug.log(f"the checkpoint has {loop}" + (f", but {objection}" if objection else ""))
        if self._go_on_unless(None if self._selector.forced else objection):
            loop.target = saved

    def check_reached(self, loop: Loop) -> None:
        """An iteration is over, so the script should have come to all that the checkpoint has inside it."""
        if loop.pending and loop.awaited_step(self._loops.step) is None:
            self._go_on_unless("the script did not come back to a loop that the checkpoint has")

    # 5. Check.

    def take_baseline(self, loop: Loop) -> None:
        """Note the state as the loop begins. A target that does not fit it is dropped."""
        process = self._process
        loop.roots = self._loops.scopes() | self._loops.library_frames() | loop.roots
        try:
            if loop.target:  # A task from before the loop would otherwise go on to change the restored state.
                process.state.wait_for_tasks()
            loop.baseline = Baseline(process.state, loop.roots, loop.parent.baseline)
            loop.mark["settings"] = loop.baseline.settings[:20]
            if loop.target:
                self._check(loop, loop.target, loop.baseline)
            if loop.restoration is None:
                loop.baseline.fingerprint()
            note_chunks(loop.baseline, loop.restoration.overwritten if loop.restoration else ())
        except Exception as error:
            problem = f"reading its state raised {messages.told(error)}"
            # The other ranks are about to skip what this one would redo.
            if loop.target and (self._selector.coordinator or self.resharder):
                raise messages.stop(f"rank {process.rank} cannot resume: {problem}") from None
            self._loops.stop_saving(loop)
            process.warn("capture", f"{loop} is not being saved: {problem}")

    def _check(self, loop: Loop, target: chain.Entry, baseline: Baseline) -> None:
        restoration: Restoration | None = None
        objection, forced = None, self._selector.forced
        varying: list[Node] = []
        try:
            before, now = target.mark.get("settings", []), loop.mark["settings"]
            if self.resharder:
                restoration = self.resharder.prepare(loop, target, baseline)
            elif before != now and not forced:
                pairs = zip([*before, "none"], [*now, "none"], strict=False)
                old, new = next((old, new) for old, new in pairs if old != new)
                raise Inexact(f"the optimizer was {old}, and is now {new}")
            elif snapshot := target.snapshot:
                restoration = Restoration(baseline, snapshot.objects, snapshot.tensors)
                varying = self._check_contents(snapshot, restoration)
        except Inexact as error:
            objection = str(error)
        if not self._go_on_unless(objection):
            loop.target = None
            return
        if (
            restoration
            and (self.changed if self.resharder else forced)
            and (edited := list(dict.fromkeys(starmap(_shown, restoration.overridden()))))
        ):
            self._process.say(f"the checkpoint overrides these edited values: {', '.join(edited)}")
        for node in varying:
            self._process.state.instances_vary = True
            self._process.warn(
                "set-up",
                f"set-up has made `{node.path()}` with other values than before; "
                "this resume is exact only if training does not use them",
            )
        loop.restoration = restoration

    def _check_contents(self, snapshot: LoopSnapshot, restoration: Restoration) -> list[Node]:
        """Raise if set-up has not repeated what the snapshot leaves out, but return such datasets of instances.

        An instance often has an id or a time of its own. A script with those would never resume if they counted.
        """
        differing = [node for node in restoration.differing() if not _was_never_written(snapshot, node)]
        for node in differing:
            if self._selector.forced:
                self._process.say(f"the contents of `{node.path()}` changed; going on with the new ones")
            elif not node.holds_instances():
                raise Inexact(f"the contents of `{node.path()}` changed")
        return [] if self._selector.forced else differing

    # 6. Restore, and move the iterator.

    def restore(self, loop: Loop, replay: Replay | None, is_longer: bool) -> bool:
        """Write the target's snapshot into the script's objects. Return False if there is none.

        An iterator is written like any other object where it can be, and is otherwise moved by `replay`. So is one
        that `is_longer` than the saved one, which must not be overwritten.
        """
        target, restoration, loop.target, loop.restoration = loop.target, loop.restoration, None, None
        if target:
            loop.pending = target.children
        if not (target and target.snapshot and restoration and loop.baseline):
            return False
        meta, handlers = target.snapshot.meta, self._process.handlers

        def move() -> None:
            assert replay
            debug.log(f"replaying {meta['count']} iterations of the iterator of {loop}")
            replay(meta["count"])
            if not is_longer and unsavable.evidence(handlers, loop) != meta["replay"]:
                raise Inexact("replay did not bring its iterator to the same place")

        must_move = replay and (is_longer or (meta["replay"] and not meta["ended"]))
        self.restoring, self._restored, problem = True, target.snapshot, None
        try:
            with self._process.state.threads_at_rest():
                skipped = unsavable.driven(handlers, loop).keys() if is_longer else ()
                restoration.apply(move if must_move else None, skipped)
                loop.baseline.fingerprint()
        except Inexact as error:
            problem = f"the saved state of {loop} cannot be restored: {error}"
        finally:
            self.restoring = False
        if (problem := self._any_objection(problem)) is not None:
            self.fall_back(problem)
        if self.resharder and isinstance(restoration, Resharding):
            self.resharder.restored(loop, restoration)
        if lost := restoration.left_out():
            self._process.warn(
                "unsaved",
                f"the saved state of {loop} points to `{lost[0]}`, which set-up no longer makes; "
                "this resume may not be exact",
            )
        loop.entry.snapshot, loop.count, self._loops.step = target.snapshot, meta["count"], meta["step"]
        debug.log(f"restored {loop} to {loop.count} iterations, at step {meta['step']}")
        return True

    # 7. Fall back.

    def _any_objection(self, own: str | None) -> str | None:
        coordinator = self._selector.coordinator
        return coordinator.any_objection(own) if coordinator else own

    def _go_on_unless(self, objection: str | None) -> bool:
        """Give up the rest of the checkpoint if any rank has an objection. Return whether the resume goes on."""
        if (objection := self._any_objection(objection)) is not None:
            self.give_up(objection)
        return objection is None

    def give_up(self, reason: str) -> None:
        """Drop the rest of the checkpoint, since running on from an exact state is always right.

        If none of it has been restored, its run is left as it is, and a new one begins.
        """
        debug.log(f"the rest of the checkpoint is dropped: {reason}")
        self._loops.drop_pending()
        if self.resharder:
            self.resharder.conclude(reason) if self._restored else self.resharder.refuse(reason)
        elif self._restored:
            self._process.warn("fallback", f"{reason}; going on from step {self._loops.step} instead")
        else:
            self._selector.abandon(reason)
        self._selector.note_misfit()
        self._process.state.relies_on_set_up = False
        for baseline in filter(None, (loop.baseline for loop in self._loops.active)):
            baseline.chunks.clear()

    def fall_back(self, reason: str) -> NoReturn:
        """Start the process again without the last snapshot, which proved unusable after the state was touched."""
        if self.resharder:
            self.resharder.refuse(reason)
        if self.changed and len(self._loops.active) <= 1:  # The snapshot is sound, and its own script may want it.
            raise messages.stop(f"the checkpoint cannot be forced on this script: {reason}")
        self._process.warn("fallback", f"{reason}; falling back on an earlier state")
        assert self._restored and self._process.session
        self._process.session.wait()
        self._selector.reject(self._restored)
        if self._selector.can_relaunch():
            self._selector.launch.again()
        raise messages.stop("the checkpoint did not fit; run the same command again to go on from an earlier state")


def _shown(name: str, now: object) -> str:
    """Return an edited value as an assignment, with secrets hidden."""
    value = repr(now)
    is_secret = credentials.may_be_secret(name.replace("['", ".").removesuffix("']"), value.strip("'"))
    return f"{name} = {credentials.HIDDEN if is_secret else credentials.without_keys(value)}"


def _was_never_written(snapshot: LoopSnapshot, array: Node) -> bool:
    """Snapshots from before we zeroed `empty` arrays have the digest of garbage. Such an array is all zeros now."""
    if snapshot.meta["marks"][-1].get("zeroed") or not isinstance(array.handler, Memory):
        return False
    size, zeros, digest = array.handler.size(array.get()), memoryview(bytes(1 << 20)), xxhash.xxh3_128()
    for start in range(0, size, len(zeros)):
        digest.update(zeros[: size - start])
    return array.digest == digest.hexdigest()

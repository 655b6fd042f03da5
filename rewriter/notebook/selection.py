"""Which stored run a cell goes on with: one of the same notebook and code, that began from the same state.

A finished run is taken too, so that its end is restored and nothing trains, if the kernel that finished it died or left
a later cell unfinished. Otherwise the cell trains anew, as a finished script does.
"""

from __future__ import annotations

import os
import posixpath
from pathlib import Path
from typing import Any

from rewriter import credentials, debug, messages, store
from rewriter.engine.passing_over import PassedOver
from rewriter.engine.selection import RunSelector
from rewriter.identity.change import Change
from rewriter.identity.run import Identity, digest
from rewriter.notebook.cells import CELL, UNNAMED
from rewriter.notebook.start import first_difference, shown
from rewriter.process import Process
from rewriter.script.relaunch import Launch
from rewriter.store import Run
from rewriter.workspace.computer import host

VERSION = 1
"""Of the record's `cell`. Raise it whenever the same state would get other digests."""
THIS_KERNEL = {"host": host(), "pid": os.getpid(), "token": os.urandom(8).hex()}
"""The record's `kernel`, until that is shut down in good order."""


def cell_of(record: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a run's record that only notebooks have."""
    found = record.get("cell")
    return found if isinstance(found, dict) else {}


def _may_be_restored(kernel: dict[str, Any] | None, is_needed: bool) -> bool:
    """Tell this of a finished run, given its `kernel`. A dead one that seems to live only costs the training."""
    if not kernel or kernel == THIS_KERNEL:
        return is_needed
    if os.name == "posix" and kernel["host"] == THIS_KERNEL["host"] and kernel["pid"] != THIS_KERNEL["pid"]:
        with debug.suppress(OSError):
            os.kill(kernel["pid"], 0)
            return False
    return True


class CellIdentity(Identity):
    def __init__(self, process: Process, launch: Launch, code: str, id_: str | None, after: list[str]) -> None:
        """`id_` is the front end's name for the cell, and `after` names the runs that this kernel has finished."""
        super().__init__(process, launch)
        self._digest = str(digest(code))
        # With the rest of a cell at hand, a plain digest would confirm a guess at a password in it.
        has_secret = credentials.without_keys_in_source(source := code.encode(errors="replace")) != source
        stored = self.hashes.of(self._digest) if has_secret else self._digest
        self.cell: dict[str, Any] = {"version": VERSION, "id": id_, "after": after, "code": stored, "start": {}}
        self.given |= {"cell": self.cell, "kernel": THIS_KERNEL, "asked_seed": process.seed}

    def has_same_code(self, record: dict[str, Any]) -> bool:
        stored = str(cell_of(record).get("code"))
        is_slow = stored.startswith(self.hashes.PREFIX)
        return self.hashes.matches(stored, self._digest) if is_slow else stored == self._digest

    def is_same_cell(self, record: dict[str, Any]) -> bool:
        """Tell whether a run is of this notebook and of this cell, edited or not."""
        theirs, own = cell_of(record), self.cell
        (folder, name), (own_folder, own_name) = (
            posixpath.split(each.get("script", "")) for each in (record, self.given)
        )
        if not theirs or folder != own_folder or (name != own_name and UNNAMED not in (name, own_name)):
            return False
        if self.has_same_code(record):
            return True
        if own["id"] and theirs.get("id"):
            return bool(theirs["id"] == own["id"])
        return len(theirs.get("after", ())) == len(own["after"])

    def other_command(self, record: dict[str, Any]) -> Change | None:
        theirs = cell_of(record)
        if record.get("name") != self.given["name"] or record.get("array_index") != self.given["array_index"]:
            return super().other_command(record)
        if theirs.get("version") != VERSION:
            return Change("code", "the cell was last run by another release")
        if not self.has_same_code(record):
            return Change("code", "the cell was edited")
        return self.other_start(record)

    def other_start(self, record: dict[str, Any]) -> Change | None:
        name = first_difference(cell_of(record).get("start", {}), self.cell["start"])
        return Change("code", f"{shown(name)} differed when the cell last began") if name else None

    def details(self, before: dict[str, Any]) -> dict[str, Any]:
        found = super().details(before)
        return found | {"code": {name: digests for name, digests in found["code"].items() if name != CELL}}

    def at_checkpoint(self, resumed: dict[str, Any] | None, forced: bool) -> dict[str, Any]:
        """Record nothing of how far the code has run. That needs a whole script, so any edit to a module counts."""
        return self.details({} if forced or resumed is None else resumed) | {"places": self._places(resumed or {})}


class CellSelector(RunSelector):
    identity: CellIdentity

    def __init__(self, process: Process, launch: Launch, identity: CellIdentity) -> None:
        super().__init__(process, launch, None)
        self.identity, self.seed = identity, process.seed
        self.refusal: str | None = None
        """Why a cell that was stopped in this kernel does not go on."""
        self.rewound: str | None = None
        """The run to whose start the kernel has gone back."""
        self._is_skipped = False

    def objection(self, run: Run) -> str | None:
        """Say what keeps a run from going on, beside its cell and the state in which that began."""
        return self.identity.change(run.record) or self._changed_file(run)

    def choose(self) -> PassedOver | None:
        note = super().choose()
        if self.run.record.get("kernel") != THIS_KERNEL:
            with debug.suppress(OSError):
                self.run.update(kernel=THIS_KERNEL)
        return note

    def _is_ours(self, run: Run) -> bool:
        return self.identity.is_same_cell(run.record)

    def _pick(self, runs: list[Run], force: bool) -> PassedOver | None:
        everything = store.list_runs(self.folder)
        unfinished = (run for run in everything if run.record.get("state") == "unfinished" and "identity" in run.record)
        needed = {name for run in unfinished for name in cell_of(run.record).get("after", ())}
        needed = needed.difference(self.identity.cell["after"]) | {self.rewound}
        finished = [
            run
            for run in everything
            if run.record.get("state") == "finished"
            and self._is_ours(run)
            and _may_be_restored(run.record.get("kernel"), run.folder.name in needed)
            and not (self.identity.other_command(run.record) or self.objection(run))
            and run.checkpoints()
        ]
        note = super()._pick([*runs, *finished], force)
        self._is_skipped = self.checkpoint is not None and self.run in finished
        return note

    def _open_path(self, local_path: Path, unfinished: list[Run], named: bool = True) -> None:
        """The variable stays set while other cells train, and must not force this run on those."""
        source = store.open_checkpoint(local_path).run
        if not cell_of(source.record) or self._is_ours(source):
            super()._open_path(local_path, unfinished, named)
        else:
            messages.say("DETRAIN_RESUME names a run of another cell, so it does not count for this one")
            self._pick(unfinished, force=False)

    def announce(self, note: PassedOver | None) -> None:
        if self._is_skipped:
            messages.say(
                f"this cell had finished, at step {self.snapshots[-1].meta['step']}, so its result is restored from "
                f"{self.run.folder.name}; to train it anew, use %env DETRAIN_RESUME=never"
            )
        else:
            super().announce(None if self.refusal else note)
        if self.refusal and not self.checkpoint:
            messages.say(self.refusal)
        if self.forced and self.checkpoint and (change := self.identity.other_start(self.checkpoint.run.record)):
            messages.say(f"{change}; what the checkpoint does not hold stays as it is now")
        self._is_skipped, self.refusal = False, None

    def _remedy(self, run: Run, change: str = "") -> str:
        return f"%env {super()._remedy(run, change)}"

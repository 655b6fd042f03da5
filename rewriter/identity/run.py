"""Which run is this? What the script was given and what it read, and the first thing in which two runs differ."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any

import xxhash

from rewriter import credentials
from rewriter.identity import environment
from rewriter.identity.change import Change
from rewriter.identity.edits import Code
from rewriter.identity.inputs import Inputs
from rewriter.outputs.arrival import present_places
from rewriter.process import Process
from rewriter.script.relaunch import Launch
from rewriter.script.relocation import Places, Relocation, places

_ARRAY_INDEX = ("SLURM_ARRAY_TASK_ID", "JOB_COMPLETION_INDEX", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "LSB_JOBINDEX",
                "SGE_TASK_ID", "AWS_BATCH_JOB_ARRAY_INDEX")  # fmt: skip
_MOST_PLACES = 50


def digest(data: bytes | str | None) -> str | None:
    if data is None:
        return None
    return xxhash.xxh3_64_hexdigest(data if isinstance(data, bytes) else data.encode(errors="surrogateescape"))


def recorded(record: dict[str, Any]) -> dict[str, Any]:
    """Return what a run's record says that it read: `identity` from its first checkpoint on, and `begun` before."""
    return record.get("identity") or record.get("begun") or {}


class Identity:
    """This start of the script, to be compared with the `record` of a run."""

    def __init__(self, process: Process, launch: Launch) -> None:
        self._process, self._project, self._launch = process, process.project, launch
        settings = process.settings
        self.hashes = credentials.SlowHashes()
        self._arguments = credentials.to_compare(launch.arguments, launch.environment)
        shown = credentials.to_show(launch.arguments, launch.environment)
        hashed = None if shown == launch.arguments else self.hashes.of(json.dumps(self._arguments))
        self.command: dict[str, Any] = {"args": shown, "args_hash": hashed}
        """The arguments as the record holds them. Where a secret is hidden, a hash tells runs apart."""
        self.given: dict[str, Any] = {
            "script": self._project.relative(self._project.script),
            **self.command,
            "name": settings.run,
            "ranks": process.ranks,
            "asked_seed": settings.seed,
            "array_index": next(filter(None, map(launch.environment.get, _ARRAY_INDEX)), None),
        }
        self._variables = environment.VariablesRead(process.project, launch.environment)
        self.inputs = Inputs(process)
        self._code = Code(process, self.hashes)

    def watch(self) -> None:
        """Note what the project's code reads until the first loop, and its modules for as long as it runs."""
        self._code.watch()
        self._variables.watch()
        self._process.patcher.on_undo(self._variables.stop)
        self.inputs.watch()

    def read_so_far(self) -> dict[str, Any]:
        return {"variables": sorted(self._variables.names()), **self.inputs.so_far()}

    def adopt(self, read: dict[str, Any]) -> None:
        """Count what the parent process read before it started this rank."""
        self._variables.adopt(read["variables"])
        self.inputs.adopt(read)

    def end_set_up(self) -> None:
        self._variables.stop()
        self.inputs.end_set_up()

    def details(self, before: dict[str, Any]) -> dict[str, Any]:
        """Add what was read so far to what earlier starts recorded. Values from the environment are only hashed."""
        read = {*self._variables.names(), *before.get("environment", ())}.difference(self._process.settings.ignore)
        variables = {name: self._hash_of(name) for name in sorted(read)}
        return {
            "code": self._code.files(before),
            "environment": variables,
            "folder": self._project.relative(self._launch.folder),
            "places": self._places(before),
            **self.inputs.details(before),
        }

    def at_checkpoint(self, resumed: dict[str, Any] | None, forced: bool) -> dict[str, Any]:
        """Return the identity of a run that is about to save, given that of the checkpoint that it went on from."""
        executed = self._code.executed(resumed, forced)
        details = self.details({} if forced or resumed is None else resumed)
        return details | {
            "code": self._code.files(resumed or {}),
            "executed": executed,
            "places": self._places(resumed or {}),
        }

    def _places(self, before: dict[str, Any]) -> list[Places]:
        """Return where the first start was, the latest ones, and this one. Saved state may hold paths from each."""
        session = self._process.session
        now = [present_places(self._process, session.run)] if session else []
        known = before.get("places", [])
        later = [each for each in (*known[1:], *now) if each not in known[:1]]
        return [*known[:1], *[each for index, each in enumerate(later, 1) if each not in later[index:]][-_MOST_PLACES:]]

    def _spellings(self, words: list[str], record: dict[str, Any]) -> Iterator[list[str]]:
        """Yield arguments or values as they are, and then with their paths as they were on each earlier machine."""
        yield words
        moved = Relocation(recorded(record).get("places", ()), places(self._process.root))
        for split in moved.backward([re.split("([=:, ])", word) for word in words]):
            if (earlier := list(map("".join, split))) != words:
                yield earlier

    def edited(self, record: dict[str, Any]) -> list[str]:
        """Name the modules whose code differs from the record's, harmlessly or not."""
        return self._code.edited(recorded(record))

    def _hash_of(self, name: str) -> str | None:
        value = environment.comparable(name, self._launch.environment)
        return digest(value) if value is None or name == "PYTHONHASHSEED" else self.hashes.of(value)

    def _is_unchanged(self, name: str, stored: str | None, record: dict[str, Any]) -> bool:
        value = environment.comparable(name, self._launch.environment)
        if name in self._process.settings.ignore or name in environment.OF_THE_ACCOUNT:
            return True
        if stored and stored.startswith(self.hashes.PREFIX):
            return value is not None and any(
                self.hashes.matches(stored, *each) for each in self._spellings([value], record)
            )
        return stored in (digest(value), digest(self._launch.environment.get(name)))  # Older records hash it whole.

    def other_command(self, record: dict[str, Any]) -> Change | None:
        """Say how a run of the same script was started otherwise."""
        if record.get("name") != self.given["name"]:
            return Change("command", "DETRAIN_RUN changed")
        if record.get("array_index") != self.given["array_index"]:
            return Change("command", "the job array's index changed")
        if not self.given["name"] and not self._has_same_arguments(record):
            before = credentials.to_show(record.get("args", []), self._launch.environment)
            return Change("command", f"the arguments changed (they were: {shlex.join(before) or 'none'})")
        return None

    def _has_same_arguments(self, record: dict[str, Any]) -> bool:
        spellings = self._spellings(self._arguments, record)
        if hashed := record.get("args_hash"):
            return any(self.hashes.matches(hashed, json.dumps(each)) for each in spellings)
        return credentials.to_compare(record.get("args", []), self._launch.environment) in spellings

    def change(self, record: dict[str, Any], *, but_ranks: bool = False) -> Change | None:
        """Say how a run of the same command differs, as far as can be told before set-up."""
        if not (but_ranks or self.has_same_ranks(record)):
            return Change("ranks", f"the number of ranks changed from {record.get('ranks')} to {self.given['ranks']}")
        if record.get("asked_seed") != self.given["asked_seed"] and record.get("seed") != self.given["asked_seed"]:
            return Change("seed", f"the seed changed from {record.get('seed')} to {self.given['asked_seed']}")
        if variable := self.changed_variable(record):
            return Change("variable", f"the variable {variable} changed")
        if module := self._code.changed(recorded(record)):
            return Change("code", f"the code of {module} changed")
        return None

    def changed_variable(self, record: dict[str, Any]) -> str | None:
        variables = {} if self.given["name"] else recorded(record).get("environment", {})
        if not self.has_same_ranks(record):
            variables = {name: each for name, each in variables.items() if not environment.OF_THE_RANKS.fullmatch(name)}
        return next((name for name, value in variables.items() if not self._is_unchanged(name, value, record)), None)

    def rotated_secret(self, record: dict[str, Any]) -> str | None:
        """Name the variable that changed, if it may be a credential that we did not know for one."""
        name = self.changed_variable(record)
        return name if name and credentials.may_be_secret(name, self._launch.environment.get(name, "")) else None

    def has_same_ranks(self, record: dict[str, Any]) -> bool:
        """Compare the numbers of ranks. A script that starts the others itself is alone at first, and checked later."""
        return self.given["ranks"] in (record.get("ranks"), record.get("ranks_at_start"))

    def has_same_files(self, record: dict[str, Any]) -> bool:
        """Tell whether the files that a run read are unchanged. It is only a hint: the run may have written to them."""
        return self.inputs.are_on_disk(recorded(record).get("files", {}))

    def began_alike(self, record: dict[str, Any], written: Collection[str]) -> bool:
        """Tell whether a run with no checkpoint began in this folder and with these files, but for the `written`."""
        begun = recorded(record)
        here = self._project.relative(self._launch.folder)
        return begun.get("folder", here) == here and self.inputs.are_on_disk(begun.get("files", {}), but=written)

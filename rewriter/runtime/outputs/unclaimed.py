"""Files that were set aside for the script to make again, and that it never did."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from rewriter.runtime.outputs.journal import Journal
from rewriter.runtime.outputs.ledger import is_file
from rewriter.runtime.outputs.rewind import Manifest

_OWED = "owed"
_PREPARED = "prepared"
_STAYING = "staying"


def owe(journal: Journal, found: Manifest) -> None:
    """Remember which of the files that were found have lost their places."""
    owed = {
        journal.ledger.shorten(path): cut.version
        for path, cut in found.items()
        if cut and cut.version in journal.vault.held and journal.entries[path].now is None
    }
    if owed:
        journal.ledger.note(_OWED, journal.ledger.notes.get(_OWED, {}) | owed)


def settle(journal: Journal) -> None:
    """A path that the script has written is its own again, even if it deletes the file later."""
    owed = journal.ledger.notes.get(_OWED, {})
    left = {name: version for name, version in owed.items() if journal.ledger.expand(name) not in journal.touched}
    if left != owed:
        journal.ledger.note(_OWED, left)


def give_back(journal: Journal) -> None:
    settle(journal)
    for name, version in journal.ledger.notes.get(_OWED, {}).items():
        path = journal.ledger.expand(name)
        if version in journal.vault.held and path in journal.entries and not os.path.lexists(path):
            journal.ledger.change_entry(path, now=version)
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                journal.vault.give(version, path)
            journal.identify(path)
    write_off(journal)


def write_off(journal: Journal) -> None:
    if _OWED in journal.ledger.notes:
        journal.ledger.note(_OWED, None)


def note_prepared(journal: Journal) -> None:
    """At the first loop, remember the files that set-up has made and closed."""
    journal.ledger.note(_PREPARED, list(_closed_files(journal).values()))


def staying(journal: Journal, found: Manifest) -> Manifest:
    """Return the files that set-up cannot do without."""
    paths = map(journal.ledger.expand, _staying(journal).get("paths", ()))
    return {path: found[path] for path in paths if found.get(path)}


def confirm_staying(journal: Journal) -> None:
    if _staying(journal).get("on trial"):
        journal.ledger.note(_STAYING, {"paths": _staying(journal)["paths"]})


def try_staying(journal: Journal, error: BaseException | None) -> list[str]:
    """Set-up has raised. Return the files that it may have missed, which will stay in place for the next try.

    A script may prepare its data only where a download is absent, and downloads are never moved.
    """
    before = _staying(journal)
    if before.get("on trial"):  # That was not the cause.
        journal.ledger.note(_STAYING, {"paths": before["known"]})
        return []
    known, prepared = before.get("paths", []), journal.ledger.notes.get(_PREPARED)
    files = {path: version for path, version in _closed_files(journal).items() if path not in journal.touched}
    versions = set(files.values() if prepared is None else prepared)
    missed = [journal.ledger.shorten(path) for path, version in files.items() if version in versions]
    missed = [name for name in missed if name not in known]
    if not missed or not _tells_of(error, missed):
        return []
    journal.ledger.note(_STAYING, {"paths": [*known, *missed], "known": known, "on trial": True})
    return missed


def _staying(journal: Journal) -> dict[str, Any]:
    return dict(journal.ledger.notes.get(_STAYING, {}))


def _closed_files(journal: Journal) -> dict[str, str]:
    made = {path: entry for path, entry in journal.entries.items() if entry.site.startswith("set-up")}
    files = {path: str(entry.now) for path, entry in made.items() if is_file(entry.now) and not entry.origin}
    return {path: name for path, name in files.items() if name in journal.versions and not journal.handles_of(path)
            and not journal.versions[name].appended}  # fmt: skip


def _tells_of(error: BaseException | None, names: list[str]) -> bool:
    if error is None:
        return False
    if isinstance(error, FileNotFoundError) or any(os.path.basename(name) in str(error) for name in names):
        return True
    return isinstance(error.__cause__ or error.__context__, FileNotFoundError)

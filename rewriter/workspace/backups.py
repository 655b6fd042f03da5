"""Rewriting files with their backups and manifest entries, in an order that a kill cannot spoil."""

import copy
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.workspace.manifest import Entry, Manifest, digest
from rewriter.workspace.replace import Replacement, replace_all, sweep, write_whole

KEPT_FOLDER = "replaced"


@dataclass(frozen=True)
class Change:
    manifest: Manifest
    entry: Entry  # not yet in the manifest, if the file is new to it
    before: bytes
    after: bytes
    scripts: Sequence[Path]  # none means that the file goes back to the user


def apply_changes(changes: Sequence[Change], *, backup: bool) -> dict[Path, Path]:
    """Return where each file's backup went. The manifest claims a backup before it exists, and lets go after."""
    manifests = list(dict.fromkeys(change.manifest for change in changes))
    earlier = [copy.deepcopy(manifest.entries) for manifest in manifests]
    sweep(change.entry.path for change in changes)
    replacements, backups = [], {}
    for change in changes:
        entry = change.entry
        if "\n" in str(entry.path) or "\r" in str(entry.path):
            raise DetrainError(
                f"{str(entry.path)!r} has a line break in its name, which inst.file cannot list; rename it"
            )
        change.manifest.entries[entry.path] = entry
        entry.scripts = list(dict.fromkeys([*entry.scripts, *change.scripts]))
        if change.after != change.before or not entry.written:
            entry.written.append(digest(change.after))
        if change.after != change.before:
            place = make_room = None
            if backup and change.scripts:
                backups[entry.path], place, make_room = _claim_backup(entry, digest(change.before))
            replacements.append(Replacement(entry.path, change.before, change.after, place, make_room))
    try:
        for manifest in manifests:
            manifest.save()
        replace_all(replacements)
    except (DetrainError, OSError):
        for manifest, entries in zip(manifests, earlier, strict=True):
            manifest.entries = entries
            with debug.suppress(OSError):
                manifest.save()
        raise
    # The work is done, and a manifest that still claims too much is harmless.
    with debug.suppress(OSError):
        for change in changes:
            entry = change.entry
            entry.written, entry.scripts = entry.written[-1:], list(change.scripts)
            own = entry.own_backups()
            entry.backups = [(path.name.removeprefix(entry.path.name), content) for path, content in own.items()]
            if not change.scripts:
                release(change.manifest, entry)
        for manifest in manifests:
            manifest.save()
    return backups


def _claim_backup(entry: Entry, content: str) -> tuple[Path, Path | None, Path | None]:
    """Return where the content will be, where to write it if it is not there yet, and where the older one goes."""
    own, first = entry.own_backups(), Path(f"{entry.path}.orig")
    if own.get(first) == content:
        return first, None, None
    free = next(path for number in itertools.count() if not os.path.lexists(path := Path(f"{first}{number}")))
    if first in own:
        entry.backups.insert(entry.backups.index((".orig", own[first])), (free.suffix, own[first]))
    place = first if first in own or not os.path.lexists(first) else free
    entry.backups.append((place.suffix, content))
    return place, place, free if first in own else None


def release(manifest: Manifest, entry: Entry, *, delete_backups: bool = True) -> None:
    """Forget a file that no longer holds our calls. The caller saves the manifest."""
    if delete_backups:
        for path in entry.own_backups():
            path.unlink()
    del manifest.entries[entry.path]


def keep_copy(manifest: Manifest, path: Path, data: bytes) -> Path:
    """Keep content that is about to exist nowhere else."""
    copy_path = manifest.folder / KEPT_FOLDER / f"{path.name}.{digest(data)[:12]}"
    copy_path.parent.mkdir(mode=0o700, exist_ok=True)
    write_whole(copy_path, data)
    return copy_path

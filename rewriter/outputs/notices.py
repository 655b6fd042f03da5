"""The messages that tell the user about their files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from rewriter import debug
from rewriter.messages import some, told
from rewriter.outputs.tracker import Tracker

NO_RECORD = "the journal of the script's files has no record of this checkpoint, so they are not rolled back"
_MOST_NAMES = 5
_TROUBLES = {
    "changed": "something other than this run also writes {files}, so we leave that as it is and lines of redone "
    "steps may stand twice; what the script overwrites there is kept in {aside}",
    "missing": "what {files} held at the checkpoint is gone, so it could not be put back",
    "unsettled": "a library had {files} open at the checkpoint, so we cannot bring that to what it was then",
    "held": "a library or a child process keeps {files} open, so it lacks what was written before the checkpoint; "
    "that is kept in {aside}",
    "stuck": "we could not move {files}; nothing is deleted, and what was set aside is in {aside}",
}


def short(path: str | Path) -> str:
    with debug.suppress(OSError, ValueError):
        return str(Path(path).relative_to(os.getcwd()))
    return str(path)


def _cause(error: Exception) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else told(error)


def of_troubles(troubles: dict[str, str], tracker: Tracker) -> Iterator[str]:
    for kind, text in _TROUBLES.items():
        if paths := [tracker.journal.shorten(path) for path in sorted(troubles) if troubles[path] == kind]:
            yield text.format(files=some(paths, _MOST_NAMES), aside=short(tracker.backups.folder))


def of_failure(error: Exception, folder: Path) -> str:
    return f"the journal in {short(folder)} has failed ({_cause(error)}), so a resume may not roll back every file"


def of_danger(error: Exception, at_stake: str, folder: Path) -> str:
    return (
        f"cannot keep {short(at_stake)} safe in {short(folder)} ({_cause(error)}), so nothing was changed; "
        "mend that, or move CKPT_DIR, and run the same command again"
    )


def of_kept(tracker: Tracker) -> str:
    places = ", ".join(map(short, (str(tracker.backups.folder), *tracker.backups.other_folders())))
    return f"what the last attempt wrote after its checkpoint is kept in {places}"


def of_no_training(again: bool) -> str:
    then = "running it again with them in place" if again else "if it used them, run it with DETRAIN_RESUME=never"
    return f"the script ended without training, while the interrupted run's files were rolled back; {then}"


def of_limit(paths: list[str], total: int, limit: int) -> str:
    return (
        f"the script's files have come to {_size(total)}, and a checkpoint holds {_size(limit)} of them, so a new "
        f"machine would lack {some(paths, _MOST_NAMES)}; raise DETRAIN_MAX_OUTPUTS, or write them to a lasting disk"
    )


def of_copy_failure(failures: dict[str, OSError], folder: Path) -> str:
    files, cause = some(list(failures), _MOST_NAMES), _cause(next(iter(failures.values())))
    return f"cannot copy {files} to {short(folder)} ({cause}), so a new machine would lack that; each save tries again"


def of_differing(paths: list[str], tracker: Tracker) -> str:
    files = some([tracker.journal.shorten(path) for path in paths], _MOST_NAMES)
    aside = short(tracker.backups.folder)
    return f"this machine has its own {files}; the run's takes its place, and it is kept in {aside}"


def of_old_place(path: str) -> str:
    return (
        f"the script still writes {path}, in a folder that has moved since the checkpoint, so that file is not brought "
        "back; derive its path from `__file__`, the working folder or the home"
    )


def _size(count: int) -> str:
    unit, name = next(
        (each for each in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")) if count >= each[0]), (1, "bytes")
    )
    return f"{count / unit:.3g} {name}"

"""What we tell the user about their files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from rewriter.runtime.messages import some
from rewriter.runtime.outputs.journal import Journal

_MOST_NAMES = 5
_TROUBLES = {
    "changed": "something other than this run has changed {files}, so we leave that as it is and lines of redone steps "
    "may stand twice; what the script overwrites there is kept in {aside}",
    "shared": "another run or process also writes {files}, or it is not ours to replace, so we leave that as it is "
    "and lines of redone steps may stand twice",
    "missing": "what {files} held at the checkpoint is gone, so it could not be put back",
    "unsettled": "a library had {files} open at the checkpoint, so we cannot bring that to what it was then",
    "held": "a library keeps {files} open, so it lacks what was written before the checkpoint; that is kept in {aside}",
    "stuck": "we could not move {files}; nothing is deleted, and what was set aside is in {aside}",
}


def short(path: str | Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return str(Path(path).relative_to(os.getcwd()))
    return str(path)


def of_missed(names: list[str], again: bool) -> str:
    then = "starting again with that in place" if again else "run the same command again, and that will stay in place"
    return f"set-up failed without {some(names, _MOST_NAMES)}, which we had set aside for it to make again; {then}"


def of_troubles(troubles: dict[str, list[str]], journal: Journal) -> Iterator[str]:
    for kind, paths in troubles.items():
        files = some([journal.ledger.shorten(path) for path in dict.fromkeys(paths)], _MOST_NAMES)
        yield _TROUBLES[kind].format(files=files, aside=journal.vault.folder)


def of_failure(error: Exception, folder: Path | None) -> str:
    cause = error.strerror if isinstance(error, OSError) and error.strerror else error
    return (
        f"the journal of the script's files has failed ({cause}), so a resume will not put them back; "
        f"whatever was set aside is under {folder}"
    )


def of_resume(joined: dict[str, str], set_aside: int, journal: Journal) -> Iterator[str]:
    if firsts := [first for first in joined.values() if os.path.dirname(first) not in joined.values()]:
        yield f"going on in the run's first {', '.join(map(journal.ledger.shorten, firsts))}"
    if set_aside:
        places = ", ".join(map(short, (str(journal.vault.folder), *journal.vault.other_folders())))
        yield f"what the last attempt wrote after its checkpoint is kept in {places}"

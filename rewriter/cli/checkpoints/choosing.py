"""From what a person typed to a run or a checkpoint."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from rewriter.cli.console import tell
from rewriter.errors import DetrainError
from rewriter.store import Checkpoint, Damaged, NewerFormat, Run, list_runs, location, open_checkpoint, open_run
from rewriter.workspace.project import find_root

_homes: list[Path] = []
_HINT = "`detrain-rewrite checkpoints list` shows what there is"


@contextlib.contextmanager
def opened(*typed: str | None, root: Path | None = None) -> Iterator[None]:
    """Surround a command. A run or checkpoint that is named by its URL stands in for `CKPT_DIR`."""
    root = root or find_root(Path.cwd())
    url = next(filter(None, (location.bucket_of(text) for text in typed if text)), None)
    with location.viewing(root, url) as folder:
        _homes.append(folder)
        try:
            yield
        except DetrainError as error:
            raise DetrainError(location.shown(str(error))) from None
        finally:
            _homes.pop()


def home() -> Path:
    return _homes[-1]


def nothing_stored() -> str:
    return f"there are no runs in {location.shown(home())}; set CKPT_DIR if they are kept elsewhere"


def runs(typed: list[str]) -> list[Run]:
    """Return the runs that are named, or all of them, newest first."""
    known = list_runs(home(), on_damaged=lambda error: tell(f"warning: {error}; its files are left alone", "yellow"))
    if not typed:
        return known
    return list({run.folder: run for text in typed for run in _matching(location.in_spool(text), known)}.values())


def candidates(typed: str | None) -> list[Checkpoint]:
    """Return the checkpoint that is named; or all of the run that is, or that saved last, newest first."""
    typed = typed and location.in_spool(typed)
    if typed and os.path.exists(typed) and not os.path.isdir(typed):
        return [open_checkpoint(Path(typed))]
    name, _, number = (typed or "").rpartition(":")
    named = {run.record.get("name") for run in list_runs(home())}
    if not number.isdecimal() or not name or typed in named:
        name, number = typed or "", ""
    chosen = runs([name] if name else [])
    if not chosen:
        raise DetrainError(nothing_stored())
    stored = [found for found in (_checkpoints(run, only=len(chosen) == 1) for run in chosen) if found]
    if not stored:
        raise DetrainError(f"{name or 'no run'} has {'no' if name else 'a'} checkpoint yet; {_HINT}")
    found = max(stored, key=lambda each: max(checkpoint.time or 0 for checkpoint in each))
    if number:
        numbers = ", ".join(str(checkpoint.number) for checkpoint in found)
        found = [checkpoint for checkpoint in found if checkpoint.number == int(number)]
        if not found:
            raise DetrainError(f"{name} has no checkpoint {number}; choose one of {numbers}")
    return found


@contextlib.contextmanager
def remedy_for_damage() -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise Damaged(f"{error}; name another checkpoint as RUN:NUMBER ({_HINT})") from error


def _checkpoints(run: Run, *, only: bool) -> list[Checkpoint]:
    try:
        return run.checkpoints()
    except NewerFormat as error:
        if only:
            raise
        tell(f"warning: {error}", "yellow")
        return []


def _matching(text: str, known: list[Run]) -> list[Run]:
    exact = [run for run in known if text in (run.folder.name, run.record.get("name"))]
    if exact:
        return exact
    if text and os.path.isdir(text):
        return [open_run(Path(text))]
    begun = [run for run in known if text and run.folder.name.startswith(text)]
    if len(begun) > 1:
        raise DetrainError(f"{text!r} is the start of {len(begun)} runs' names; give more of it")
    if not begun:
        raise DetrainError(f"there is no run {text!r} in {home()}; {_HINT}")
    return begun

"""What `status`, `restore` and `prune` say and do about the user's files that lie in our folder."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from rewriter.cli.console import show, tell
from rewriter.cli.runs import is_finished, stored_runs
from rewriter.diagnose.scratch import Scratch, stale_scratches
from rewriter.outputs import set_aside as aside
from rewriter.outputs.journal import JOURNAL, OWED, REDONE
from rewriter.outputs.set_aside import SetAside
from rewriter.store import Run, locks
from rewriter.workspace.paths import shown
from rewriter.workspace.project import SPOOLS
from rewriter.workspace.settings import load_settings

_MOST_NAMED = 10
_WHY = {
    "away": "moved for a resume that has not got past set-up; `detrain-rewrite restore` puts it back",
    "taken back": "written after the last checkpoint, and not again since; `detrain-rewrite restore` puts it back",
    "replaced": "what it held before the script replaced or deleted it",
}


def of_run(run: Run, root: Path) -> list[SetAside]:
    return aside.list_in(run.folder, root, finished=is_finished(run))


def lines(folder: Path, root: Path) -> Iterator[str]:
    """Say which of the user's files lie in a checkpoint folder, and where."""
    for run in stored_runs(folder):
        found = sorted(of_run(run, root), key=lambda each: (list(_WHY).index(each.why), each.path))
        for path, place, why in found[:_MOST_NAMED]:
            yield f"{shown(Path(path)) if path else 'a file'} is set aside as {shown(Path(place))}: {_WHY[why]}"
        if found[_MOST_NAMED:]:
            yield f"and {len(found) - _MOST_NAMED} more under {shown(run.folder / JOURNAL)}"
    for scratch in stale_scratches(folder):
        yield f"{shown(scratch)} has files that `verify` or `trace` changed; `detrain-rewrite restore` puts them back"
    for kept in sorted(folder.glob("set-aside-*")):
        yield f"{shown(kept)} has files that were changed while `verify` or `trace` ran"
    for kept in sorted(folder.glob(f"{SPOOLS}/*/set-aside-*")):
        yield f"{shown(kept)} has logs, models or backups of a run that is no longer in its bucket"


def put_back(folder: Path, root: Path) -> bool:
    """Return the files that a resume, `verify` or `trace` has left out of their places. Tell whether there were any."""
    returned = []
    for run in stored_runs(folder):
        before = [each for each in of_run(run, root) if each.why != "replaced"]
        if not (before or aside.is_away(run.folder)):
            continue
        with aside.opened(run.folder, root, trust=load_settings(root).trust) as trackers:
            aside.end_resume(trackers)
            for tracker in trackers:
                aside.give_back(tracker, [OWED, REDONE])
        left = {each.place for each in of_run(run, root)}
        returned += [each.path for each in before if each.place not in left]
        if stuck := [each for each in before if each.place in left]:
            tell(
                f"warning: {shown(Path(stuck[0].path))} is in use, so it stays in {shown(Path(stuck[0].place))}",
                "yellow",
            )
    for scratch in stale_scratches(folder):
        if not locks.is_held(scratch, 0):
            Scratch(scratch, tell).put_back()
            shutil.rmtree(scratch)
            returned.append("the files that `verify` or `trace` had changed")
    for path in returned[:_MOST_NAMED]:
        show(f"put back {shown(Path(path))}")
    if returned[_MOST_NAMED:]:
        show(f"put back {len(returned) - _MOST_NAMED} more files")
    return bool(returned)

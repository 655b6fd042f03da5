"""`checkpoints prune`."""

import argparse
import re
import time
from pathlib import Path

from rewriter.cli import set_aside
from rewriter.cli.checkpoints import choosing, display
from rewriter.cli.console import show
from rewriter.errors import DetrainError
from rewriter.outputs import copies
from rewriter.outputs import set_aside as aside
from rewriter.store import NewerFormat, Run, list_runs, location
from rewriter.store.pruning import USERS_FOLDERS, Pruned, prune
from rewriter.workspace.project import find_root, spool_folder
from rewriter.workspace.settings import load_settings

HELP = "free space; by default every run keeps its newest sound checkpoint"

_AWAY = "it was killed while resuming, and holds the script's output files; `detrain-rewrite restore` puts them back"
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="RUN", help="only these runs")
    parser.add_argument("--older-than", metavar="AGE", help="only runs that have not saved for so long: 12h, 30d, 2w")
    parser.add_argument("--keep", type=int, default=1, metavar="N", help="checkpoints that a run keeps (default: 1)")
    whole = parser.add_mutually_exclusive_group()
    whole.add_argument("--finished", action="store_true", help="remove finished runs whole")
    whole.add_argument("--all", action="store_true", help="remove unfinished runs too: they can then not be resumed")
    parser.add_argument("--logs", action="store_true", help="also remove the runs' logs/ folders")
    parser.add_argument("--models", action="store_true", help="also remove the runs' models/ folders")
    parser.add_argument("--set-aside", action="store_true", help="also remove the only copies of files of yours")
    parser.add_argument("-n", "--dry-run", action="store_true", help="say what would go, and remove nothing")


def main(args: argparse.Namespace) -> int:
    if args.keep < 1:
        raise DetrainError("--keep must be at least 1; use --finished or --all to remove whole runs")
    cutoff = None if args.older_than is None else time.time() - _seconds(args.older_than)
    freed = 0
    for run in choosing.runs(args.runs):
        whole = args.all or (args.finished and run.record.get("state") == "finished")
        try:
            if cutoff is not None and _last_saved(run) > cutoff:
                continue
            result = _prune(run, 0 if whole else args.keep, args)
            if not result.skipped and (whole or run.record.get("state") == "finished"):
                _prune_spool(result, args)
        except NewerFormat as error:
            result = Pruned(run, skipped=str(error))
        freed += result.freed
        _report(result, "would remove" if args.dry_run else "removed")
    if (spool := location.spool_at(choosing.home())) and not args.runs:
        freed += spool.sweep(really=not args.dry_run)
    show(f"{'would free' if args.dry_run else 'freed'} {display.size(freed)}" if freed else "nothing to free")
    return 0


def _prune(run: Run, keep: int, args: argparse.Namespace) -> Pruned:
    if aside.is_away(run.folder) and not run.is_live():
        return Pruned(run, skipped=_AWAY)
    root = find_root(Path.cwd())
    return prune(
        run,
        keep=keep,
        folders=[name for name in USERS_FOLDERS if getattr(args, name)],
        annexes=aside.other_folders(run.folder, root),
        spared=[] if args.set_aside else [Path(each.place) for each in set_aside.of_run(run, root)],
        then=copies.prune,
        dry_run=args.dry_run,
    )


def _prune_spool(result: Pruned, args: argparse.Namespace) -> None:
    """A run in a bucket will not be resumed, so this project's copy of it can go, which alone has its journal."""
    if spool := location.spool_at(choosing.home()):
        root = find_root(Path.cwd())
        for run in list_runs(spool_folder(spool.url, root, load_settings(root).spool)):
            if run.folder.name == result.run.folder.name:
                local = _prune(run, 0, args)
                result.journal, result.spared = local.journal, local.spared


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip())
    if match is None:
        raise DetrainError(f"--older-than {text!r} is not an age; write a number and a unit, such as 12h, 30d or 2w")
    return float(match[1]) * _UNITS[match[2]]


def _last_saved(run: Run) -> float:
    return max([run.created, *(checkpoint.time or 0 for checkpoint in run.checkpoints())])


def _report(result: Pruned, verb: str) -> None:
    name = display.plain(result.run.folder.name)
    if result.skipped:
        show(f"{name}: left alone: {result.skipped}")
        return
    gone = ["the run"] if result.whole else []
    if result.checkpoints:
        gone.append(display.counted(len(result.checkpoints), "checkpoint"))
    if result.uploads:
        gone.append(display.counted(result.uploads, "abandoned upload"))
    if result.journal:
        gone.append("journal/")
    gone += [f"{folder}/" for folder in result.users_folders]
    if gone or result.freed:
        kept = f"; kept checkpoint {display.plain(result.kept)}" if result.kept else ""
        show(f"{name}: {verb} {', '.join(gone) or 'leftovers'}, {display.size(result.freed)}{kept}")
    if result.spared:
        files = display.counted(result.spared, "set-aside file")
        show(f"{name}: kept {files} with no other copy (`status` lists what is there; --set-aside removes it)")
    for left in result.left:
        reason = f"--{left} removes it" if left in USERS_FOLDERS else "it is not ours"
        show(f"{name}: kept {display.plain(left)} ({reason})")

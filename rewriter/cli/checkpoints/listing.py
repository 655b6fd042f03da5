"""`checkpoints list`."""

import argparse
import shlex
from typing import Any

from rewriter.cli.checkpoints import choosing, display
from rewriter.cli.console import show
from rewriter.store import Checkpoint, NewerFormat, Run, location, names
from rewriter.store.pruning import size_on_disk

HELP = "list the runs and their checkpoints, newest first"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="RUN", help="only these runs")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    found = [(run, *_checkpoints(run)) for run in choosing.runs(args.runs)]
    if args.json:
        runs = [
            describe_run(run) | {"problem": problem, "checkpoints": list(map(describe_checkpoint, checkpoints))}
            for run, checkpoints, problem in found
        ]
        display.as_json({"folder": location.shown(choosing.home()), "runs": runs})
    elif not found:
        show(choosing.nothing_stored())
    else:
        for index, each in enumerate(found):
            if index:
                show("")
            _print_run(*each)
    return 0


def describe_run(run: Run) -> dict[str, Any]:
    return {
        "run": run.folder.name,
        "folder": location.shown(run.folder),
        **{key: run.record.get(key) for key in ("name", "script", "args", "seed", "ranks")},
        "state": "running" if run.is_live() else run.record.get("state"),
        "created": display.timestamp(run.created),
        "bytes": size_on_disk(run.folder),
        "set_aside": sorted({entry.number for entry in names.scan(run.folder / names.FOLDER) if entry.kind == "aside"}),
    }


def describe_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "number": checkpoint.number,
        "path": location.shown(checkpoint.path),
        "step": checkpoint.meta.get("step"),
        "position": checkpoint.meta.get("position"),
        "saved": display.timestamp(checkpoint.time),
        "bytes": checkpoint.size(),
        "problem": checkpoint.problem and location.shown(checkpoint.problem),
    }


def headline(facts: dict[str, Any]) -> str:
    command = shlex.join(map(str, [facts["script"] or "?", *(facts["args"] or ())]))
    notes = [facts["state"], display.size(facts["bytes"])]
    notes += [f"seed {facts['seed']}"] if facts["seed"] is not None else []
    notes += [f"{facts['ranks']} ranks"] if facts["ranks"] not in (None, 1) else []
    notes += [f"named {facts['name']}"] if facts["name"] else []
    return display.plain(f"{facts['run']}  {command}  ({display.plain(notes)})")


def _checkpoints(run: Run) -> tuple[list[Checkpoint], str | None]:
    try:
        return run.checkpoints(), None
    except NewerFormat as error:
        return [], str(error)


def _print_run(run: Run, checkpoints: list[Checkpoint], problem: str | None) -> None:
    facts = describe_run(run)
    show(headline(facts), "bold")
    rows = [
        (
            each.number,
            each.meta.get("step"),
            display.age(each.time),
            display.size(each.size()),
            f"damaged: {location.shown(each.problem)}" if each.problem else each.meta.get("position"),
        )
        for each in checkpoints
    ]
    if rows:
        display.table(("number", "step", "saved", "size", "position"), rows, right=("number", "step", "size"))
    else:
        show(f"  {problem or 'no checkpoints'}", "yellow" if problem else None)
    if facts["set_aside"]:
        show(f"  set aside until `checkpoints prune`: {display.plain(facts['set_aside'])}")

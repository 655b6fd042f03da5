"""From the command that was typed to the run that is replayed."""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from rewriter import credentials, debug
from rewriter.cli.checkpoints import choosing
from rewriter.cli.options import config_of
from rewriter.cli.runs import title
from rewriter.diagnose.replay import past
from rewriter.diagnose.replay.copying import fetch_records
from rewriter.diagnose.replay.shelter import Subject
from rewriter.errors import DetrainError
from rewriter.launch.config import LaunchConfig
from rewriter.launch.target import Target, locate_module
from rewriter.script import calls
from rewriter.store import Run, list_runs, location
from rewriter.workspace.paths import real, shown
from rewriter.workspace.project import find_root
from rewriter.workspace.settings import load_settings


@contextlib.contextmanager
def chosen(args: argparse.Namespace, target: Target) -> Iterator[Subject]:
    """Surround the replay, since a bucket has to stay open for it."""
    scripts = _scripts(target)
    here = (script for script in scripts if script.is_relative_to(real(find_root(Path.cwd()))))
    root = find_root(next(here, next(iter(scripts), Path.cwd())))
    with choosing.opened(args.run, root=root):
        if not (target.entry or any(_is_of(run, scripts, root) for run in list_runs(choosing.home()))):
            scripts = {}  # The command hides its script, as a shell script does.
        run = _named(args.run, scripts, root) if args.run else _newest(scripts, root)
        run.check_format()
        fetch_records(run)
        script, recorded = real(root / run.record["script"]), run.record.get("args", [])
        if args.run and target.entry and not target.args and not run.record.get("args_hash"):
            target = dataclasses.replace(target, command=[*target.command, *recorded], args=recorded)
        # An instrumented script has the run's loops. To look for more could change the count of steps.
        config = LaunchConfig(only=str(script)) if _is_instrumented(script) else config_of(args, target)
        given = {"DETRAIN_SEED": run.record.get("asked_seed"), "DETRAIN_RUN": run.record.get("name")}
        environment = {name: "" if value is None else str(value) for name, value in given.items()}
        yield Subject(run, root, target, config, environment)


def _scripts(target: Target) -> dict[Path, list[str]]:
    """Return the script with its arguments. Under a launcher, that is any word of the command that could be one."""
    if target.entry:
        return {real(target.entry): target.args}
    found = {}
    for index, word in enumerate(target.command):
        is_module = target.command[index - 1] in ("-m", "--module")
        path = Path(word) if word.endswith(".py") else locate_module(word) if is_module else None
        if path and path.is_file() and "site-packages" not in real(path).parts:
            found[real(path)] = target.command[index + 1 :]
    return found


def _is_of(run: Run, scripts: dict[Path, list[str]], root: Path) -> bool:
    return "script" in run.record and (not scripts or real(root / run.record["script"]) in scripts)


def _named(typed: str, scripts: dict[Path, list[str]], root: Path) -> Run:
    run = _best(choosing.runs([typed]))
    if not _is_of(run, scripts, root):
        raise DetrainError(f"{typed} is a run of {run.record.get('script')}", "give that script")
    return run


def _newest(scripts: dict[Path, list[str]], root: Path) -> Run:
    own, name = [run for run in choosing.runs([]) if _is_of(run, scripts, root)], load_settings(root).run
    if not own:
        what = f"of {shown(next(iter(scripts)))} " if scripts else ""
        where = location.shown(choosing.home())
        raise DetrainError(f"there is no run {what}in {where}", "train first, or set CKPT_DIR if it is kept elsewhere")

    def is_same(run: Run) -> bool:
        if name or not scripts:
            return not name or run.record.get("name") == name
        arguments = scripts[real(root / run.record["script"])]
        return run.record.get("args") == credentials.to_show(arguments, os.environ)

    if not (same := list(filter(is_same, own))):
        what = f"the name {name}" if name else "these arguments"
        raise DetrainError(f"no run has {what}; the newest is {title(own[0])}", "give its command, or name it by --run")
    return _best(same)


def _best(runs: list[Run]) -> Run:
    """Return the newest. One that has only just begun, or that failed in its set-up, has nothing to replay."""
    return next((run for run in runs if "identity" in run.record or past.extent(run).done), runs[0])


def _is_instrumented(script: Path) -> bool:
    with debug.suppress(OSError):
        return calls.seem_present(script.read_bytes())
    return False

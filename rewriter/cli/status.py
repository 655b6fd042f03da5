"""`detrain-rewrite status`: the instrumented files, the runs that can be resumed, and what is set aside."""

import argparse
import os
from pathlib import Path

from rewriter.cli import set_aside
from rewriter.cli.console import show
from rewriter.cli.runs import is_finished, prospects, self_check, title
from rewriter.script.remove import is_instrumented
from rewriter.store import Run, list_runs, location
from rewriter.workspace.legacy import listed_path
from rewriter.workspace.locate import entries_here, folders_here, root_for
from rewriter.workspace.manifest import Entry, Manifest, digest
from rewriter.workspace.paths import shown
from rewriter.workspace.project import bucket_url, find_root
from rewriter.workspace.settings import load_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  detrain-rewrite status"


def main(args: argparse.Namespace) -> int:
    load_settings(find_root(Path.cwd()))
    folders = folders_here()
    files = []
    for folder in folders:
        manifest, root = Manifest(folder), root_for(folder, Path.cwd())
        files += [f"{shown(entry.path)}: {_state(entry)}" for entry in entries_here(manifest, root)]
        for line in manifest.unhashed:
            path = listed_path(line, root)
            files.append(f"{shown(path)}: listed with no hashes" if path else f"{line}: outside this project")
    _section("Files", files, "No file is listed as instrumented.")

    if bucket_url():
        with location.viewing(find_root(Path.cwd())) as home:
            _show_runs(list_runs(home))
    else:
        _show_runs([run for folder in folders for run in list_runs(folder)])
    if aside := [line for folder in folders for line in set_aside.lines(folder, root_for(folder, Path.cwd()))]:
        _section("Your files in our folder", aside, "")
    return 0


def _show_runs(runs: list[Run]) -> None:
    unfinished = [f"{title(run)}: {prospects(run)}" for run in runs if not is_finished(run)]
    _section("Unfinished runs", unfinished, "No run is unfinished.")
    if finished := len(runs) - len(unfinished):
        show(f"{finished} finished; `detrain-rewrite checkpoints list` shows all runs.")
    if checks := [f"{title(run)}: {found}" for run in runs if (found := self_check(run))]:
        _section("Resumes", checks, "")


def _state(entry: Entry) -> str:
    if not os.path.isfile(entry.path):
        return "gone"
    data = entry.path.read_bytes()
    if not is_instrumented(data):
        return "no longer holds our calls; `detrain-rewrite restore` clears its backups"
    return "instrumented" if digest(data) in entry.written else "instrumented, edited since"


def _section(heading: str, lines: list[str], otherwise: str) -> None:
    show(f"{heading}:" if lines else otherwise, "bold" if lines else None)
    for line in lines:
        show(f"  {line}")

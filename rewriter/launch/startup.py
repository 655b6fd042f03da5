"""Called as each Python process starts: decide whether it runs a script to rewrite, and if so install the loader."""

import os
import sys
from pathlib import Path

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.launch.config import VARIABLE, LaunchConfig


def install() -> None:
    config = LaunchConfig.received()
    if config is None:
        return
    if config.scratch:
        from rewriter.launch import guard

        guard.install(config.scratch)
    entry = _own_entry()
    if entry is None:
        # A worker of multiprocessing starts with `-c`, and will import its parent's script and modules again.
        if config.entry is None or sys.argv[0] != "-c":
            return
    elif str(entry) != config.entry:
        if config.only is not None or not _is_wanted(config, entry) or not _covers(config, entry):
            debug.log(f"{entry} is not a script that this launch rewrites")
            return
        os.environ[VARIABLE] = config.encoded()

    from rewriter.launch.loader import Loader

    debug.log(f"rewriting in memory: {', '.join(config.files)}")
    Loader(config).install()


def _own_entry() -> Path | None:
    first = sys.argv[0]
    if first == "-m":
        from rewriter.launch.target import locate_module

        word = sys.orig_argv[-len(sys.argv)]
        path = locate_module(word.partition("m")[2] if word.startswith("-") else word)
    else:
        path = None if first in ("", "-", "-c") else Path(first, "__main__.py") if os.path.isdir(first) else Path(first)
    return Path(os.path.realpath(path)) if path and path.is_file() else None


def _is_wanted(config: LaunchConfig, entry: Path) -> bool:
    """Tell whether this is the user's script. A library's program may be a launcher, unless its loop is named."""
    from rewriter.workspace.paths import in_environment
    from rewriter.workspace.programs import program_at

    if program := program_at(entry):
        packages = {name.partition(":")[0].partition(".")[0] for name in config.functions}
        return program.package != "rewriter" and (program.home is not None or program.package in packages)
    theirs = (Path(os.__file__).parent, Path(__file__).parents[1])
    return not in_environment(entry) and not any(entry.is_relative_to(os.path.realpath(folder)) for folder in theirs)


def _covers(config: LaunchConfig, entry: Path) -> bool:
    from rewriter.launch.loader import plan

    try:
        reason = None if plan(config, entry) else "no training loop was found in it (--loop FILE:LINE names one)"
    except DetrainError as error:
        reason = str(error)
    if reason and entry.suffix == ".py":
        print(f"detrain: {entry.name} runs as it is, neither seeded nor saved: {reason}", file=sys.stderr)
    return reason is None

"""The scripts and loops that a command line names, for `scan` and `instrument`."""

import argparse
import atexit
import contextlib
import gc
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from rewriter import collector
from rewriter.cli.console import tell
from rewriter.errors import DetrainError
from rewriter.script.text import Source, read_bytes
from rewriter.source.finder import Finding
from rewriter.source.modules import Library
from rewriter.source.plan import Place, Survey, parse_place, survey
from rewriter.workspace.folders import walk
from rewriter.workspace.paths import in_environment, is_environment, is_project, is_python, real, shown
from rewriter.workspace.project import checkpoint_folder, find_root
from rewriter.workspace.settings import is_function_name, load_settings

TRACE_VERSION = 1


@dataclass(frozen=True)
class Named:
    """The loops that --loop and --from-trace name."""

    places: dict[Path, list[Place]]  # by script
    functions: list[str]  # each as package.module:Class.method


@dataclass(frozen=True)
class Script:
    """A file that may be a training script, and the root of its project."""

    path: Path
    root: Path
    is_named: bool  # rather than met in a folder, where it may as well be a module

    def survey(self, named: Named, library: Library) -> Survey:
        loops, functions = named.places.get(self.path, []), [*named.functions, *load_settings(self.root).loop]
        found = survey(
            self.path, root=self.root, loops=loops, library=library, is_known_script=self.is_named, functions=functions
        )
        return found if self.is_named or found.findings else replace(found, functions=())


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Syntax trees are many small objects with no cycles, so searching them for garbage only takes time."""
    atexit.register(gc.freeze)  # nor is there any need for the search at exit
    with collector.paused():
        yield


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="a script, or a folder of them")
    add_loop_options(parser)


def add_loop_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--loop",
        action="append",
        default=[],
        metavar="FILE:LINE",
        help="a training loop that is not found, or a library's as package.module:Class.method (repeatable)",
    )
    parser.add_argument(
        "--from-trace", nargs="?", const="", metavar="FILE", help="add the loops that `detrain-rewrite trace` saw"
    )


def given_paths(args: argparse.Namespace) -> list[Path]:
    if args.from_trace and is_python(args.from_trace):  # `--from-trace train.py` names the script, not the trace
        args.paths, args.from_trace = [*args.paths, Path(args.from_trace)], ""
    if not args.paths:
        raise DetrainError("no PATH was given; name a script, such as train.py, or a folder")
    return list(args.paths)


def find_scripts(paths: Iterable[Path], *, are_named: bool = True) -> list[Script]:
    scripts: dict[Path, Script] = {}
    for path in paths:
        root = real(find_root(path))
        if in_environment(real(path)) or (is_environment(path) and not is_project(path)):
            raise DetrainError(f"{path} is part of an installed environment; give your own code")
        if path.is_dir():
            for file in walk(path):
                own_root = find_root(file)
                scripts.setdefault(file, Script(file, own_root if is_project(own_root) else root, is_named=False))
            continue
        data = read_bytes(path, str(path))
        is_script = (
            is_python(path.name) or not path.suffix or (b"python" in data.partition(b"\n")[0] and data[:2] == b"#!")
        )
        if not is_script or ".orig" in path.suffix:
            if path.suffix == ".ipynb" or b"\0" in data:
                Source(data, str(path))  # which has more to say of these
            raise DetrainError(f"{path} is not a Python script; give the .py file that you run")
        scripts[real(path)] = Script(real(path), root, are_named)
    return list(scripts.values())


def named_loops(args: argparse.Namespace, scripts: Sequence[Script]) -> Named:
    places: dict[Path, list[Place]] = {script.path: [] for script in scripts}
    functions = list(filter(is_function_name, args.loop))
    for text in (text for text in args.loop if text not in functions):
        place = parse_place(text, scripts[0].path if scripts else None)
        owners = [place[0]] if place[0] in places else [script.path for script in scripts if script.is_named]
        if not owners:
            raise DetrainError(f"--loop {text} is in none of these scripts; name the script that runs it")
        for owner in owners:
            places[owner].append(place)
    if args.from_trace is not None and scripts:
        file = Path(args.from_trace or checkpoint_folder(scripts[0].root) / "trace" / "loops.json")
        traced, loops, seen = _read_trace(file)
        if traced not in places:
            raise DetrainError(
                f"{shown(file)} is a trace of {shown(traced)}; run `detrain-rewrite trace` on this script"
            )
        places[traced] += loops
        functions += seen
    return Named(places, functions)


def _read_trace(file: Path) -> tuple[Path, list[Place], list[str]]:
    if not os.path.isfile(file):
        raise DetrainError(f"there is no trace at {shown(file)}; run `detrain-rewrite trace SCRIPT` first")
    try:
        trace = json.loads(file.read_bytes())
        if trace["version"] > TRACE_VERSION:
            raise DetrainError(f"{shown(file)} has version {trace['version']}, which is newer; upgrade detrain-rewrite")
        loops = [(real(Path(loop["file"])), int(loop["line"])) for loop in trace["loops"]]
        return real(Path(trace["script"])), loops, list(filter(is_function_name, map(str, trace.get("functions", ()))))
    except (ValueError, KeyError, TypeError):
        raise DetrainError(f"{shown(file)} is not a trace; run `detrain-rewrite trace SCRIPT` again") from None


def describe(finding: Finding) -> str:
    if finding.role == "trainer":
        return "call of a trainer"
    return f"{finding.site.kind} loop, {'around training' if finding.role == 'outer' else 'of training steps'}"


def warn_of_obstacles(surveys: Sequence[Survey], findings: Iterable[Finding]) -> None:
    for name in dict.fromkeys(name for one in surveys for name in one.functions):
        if not find_spec(package := name.partition(":")[0].partition(".")[0]):
            tell(f"warning: {package} is not installed here, so the loop of {name} will not be saved", "yellow")
    for reason in dict.fromkeys(reason for one in surveys for reason in one.unread):
        tell(f"warning: an imported module was not searched for loops: {reason}", "yellow")
    for finding in findings:
        if finding.obstacle:
            where = f"{shown(finding.file)}:{finding.site.line}"
            what = "call" if finding.site.kind == "call" else "loop"
            tell(
                f"warning: {where}: seeded, but the runtime cannot resume inside this {what}: {finding.obstacle}",
                "yellow",
            )

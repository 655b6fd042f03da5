"""The arguments that `run`, `verify`, `trace`, `replay` and `doctor` have in common."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from rewriter import debug
from rewriter.cli.scripts import Script, find_scripts, named_loops, warn_of_obstacles
from rewriter.errors import DetrainError
from rewriter.launch.config import LaunchConfig
from rewriter.launch.target import Target
from rewriter.source.modules import Library
from rewriter.source.plan import parse_place
from rewriter.workspace.paths import real, shown
from rewriter.workspace.programs import program_at
from rewriter.workspace.project import find_root
from rewriter.workspace.settings import is_function_name, load_settings, parse_seed


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = kind(text)
        except ValueError:
            debug.swallowed()
            number = 0
        if not 0 < number < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number above 0")
        return number

    return parse


def add_target(parser: argparse.ArgumentParser, *, launchers: bool) -> None:
    """Add this last. Whatever follows the script is the script's, as with `python`."""
    forms = ["SCRIPT [ARGS...]", "-m MODULE [ARGS...]", "PROGRAM [ARGS...]", *["-- COMMAND..."] * launchers]
    parser.usage = "\n       ".join(f"%(prog)s [OPTIONS] {form}" for form in forms)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def target_of(args: argparse.Namespace) -> Target:
    if args.module:
        return Target.of_module(args.module[0], [*args.module[1:], *args.words])
    if args.words[:1] == ["--"] and args.words[1:]:
        if args.words[1].endswith(".py") and not Target.is_program(args.words[1]):
            args.words = args.words[1:]
        else:
            return Target(args.words[1:], None, args.words[2:])
    if args.words in ([], ["--"]):
        raise DetrainError("no script is named; give the one that you would give to python, then its arguments")
    target = Target.of_script(args.words[0], args.words[1:])
    if not (target.entry and program_at(target.entry)):
        find_scripts([target.entry or Path()] if Path(args.words[0]).is_dir() else [Path(args.words[0])])
    return target


def add_rewrite_options(parser: argparse.ArgumentParser, *, with_seed: bool = True) -> None:
    parser.set_defaults(seed=None)
    if with_seed:
        parser.add_argument("--seed", metavar="N", help="the seed, or `random` (default 42)")
    parser.add_argument("--loop", action="append", default=[], metavar="FILE:LINE", help="as for `instrument`")
    # Unlike that of `instrument` it takes no file, which could not be told from the script.
    parser.add_argument("--from-trace", action="store_const", const="", help="add the loops that `trace` last saw")


def config_of(
    args: argparse.Namespace, target: Target, *, every: str | None = None, seed_only: bool = False
) -> LaunchConfig:
    """Say what to rewrite. All that can be refused is refused here, in one line, before anything runs."""
    seed = None if args.seed is None else parse_seed(args.seed)
    load_settings(find_root(target.entry or Path.cwd()), seed=seed, every=every)
    config = LaunchConfig(seed=seed, every=every, seed_only=seed_only)
    if target.entry is None:
        if args.from_trace is not None:
            raise DetrainError("--from-trace needs a script; with `--`, name the loops with --loop FILE:LINE")
        config.functions = list(filter(is_function_name, args.loop))
        places = [parse_place(text) for text in args.loop if text not in config.functions]
        config.loops = [f"{path}:{line}" for path, line in places]
        for path, _ in places:
            if not path.is_file():
                raise DetrainError(f"--loop names {shown(path)}, which is not there; check the path")
        return config
    if program_at(target.entry):
        script = Script(real(target.entry), real(find_root(target.entry)), is_named=True)
    else:
        (script,) = find_scripts([target.entry])
    named, library = named_loops(args, [script]), Library()
    config.only, config.functions = str(script.path), named.functions
    config.loops = [f"{path}:{line}" for path, line in named.places[script.path]]
    survey = script.survey(named, library)
    if not seed_only:
        warn_of_obstacles([survey], survey.findings)
    if not config.adopt(survey, library):
        name = shown(script.path)
        raise DetrainError(
            f"no training loop found in {name}; name one with --loop FILE:LINE, "
            f"or find it with `detrain-rewrite trace {name}` and add --from-trace"
            + (", or pass --seed-only" if hasattr(args, "seed_only") else "")
        )
    return config

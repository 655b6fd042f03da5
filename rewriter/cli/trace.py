"""`detrain-rewrite trace`: the loops, loaders, updates and calls of a script, as they really ran."""

import argparse
from pathlib import Path

from rewriter.cli.console import show, tell
from rewriter.cli.options import add_target, positive, target_of
from rewriter.diagnose.tracing.runner import Request, trace_script
from rewriter.errors import DetrainError
from rewriter.workspace.paths import shown

EXAMPLES = """\
examples:
  detrain-rewrite trace train.py --lr 0.1
  detrain-rewrite trace --call models.Block.forward --call torch.nn.functional.dropout train.py
  detrain-rewrite trace --ops --opaque torch.nn.MultiheadAttention --steps 2 train.py"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = Request()
    parser.add_argument(
        "--steps",
        type=positive(int),
        default=default.steps,
        metavar="N",
        help="how many to watch (default %(default)s)",
    )
    parser.add_argument(
        "--seconds", type=positive(float), default=default.seconds, metavar="S", help="a limit (default %(default)s)"
    )
    parser.add_argument(
        "--call", action="append", default=[], metavar="NAME", help="also record module.Class.method (repeatable)"
    )
    parser.add_argument("--ops", action="store_true", help="record every tensor operation")
    parser.add_argument(
        "--opaque", action="append", default=[], metavar="CLASS", help="record nothing inside module.Class (repeatable)"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="the trace file (default CKPT_DIR/trace/trace.json)"
    )
    add_target(parser, launchers=False)
    parser.epilog = EXAMPLES


def main(args: argparse.Namespace) -> int:
    target = target_of(args)
    if target.entry is None:
        raise DetrainError("trace watches one process and takes no launcher; give it the script")
    if args.output and (args.output.is_dir() or not args.output.parent.is_dir() or args.output.suffix != ".json"):
        raise DetrainError(f"--output {args.output} will not do; name a .json file in a folder that exists")
    tell(f"watching {args.steps} steps of {shown(target.entry)}")
    outcome = trace_script(
        target, Request(args.steps, args.seconds, args.call, args.opaque, args.ops), tell, args.output
    )
    show(outcome.summary)
    if outcome.failure:
        raise DetrainError(f"the script failed while it was traced ({outcome.failure}); mend that first")
    if outcome.functions:
        flags = " ".join(f"--loop {name}" for name in outcome.functions)
        tell(
            f"`detrain-rewrite instrument {shown(target.entry)} {flags}` saves the library's loop, as does --from-trace"
        )
    elif outcome.has_loops:
        tell(f"`detrain-rewrite instrument {shown(target.entry)} --from-trace` wraps these loops")
    else:
        tell("if the script trains in another process, or by means that we do not know, name its loop with --loop")
    return 0

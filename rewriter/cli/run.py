"""`detrain-rewrite run`: all of the product, with no file touched."""

import argparse
import os
import signal
import subprocess
import sys

from rewriter.cli.options import add_rewrite_options, add_target, config_of, target_of
from rewriter.errors import DetrainError

EXAMPLES = """\
examples:
  detrain-rewrite run train.py --lr 0.1
  detrain-rewrite run --every 200steps -m project.train
  detrain-rewrite run --loop library.engine:Trainer.fit library-train config.yaml
  detrain-rewrite run -- torchrun --nproc-per-node 4 train.py"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rewrite_options(parser)
    parser.add_argument("--every", metavar="INTERVAL", help="how often to save: 90s, 5m or 200steps (default 5m)")
    parser.add_argument("--seed-only", action="store_true", help="make it repeatable, and wrap no loop")
    add_target(parser, launchers=True)
    parser.epilog = EXAMPLES


def main(args: argparse.Namespace) -> int:
    target = target_of(args)
    env = config_of(args, target, every=args.every, seed_only=args.seed_only).environment(os.environ)
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        if os.name != "posix":
            return _wait_for(target.command, env)
        # Python ignores these for its own sake, and a shell script would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        # With nothing between the script and whoever started us, signals and the exit status need no passing on.
        os.execvpe(target.command[0], target.command, env)
    except FileNotFoundError:
        raise DetrainError(f"there is no program {target.command[0]!r}; check the command after `--`") from None


def _wait_for(command: list[str], env: dict[str, str]) -> int:
    process = subprocess.Popen(command, env=env)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The console gives Ctrl-C to the script too.
    return process.wait()

"""`checkpoints`: looking after what is stored. It reads JSON and raw tensors, and never unpickles."""

import argparse

from rewriter.cli.checkpoints import choosing, export, listing, prune, show

_ACTIONS = {"list": listing, "show": show, "export": export, "prune": prune}

_EXAMPLES = """\
examples:
  detrain-rewrite checkpoints list                  every run, with its checkpoints
  detrain-rewrite checkpoints show                  the variables in the newest checkpoint
  detrain-rewrite checkpoints export model          write model.safetensors
  detrain-rewrite checkpoints prune --dry-run       what could be freed

RUN is a run's folder name or the start of it, its DETRAIN_RUN name, or its path or URL.
CHECKPOINT is RUN for its newest, RUN:NUMBER, or the path or URL of a checkpoint."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    actions = parser.add_subparsers(dest="action", required=True, metavar="{" + ",".join(_ACTIONS) + "}")
    for name, module in _ACTIONS.items():
        action = actions.add_parser(
            name, help=module.HELP, description=f"{module.HELP.capitalize()}.", allow_abbrev=False
        )
        module.add_arguments(action)


def main(args: argparse.Namespace) -> int:
    with choosing.opened(*getattr(args, "runs", ()), getattr(args, "checkpoint", None)):
        return int(_ACTIONS[args.action].main(args))

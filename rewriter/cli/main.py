"""The entry point. Only the module of the command that is run gets imported."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from rewriter import __version__, debug
from rewriter.cli.console import tell
from rewriter.errors import DetrainError

PROGRAM = "detrain-rewrite"

COMMANDS = {
    "instrument": "rewrite a script so that it is repeatable and resumable",
    "restore": "take our calls out again",
    "status": "show the instrumented files, and the runs that can be resumed",
    "check": "exit 1 if a file is instrumented or is one of our backups",
    "scan": "show the training loops found, and the evidence for each",
    "run": "run a script with the rewrite done in memory",
    "verify": "prove that a script repeats and resumes to the same bits",
    "trace": "watch a few steps, and report the loops, loaders and updates",
    "replay": "run past steps of a run again, to print or debug them, and change nothing",
    "checkpoints": "list, show, export or prune what is stored",
    "doctor": "show what is installed, and what it was built with",
}

EXAMPLES = f"""\
examples:
  {PROGRAM} instrument train.py   make it repeatable and resumable
  python train.py                       kill it, run it again, and it goes on
  {PROGRAM} restore               put the source back

`{PROGRAM} COMMAND --help` shows a command's options.
Exit status: 0 success, 1 a finding (check, verify), 2 an error."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DetrainError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")  # a path need not fit the terminal's encoding
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader (`| head`) has gone; keep the interpreter's last flush from complaining too.
        debug.swallowed()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except DetrainError as error:
        return _fail(str(error))
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _fail(f"{where}{error.strerror or error}; mend that and run the command again")
    except KeyboardInterrupt:
        debug.swallowed()
        return 130


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] not in COMMANDS:
        return _without_command(argv)
    name = argv[0]
    command = importlib.import_module(f"rewriter.cli.{name}")
    parser = _Parser(
        prog=f"{PROGRAM} {name}",
        description=f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    return int(command.main(parser.parse_args(argv[1:])))


def _without_command(argv: list[str]) -> int:
    if argv and argv[0] == "help":
        return _dispatch([*argv[1:2], "--help"])
    if argv and not argv[0].startswith("-"):
        import difflib

        nearest = difflib.get_close_matches(argv[0], COMMANDS, n=1)
        guess = f"instrument {argv[0]}" if argv[0].endswith(".py") else "".join(nearest)
        remedy = f"did you mean `{PROGRAM} {guess}`?" if guess else f"see `{PROGRAM} --help`"
        raise DetrainError(f"there is no command {argv[0]!r}; {remedy}")
    table = "\n".join(f"  {name:<13}{text}" for name, text in COMMANDS.items())
    parser = _Parser(
        prog=PROGRAM,
        usage=f"{PROGRAM} [--version] COMMAND [OPTIONS]",
        description=f"Make a training script deterministic and resumable to the same bits.\n\ncommands:\n{table}",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    parser.parse_args(argv)
    parser.print_help(sys.stderr)
    return 2


def _fail(message: str) -> int:
    tell(f"{PROGRAM}: error: {' '.join(message.splitlines())}", "red")
    return 2

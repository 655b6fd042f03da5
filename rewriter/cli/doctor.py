"""`detrain-rewrite doctor`: what is installed, and what it was built with."""

import argparse
import json
from pathlib import Path
from typing import Any

from rewriter.cli.console import show
from rewriter.cli.options import positive
from rewriter.diagnose.child import signals_as_interrupts
from rewriter.diagnose.doctor import examine
from rewriter.diagnose.doctor.frameworks import FRAMEWORKS
from rewriter.diagnose.table import table
from rewriter.errors import DetrainError
from rewriter.workspace.project import find_root

_COLLECTIVES = ("MPI", "Gloo", "NCCL")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="FRAMEWORK", help=f"any of {', '.join(FRAMEWORKS)}; default: all")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--timeout", type=positive(float), default=120, metavar="SECONDS", help="for each framework (default: 120)"
    )
    parser.epilog = "examples:\n  detrain-rewrite doctor\n  detrain-rewrite doctor --json torch"


def main(args: argparse.Namespace) -> int:
    names = tuple(dict.fromkeys(name.lower().replace("pytorch", "torch") for name in args.names or FRAMEWORKS))
    for name in names:
        if name not in FRAMEWORKS:
            raise DetrainError(f"doctor does not know {name!r}; name any of {', '.join(FRAMEWORKS)}")
    with signals_as_interrupts():
        report = examine(find_root(Path.cwd()), limit=args.timeout, names=names)
    if args.json:
        show(json.dumps(report, indent=2))
    else:
        _show(report)
    return 0


def _show(report: dict[str, Any]) -> None:
    python = report["python"]
    show(f"detrain-rewrite {report['detrain_rewrite']}, Python {python['version']} ({python['executable']})")
    show(f"{report['platform']}, {report['cores']} cores\n")
    heading, *rows = table(
        ("framework", "status", "version", "adapter", *_COLLECTIVES, "devices"), map(_row, report["frameworks"])
    )
    show(heading, "bold")
    show("\n".join(rows))
    for one in report["frameworks"]:
        built = {name: value for name, value in one["built_with"].items() if name not in _COLLECTIVES}
        sections = {"built with": built, "threads": one["threads"], "determinism": one["determinism"]}
        if any(sections.values()):
            show(f"\n{one['name']}", "bold")
        for title, facts in sections.items():
            if facts:
                show(f"  {title:<13}{', '.join(f'{name}: {_word(value)}' for name, value in facts.items())}")
    if report["plugins"]:
        heading, *rows = table(("plug-in", "library", "status", "adapter"), map(_plugin_row, report["plugins"]))
        show(f"\n{heading}", "bold")
        show("\n".join(rows))
    folder = report["checkpoint_folder"]
    room = "" if folder["free_bytes"] is None else f", {folder['free_bytes'] / 1e9:.1f} GB free"
    variables = " ".join(f"{name}={value}" for name, value in report["environment"].items())
    show(f"\nenvironment    {variables or 'none of the variables that bear on the bits is set'}")
    show(f"CKPT_DIR       {folder['path']} ({'writable' if folder['writable'] else 'not writable'}{room})\n")
    for problem in report["problems"]:
        show(f"problem: {problem['subject']}: {problem['problem']}", "yellow")
        show(f" remedy: {problem['remedy']}")
    if not report["problems"]:
        show("no problem found", "green")


def _row(one: dict[str, Any]) -> list[str]:
    built = [_word(one["built_with"][name]) if name in one["built_with"] else "" for name in _COLLECTIVES]
    return [one["name"], one["status"], one["version"] or "", one["adapter"] or "", *built, ", ".join(one["devices"])]


def _plugin_row(one: dict[str, Any]) -> list[str]:
    return [one["name"], one["module"], one["status"], one["adapter"] or ""]


def _word(value: object) -> str:
    return "?" if value is None else "yes" if value is True else "no" if value is False else str(value)

"""`detrain-rewrite verify`: proof that a script repeats and resumes to the same bits."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from rewriter.cli.console import show, tell
from rewriter.cli.options import add_rewrite_options, add_target, config_of, positive, target_of
from rewriter.diagnose.scratch import scratch_for
from rewriter.diagnose.verify.comparing import Variable
from rewriter.diagnose.verify.state import GLOBAL_RNG, RNG, VALUE
from rewriter.diagnose.verify.trials import Trials
from rewriter.diagnose.verify.verdict import FailedCheck, ScriptFailed, Verdict, Verification
from rewriter.errors import DetrainError
from rewriter.messages import some
from rewriter.workspace.paths import shown

VERSION = 1
EXAMPLES = """\
examples:
  detrain-rewrite verify train.py --lr 0.1
  detrain-rewrite verify --steps 200 --ignore gpu_load train.py
  detrain-rewrite verify -- torchrun --nproc-per-node 2 train.py"""

_TITLES = {
    "repeat": "not repeatable: two runs",
    "save": "not repeatable: a run that saves and one that does not",
    "resume": "not resumable: a resumed run and an unbroken one",
}
_MOST_NAMES = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive(int), default=20, metavar="N", help="how many to run (default 20)")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="a variable that may differ (repeatable; * is wild)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_rewrite_options(parser)
    add_target(parser, launchers=True)
    parser.epilog = EXAMPLES


def main(args: argparse.Namespace) -> int:
    if args.steps < 2:
        raise DetrainError("a resume needs one step before the kill and one after it; give --steps 2 or more")
    target = target_of(args)
    config, progress = config_of(args, target), _Progress()
    try:
        with scratch_for(target, tell) as scratch:
            try:
                verdict = Verification(Trials(target, config, scratch, progress), args.steps, args.ignore).run()
            finally:
                progress.finish()
    except ScriptFailed as error:
        _tell_output(error.output)
        raise
    if verdict.finding:
        _tell_output(verdict.finding.output)
    if args.json:
        show(json.dumps(_as_json(verdict), indent=2))
    else:
        _show(verdict)
    return int(verdict.finding is not None)


class _Progress:
    """One line for each run, which counts its steps on a terminal."""

    def __init__(self) -> None:
        self._name = self._line = ""

    def __call__(self, name: str, step: int, last: int) -> None:
        if name != self._name:
            self.finish()
            if not sys.stderr.isatty():
                tell(f"{name}, to step {last}")
        self._name, line = name, f"{name}: " + (f"step {step} of {last}" if step else "starting")
        if sys.stderr.isatty() and line != self._line:
            print(f"\r{line:<{len(self._line)}}", end="", file=sys.stderr, flush=True)
            self._line = line

    def finish(self) -> None:
        if self._line:
            print(file=sys.stderr)
        self._line = ""


def _tell_output(output: str) -> None:
    for line in output.splitlines()[-20:]:
        tell(f"  | {line}")


def _show(verdict: Verdict) -> None:
    if finding := verdict.finding:
        _show_finding(finding, verdict)
    else:
        ranks = f" on {verdict.ranks} ranks" * (verdict.ranks > 1)
        show(f"repeatable: two runs agree at each of {verdict.steps} steps{ranks}", "green")
        show(f"resumable: killed, and resumed from step {verdict.resumed_from}, a third agrees with them", "green")
    for reason in dict.fromkeys(verdict.harmless.values()):
        names = [name for name, why in verdict.harmless.items() if why == reason]
        show(f"note: these differ, and were let pass as {reason}: {some(names, _MOST_NAMES)}")
    for warning in verdict.warnings:
        show(f"note: the runtime warned: {warning}", "yellow")


def _show_finding(finding: FailedCheck, verdict: Verdict) -> None:
    if finding.failure:
        show(f"{_TITLES[finding.check].partition(':')[0]}: {finding.failure}", "bold red")
        return
    when = "at the end" if finding.is_end else f"at step {finding.step}" if finding.step else "at step 0, after set-up"
    show(f"{_TITLES[finding.check]} differ {when}" + f" on rank {finding.rank}" * (verdict.ranks > 1), "bold red")
    first, *others = finding.variables
    rows = {"variable": _name(first)}
    if first.counts_as == VALUE:
        rows["variable"] += f" ({' against '.join(value or 'absent' for value in first.values)})"
    if others:
        rows["also"] = some(list(dict.fromkeys(map(_name, others))), _MOST_NAMES)
    if divergence := finding.divergence:
        what = f"the value given to `{divergence.name}`" if divergence.kind == "line" else divergence.name
        rows["operation"] = f"{what} at {shown(Path(divergence.file))}:{divergence.line}"
    else:
        rows["operation"] = f"not found: {finding.unexplained}"
    if finding.cause:
        rows |= {"likely cause": finding.cause.text, "remedy": finding.cause.remedy}
    for title, text in rows.items():
        show(f"  {title:<14}{text}")


def _name(variable: Variable) -> str:
    if variable.scope == GLOBAL_RNG:
        return f"the global generator of {variable.path}"
    path = f"{variable.names[0]}: {variable.label}" if variable.label else variable.path.partition(".@")[0]
    return f"the generator {path}" if variable.counts_as == RNG else path


def _as_json(verdict: Verdict) -> dict[str, Any]:
    finding, difference = verdict.finding, None
    if finding:
        divergence, cause = finding.divergence, finding.cause
        difference = {
            "check": finding.check,
            "step": finding.step,
            "rank": finding.rank,
            "variable": _name(finding.variables[0]) if finding.variables else None,
            "variables": [
                {"name": _name(one), "scope": one.scope, "kind": one.counts_as, "values": one.values}
                for one in finding.variables
            ],
            "operation": divergence
            and {
                "name": divergence.name,
                "kind": divergence.kind,
                "file": shown(Path(divergence.file)),
                "line": divergence.line,
            },
            "cause": cause and dataclasses.asdict(cause) | {"file": cause.file and shown(Path(cause.file))},
            "mishap": finding.failure,
        }
    return {
        "version": VERSION,
        "ok": finding is None,
        "steps": verdict.steps,
        "ranks": verdict.ranks,
        "resumed_from": verdict.resumed_from,
        "difference": difference,
        "harmless": verdict.harmless,
        "warnings": verdict.warnings,
    }

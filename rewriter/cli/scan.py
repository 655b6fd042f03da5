"""`detrain-rewrite scan`: the training loops, and the evidence for each."""

import argparse
import json

from rewriter.cli.console import show, tell
from rewriter.cli.scripts import (
    add_script_arguments,
    collector_paused,
    describe,
    find_scripts,
    given_paths,
    named_loops,
    warn_of_obstacles,
)
from rewriter.source.finder import Finding
from rewriter.source.modules import Library
from rewriter.workspace.paths import shown
from rewriter.workspace.settings import load_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.epilog = "examples:\n  detrain-rewrite scan train.py\n  detrain-rewrite scan --json experiments/"


@collector_paused()
def main(args: argparse.Namespace) -> int:
    library = Library()
    scripts = find_scripts(given_paths(args))
    for root in {script.root for script in scripts}:
        load_settings(root)
    named = named_loops(args, scripts)
    surveys = [script.survey(named, library) for script in scripts]
    findings = list({(one.file, one.site): one for survey in surveys for one in survey.findings}.values())
    if args.json:
        show(json.dumps({"loops": [_as_json(finding) for finding in findings]}, indent=2))
    else:
        for finding in findings:
            evidence = finding.evidence
            through = f", through {' > '.join(evidence.through)}" if evidence.through else ""
            show(f"{shown(finding.file)}:{finding.site.line}: {describe(finding)}", "bold")
            show(f"    {evidence.rule}: {evidence.text}  ({shown(evidence.file)}:{evidence.line}{through})")
            if finding.obstacle:
                show(f"    cannot be resumed: {finding.obstacle}", "yellow")
        for name in dict.fromkeys(name for survey in surveys for name in survey.functions):
            show(f"{name}: a library's loop, which is wrapped in memory", "bold")
        if not any(survey.has_training for survey in surveys):
            tell("no training loop found; name one with --loop FILE:LINE, or watch a run with `detrain-rewrite trace`")
    warn_of_obstacles(surveys, findings if args.json else [])
    return 0


def _as_json(finding: Finding) -> dict[str, object]:
    evidence = finding.evidence
    return {
        "file": shown(finding.file),
        "line": finding.site.line,
        "kind": finding.site.kind,
        "role": finding.role,
        "resumable": finding.obstacle is None,
        "obstacle": finding.obstacle,
        "evidence": {
            "rule": evidence.rule,
            "code": evidence.text,
            "file": shown(evidence.file),
            "line": evidence.line,
            "through": list(evidence.through),
        },
    }

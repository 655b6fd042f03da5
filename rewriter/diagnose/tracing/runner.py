"""Tracing a script in a process of its own, with the user's files put back afterwards."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rewriter import debug
from rewriter.diagnose import child
from rewriter.diagnose.scratch import scratch_for
from rewriter.errors import DetrainError
from rewriter.launch.config import LaunchConfig
from rewriter.launch.target import Target
from rewriter.workspace.paths import shown
from rewriter.workspace.project import checkpoint_folder, find_root, prepare_checkpoint_folder
from rewriter.workspace.settings import load_settings

LOOPS, TRACE, REPORT = "loops.json", "trace.json", "report.json"
_GRACE_SECONDS = 20
# A compiler would hide the calls, and would take longer than all the rest.
_UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1", "JAX_DISABLE_JIT": "1"}


@dataclass
class Request:
    """The options of `trace`."""

    steps: int = 10
    seconds: float = 300
    calls: list[str] = field(default_factory=list)
    opaque: list[str] = field(default_factory=list)
    ops: bool = False
    seed: int | None = None


@dataclass
class Outcome:
    """What `trace` has to tell the user."""

    summary: str
    has_loops: bool
    failure: str | None
    """How the script failed, if it did. What was seen until then is still reported."""
    functions: list[str]
    """The libraries' functions that seem to hold its loop."""


def trace_script(target: Target, request: Request, tell: Callable[[str], None], output: Path | None = None) -> Outcome:
    assert target.entry
    root = find_root(target.entry)
    seed = load_settings(root, seed=request.seed).seed
    request.seed = 0 if seed == "random" else seed
    folder = checkpoint_folder(root) / "trace"
    output = output or folder / TRACE
    with scratch_for(target, tell) as scratch:
        options = {"script": str(target.entry), "module": target.module, "args": target.args, **asdict(request)}
        command = child.calling("rewriter.diagnose.tracing.worker", str(scratch.folder), json.dumps(options))
        env = {"PYTHONHASHSEED": str(request.seed), **scratch.environment(LaunchConfig(only=os.devnull)), **_UNCOMPILED}
        env |= {"ENABLE_TRACE": "0", "DETRAIN_DISABLE": "1"}
        log = scratch.folder / "output"
        with child.started(command, env, log) as process, debug.suppress(subprocess.TimeoutExpired):
            process.wait(request.seconds + _GRACE_SECONDS)
        reports = child.read_lines(scratch.folder / REPORT)
        if not reports or reports[0]["failure"]:
            for line in log.read_text(errors="replace").splitlines()[-20:]:
                tell(f"  | {line}")
        if not reports:
            raise DetrainError(f"the script {child.how_it_ended(process.returncode)}; it has to run to be traced")
        report = reports[0]
        if report["refusal"]:
            raise DetrainError(report["refusal"])
        scratch.put_back()
        prepare_checkpoint_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        shutil.move(scratch.folder / LOOPS, folder / LOOPS)
        shutil.copyfile(scratch.folder / TRACE, output)
    for name in report["never_found"]:
        tell(f"warning: the script never defined or imported {name}; check the name")
    if report["is_late"]:
        tell(f"warning: stopped after {request.seconds:g} s, before {request.steps} steps; --seconds gives it longer")
    summary = f"{report['summary']}\n\nOpen {shown(output)} at https://ui.perfetto.dev"
    return Outcome(summary, report["has_loops"], report["failure"], report["functions"])

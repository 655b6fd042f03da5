"""The process in which `trace` runs the script. `runner.py` starts it, and reads the report that it leaves."""

import json
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

from rewriter import debug
from rewriter.determinism import pools, seeding
from rewriter.diagnose.tracing.runner import LOOPS, REPORT, TRACE
from rewriter.diagnose.tracing.tracer import Tracer
from rewriter.errors import DetrainError
from rewriter.launch import tracebacks
from rewriter.launch.target import Target
from rewriter.process import Current, Process
from rewriter.script import relaunch
from rewriter.workspace.project import find_root
from rewriter.workspace.settings import Settings

LOOPS_VERSION = 1


def main(folder: str, text: str) -> None:
    options = json.loads(text)
    script, tracer, once = Path(options["script"]), Tracer(steps=options["steps"], ops=options["ops"]), threading.Lock()

    def finish(**outcome: object) -> NoReturn:
        once.acquire()
        try:
            _report(Path(folder), script, tracer, outcome)
        except Exception:
            debug.swallowed()
            traceback.print_exc()
        relaunch.flush()
        os._exit(0)  # The script's threads and exit handlers expect a run that came to its end.

    # Seeded as an instrumented script is, two traces can be compared by their digests.
    process = Process(Settings(), find_root(script), str(script))
    process.child, Current.disabled = True, True
    seeding.install(process, options["seed"])
    pools.install(process)
    timer = threading.Timer(options["seconds"], finish, kwargs={"is_late": True})
    timer.daemon = True
    timer.start()
    try:
        for name in options["calls"]:
            tracer.watch(name)
        for name in options["opaque"]:
            tracer.opaque(name)
        tracer.run_target(Target([], script, options["args"], options["module"]))
    except DetrainError as error:
        finish(refusal=str(error))
    except SystemExit as error:
        finish(failure=f"it exited with status {error.code}")
    except BaseException as error:
        tracebacks.clean(error)
        traceback.print_exception(error, file=sys.stderr)
        finish(failure=" ".join(traceback.format_exception_only(error)[-1].split()))
    finish()


def _report(folder: Path, script: Path, tracer: Tracer, outcome: dict[str, Any]) -> None:
    report = {"refusal": None, "failure": None, "is_late": False, **outcome}
    if not report["refusal"]:
        trace = tracer.conclude()
        trace.save(folder / TRACE)
        loops = [{"file": one.file, "line": one.line, "kind": one.kind, "role": one.role} for one in trace.loops]
        functions = list(dict.fromkeys(one.what for one in trace.functions))
        body = {"version": LOOPS_VERSION, "script": str(script), "loops": loops, "functions": functions}
        (folder / LOOPS).write_text(json.dumps(body, indent=1) + "\n")
        report |= {"summary": trace.summary(), "has_loops": bool(loops), "never_found": trace.never_found}
        report["functions"] = functions
    (folder / REPORT).write_text(json.dumps(report) + "\n")

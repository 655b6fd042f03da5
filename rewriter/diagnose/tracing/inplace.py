"""ENABLE_TRACE=1: an instrumented script hands itself to `trace`, instead of training."""

import os
import sys
from pathlib import Path
from types import FrameType
from typing import NoReturn

from rewriter import messages
from rewriter.diagnose.tracing.runner import Request, trace_script
from rewriter.errors import DetrainError
from rewriter.launch.target import Target


def begin(frame: FrameType) -> NoReturn:
    """`frame` is the script's, which has only just begun. The report goes to standard error."""
    if frame.f_globals.get("__name__") != "__main__" or "__file__" not in frame.f_globals:
        raise DetrainError("ENABLE_TRACE needs a script that Python runs itself; use `detrain-rewrite trace SCRIPT`")
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise DetrainError("ENABLE_TRACE watches one process; start the script with one rank")
    script, spec = Path(os.path.abspath(frame.f_globals["__file__"])), frame.f_globals.get("__spec__")
    module = spec.name.removesuffix(".__main__") if spec and spec.name != "__main__" else None
    messages.say("tracing a few steps instead of training, because ENABLE_TRACE is set")
    outcome = trace_script(Target([], script, sys.argv[1:], module), Request(), messages.say)
    print(outcome.summary, file=sys.stderr)
    if outcome.failure:
        raise DetrainError(f"the script failed while it was traced ({outcome.failure}); mend that first")
    raise SystemExit(0)

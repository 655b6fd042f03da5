"""`harness.train` for a program that makes many short runs: it imports the framework once, and forks for each run.

The program must be started with PYTHONHASHSEED set. A run ends by raising SystemExit through it, as a script would.
"""

import gc
import importlib
import os
import runpy
import signal
import sys
import time

from harness import Outcome, environment


def preload(*modules):
    for module in (*modules, "rewriter.runtime.startup", "rewriter.engine.wrappers"):
        importlib.import_module(module)
    gc.freeze()  # Or each run would spend most of its time collecting the framework at its exit.


def train(folder, *args, every=5, stop_at=None, how="kill", timeout=240, before=None, **env):
    """`before` is called in the new process. A run that outlasts `timeout` is killed."""
    env = environment(DETRAIN_EVERY=f"{every}steps", REPORT_STOP_AT=stop_at, REPORT_STOP_BY=how, **env)
    streams = [folder.with_name(f"{folder.name}.{name}") for name in ("stdout", "stderr")]
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        os.setsid()
        os.chdir(folder)
        for number, path in enumerate(streams, 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
        os.environ.update(env)
        sys.argv, sys.path[:1] = ["train.py", *args], [str(folder), *env["PYTHONPATH"].split(os.pathsep)]
        for module in filter(None, map(sys.modules.get, ("numpy.random", "torch"))):
            module.seed()  # Or runs would agree with no seeding of ours.
        if before:
            before()
        runpy.run_path("train.py", run_name="__main__")
        sys.exit()
    deadline = time.monotonic() + timeout
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and time.monotonic() < deadline:
        time.sleep(0.01)
    os.killpg(pid, signal.SIGKILL)
    return Outcome(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), *(path.read_text() for path in streams))

"""Start the process again from the top: to set the hash seed, or to fall back after a restore has begun."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import NoReturn

from rewriter import debug
from rewriter.script import stack


class Launch:
    """How this process was started, noted before the script can change any of it."""

    def __init__(self, frame: FrameType | None) -> None:
        self.environment, self.folder, self.arguments = dict(os.environ), os.getcwd(), sys.argv[1:]
        self.is_ours = frame is not None and _is_ours(frame)
        """The process runs nothing but the script, so it may be started again."""

    def again(self, **environment: str) -> NoReturn:
        debug.log(f"starting the process again, with {', '.join(environment) or 'no variable'} set")
        end_children()
        flush()
        os.chdir(self.folder)
        command, variables = [sys.executable, *sys.orig_argv[1:]], {**self.environment, **environment}
        if os.name == "posix":
            os.execve(sys.executable, command, variables)
        import subprocess  # On Windows `exec` returns to the shell at once.

        os._exit(subprocess.call(command, env=variables))


def _is_ours(frame: FrameType) -> bool:
    """Under a debugger, a notebook or a test runner the process is theirs, and starting it again would end them."""
    if frame.f_globals.get("__name__") != "__main__" or sys.flags.interactive or sys.argv[0] in ("", "-", "-c"):
        return False
    for caller in stack.frames(frame):
        module = caller.f_globals.get("__spec__")
        is_script = caller.f_globals is frame.f_globals  # `run` enters the script from within its own namespace.
        if not is_script and getattr(module, "name", "").partition(".")[0] not in ("runpy", "rewriter"):
            debug.log(f"the process cannot be started again, because {stack.module_of(caller)} runs the script")
            return False
    return bool(sys.executable)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with debug.suppress(Exception):
            stream.flush()


def end_children() -> None:
    """Kill the daemon processes, as a normal exit would. A loader's workers would linger for seconds."""
    multiprocessing = sys.modules.get("multiprocessing")
    children = [child for child in multiprocessing.active_children() if child.daemon] if multiprocessing else []
    if children and os.name == "posix":
        import signal

        with debug.suppress(ValueError):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A loader would raise at the news.
    for child in children:
        child.kill()
    for child in children:
        child.join(1)

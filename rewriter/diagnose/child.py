"""A process that we start and watch, and that takes its own children with it when we are done."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rewriter import debug
from rewriter.errors import DetrainError


def calling(module: str, *arguments: str) -> list[str]:
    """Return the command that calls `main(*arguments)` in one of our modules, past the working folder's files."""
    code = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-c", code, *arguments]


@contextlib.contextmanager
def started(command: Sequence[str], env: Mapping[str, str], output: Path) -> Iterator["subprocess.Popen[bytes]"]:
    with output.open("ab") as log:
        try:
            process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except FileNotFoundError:
            raise DetrainError(f"there is no program {command[0]!r}; check the command after `--`") from None
    try:
        yield process
    finally:
        if not kill_group(process.pid):
            process.kill()
        process.wait()


def kill_group(leader: int) -> bool:
    if hasattr(os, "killpg"):
        with debug.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
            return True
    return False


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Let SIGTERM and a closed terminal unwind the stack as Ctrl-C does, so that what we began is cleared away."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def how_it_ended(status: int) -> str:
    if status < 0:
        with debug.suppress(ValueError):
            return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def last_line(output: Path) -> str:
    with output.open("rb") as log:
        log.seek(max(0, output.stat().st_size - 4096))
        lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    return lines[-1][:300] if lines else ""


def read_lines(path: Path) -> list[Any]:
    """Read what a child has written so far, as one JSON value to a line."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except FileNotFoundError:
        debug.swallowed()
        return []

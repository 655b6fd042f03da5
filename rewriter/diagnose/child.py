"""A process that we start and watch, and that takes its own children with it when we are done."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from rewriter import debug
from rewriter.errors import DetrainError

PLAINLY = {
    **dict.fromkeys(
        ("DETRAIN_DISABLE", "ENABLE_TRACE", "DETRAIN_STRICT", "DETRAIN_TENSORBOARD", "DETRAIN_PROFILE"), "0"
    ),
    "DETRAIN_RESUME": "auto",
}
"""Whatever the user has set, a script with these variables is seeded and resumed in the ordinary way, and no more."""


def calling(module: str, *arguments: str) -> list[str]:
    """Return the command that calls `main(*arguments)` in one of our modules, past the working folder's files."""
    code = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-c", code, *arguments]


@contextlib.contextmanager
def started(
    command: Sequence[str],
    env: Mapping[str, str],
    output: Path | None,
    errors: Path | None = None,
    folder: Path | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Both of its streams go to `output`, unless `errors` is given. With no `output` it has ours, and our input."""
    with contextlib.ExitStack() as files:
        out, err = (files.enter_context(path.open("ab")) if path else None for path in (output, errors))
        stdin = subprocess.DEVNULL if output else None
        try:
            process = subprocess.Popen(
                command, env=env, cwd=folder, stdin=stdin, stdout=out, stderr=err or out, start_new_session=True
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


def kill_rank(pid: int) -> None:
    """A launcher may have given each rank a process group of its own."""
    if hasattr(os, "getpgid"):
        with debug.suppress(ProcessLookupError):
            if os.getpgid(pid) != pid or not kill_group(pid):
                os.kill(pid, signal.SIGKILL)


def is_awaited(parent: int, folder: Path) -> bool:
    """Tell, in the child, whether the command that started it is still there, and its scratch folder too."""
    try:
        if os.name == "posix":
            os.kill(parent, 0)
    except ProcessLookupError:
        debug.swallowed()
        return False
    return folder.exists()


def wait_for_kill(parent: int, folder: Path) -> NoReturn:
    """Wait, in the child. Nothing of the script's may run on: neither a `finally` nor an exit handler."""
    while is_awaited(parent, folder):
        time.sleep(0.1)
    os._exit(1)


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


def read_new_lines(path: Path, offsets: dict[Path, int]) -> list[Any]:
    """Like `read_lines`, but only those since the last call with these `offsets`."""
    with path.open("rb") as file:
        file.seek(offsets.get(path, 0))
        *lines, rest = file.read().split(b"\n")
        offsets[path] = file.tell() - len(rest)
    return [json.loads(line) for line in lines]


def read_lines(path: Path) -> list[Any]:
    """Read what a child has written so far, as one JSON value to a line."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except FileNotFoundError:
        debug.swallowed()
        return []

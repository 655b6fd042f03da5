"""DETRAIN_DEBUG: write our decisions, and the errors that we go on after, to standard error.

The topic of a line is the part of `rewriter` that it comes from, such as `engine` or `outputs`. The topic `errors`
selects the swallowed errors of every part. `logging` is not used, because scripts reconfigure and disable it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from _thread import get_ident
from os import getpid, write  # The originals, which a run patches later.
from types import FrameType, TracebackType

from rewriter import credentials

VARIABLE = "DETRAIN_DEBUG"
TOPICS = (
    "adapters", "cli", "cpython", "determinism", "diagnose", "distributed", "engine", "identity", "launch", "notebook",
    "outputs", "patching", "process", "record", "runtime", "script", "source", "state", "store", "workspace", "errors",
    "all",
)  # fmt: skip
_TOPIC_OF = {"plugin": "adapters", "messages": "process"}
_ON, _OFF = {"1", "true", "yes", "on"}, {"0", "false", "no", "off"}
_LONGEST_LINE = 2000

enabled = False
"""Test this first where building a message would slow a hot path."""

_asked: set[str] = set()
_writing: set[int] = set()
"""The threads that are making a line. An error's `__str__` is the script's code, and may lead back here."""


def configure() -> None:
    """Read the variable. This is done on import, and again for each run, since a notebook may set it in between."""
    global enabled, _asked
    words = os.environ.get(VARIABLE, "").lower().replace(",", " ").split()
    before, _asked = _asked, {"all" if word in _ON else word for word in words} - _OFF
    enabled = not _asked.isdisjoint(TOPICS)
    if unknown := sorted(_asked - before - set(TOPICS)):
        with contextlib.suppress(Exception):
            _emit(f"{VARIABLE} has no topic {', '.join(map(repr, unknown))}; the topics are {', '.join(TOPICS)}")


def log(text: str) -> None:
    """Record a decision: what was chosen, and why."""
    if enabled:
        _record(sys._getframe(1), text)


def swallowed() -> None:
    """Record the error that is being handled. Call it in every `except` block that neither raises nor reports."""
    if enabled:
        _record(sys._getframe(1), sys.exc_info()[1])


class suppress(contextlib.suppress):
    """`contextlib.suppress` that records what it swallows."""

    def __exit__(
        self, cls: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        is_swallowed = cls is not None and bool(super().__exit__(cls, error, traceback))
        if is_swallowed and enabled:
            _record(sys._getframe(1), error)
        return is_swallowed


def _record(frame: FrameType, what: str | BaseException | None) -> None:
    thread = get_ident()
    if thread in _writing:
        return
    try:
        _writing.add(thread)
        module = str(getattr(frame.f_globals.get("__spec__"), "name", None) or frame.f_globals.get("__name__"))
        part = module.split(".")[1] if module.startswith("rewriter.") else "adapters"  # Another package's plug-in.
        topic = _TOPIC_OF.get(part, part)
        if topic in _asked or "all" in _asked or ("errors" in _asked and not isinstance(what, str)):
            text = what if isinstance(what, str) else _describe(what)
            _emit(f"debug [{topic}] {getpid()} {module}:{frame.f_lineno}: {text}")
    except Exception:  # A closed stream, or no stack left. Asking for detail must not change what the script does.
        pass
    finally:
        _writing.discard(thread)


def _describe(error: BaseException | None) -> str:
    with contextlib.suppress(Exception):  # The script's own exception may have a broken `__str__`.
        return f"swallowed {type(error).__name__}: {error}"
    return f"swallowed {type(error).__name__}"


def _emit(text: str) -> None:
    # Past `os.environ`'s methods, which are watched for what the script reads.
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in dict(vars(os.environ)["_data"]).items()}
    text = credentials.without_secrets(text, sys.argv, environment)
    text = text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..."
    line = f"detrain: {''.join(each if each.isprintable() else repr(each)[1:-1] for each in text)}\n"
    if type(sys.stderr).__module__.startswith("ipykernel."):  # The descriptor may lead to the kernel's terminal.
        sys.stderr.write(line)
    else:  # Past Python's buffer and its lock, since a signal handler or a forked child may get here.
        write(2, line.encode())


configure()

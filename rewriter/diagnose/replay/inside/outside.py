"""Keep a replay from writing to what is no file: trackers, and servers of any kind."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from rewriter.diagnose.replay.task import Line
from rewriter.process import Process

# By their makers' own switches. Adapters add to this where a script can overrule one, by `Host.is_replay`.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_READING = ("GET", "HEAD", "OPTIONS")


def keep_apart(process: Process, line: Line) -> None:
    for name, value in _TRACKERS_OFF.items():
        process.patcher.setitem(os.environ, name, value)
    if not line.task.allows_requests:
        _Requests(process, line).install()


class _Requests:
    """Stops the replay before an HTTP request that may write, such as the upload of an old model over a new one."""

    def __init__(self, process: Process, line: Line) -> None:
        self._process, self._line = process, line

    def install(self) -> None:
        def guard(module: str, cls: str, method: str, parts: Callable[..., tuple[Any, Any]]) -> None:
            def send(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                self._check(*parts(*args, **kwargs))
                return original(*args, **kwargs)

            def wrap(found: ModuleType) -> None:
                self._process.patcher.wrap(getattr(found, cls), method, send)

            self._process.on_import(module, wrap)

        # `urllib`, `requests` and `botocore` all go through the first.
        guard("http.client", "HTTPConnection", "putrequest", lambda self, method, *_, **__: (method, self.host))
        guard(
            "aiohttp", "ClientSession", "_request", lambda _, method, url, **__: (method, urlsplit(str(url)).hostname)
        )
        for cls in ("Client", "AsyncClient"):
            guard("httpx", cls, "send", lambda _, request, **__: (request.method, request.url.host))

    def _check(self, method: str, host: str) -> None:
        if method.upper() in _READING:
            return
        text = f"the script sends a {method.upper()} request to {host}, which may change something there"
        if threading.current_thread() is threading.main_thread():
            self._line.halt("error", text=f"{text}; leave it out for the replay, or pass --allow-requests")
        self._line.report("say", text=f"note: {text}, from a thread; it was refused")
        raise PermissionError(errno.EACCES, "a replay sends no request that may write")

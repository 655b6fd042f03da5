"""The storage interface: a few operations on the objects below one URL, carried out by `worker.py`."""

from __future__ import annotations

import importlib.util
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rewriter import credentials, debug, messages
from rewriter.errors import DetrainError
from rewriter.store import disk

T = TypeVar("T")
Version = dict[str, str | None]
"""What a conditional write must name, to replace an object."""

_INSTALL = 'install it with `pip install "detrain-rewrite[cloud]"`'
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired", "RequestExpired")
_UNKNOWN_KEY = ("InvalidToken", "InvalidAuthenticationInfo")
_PASSING_STATUSES = (408, 409, 429)


class BucketError(DetrainError):
    """A request was refused, and trying again will not help until somebody acts."""


class Unavailable(BucketError):
    """A request failed in a way that may pass."""


class Denied(BucketError):
    """The credentials are missing, expired or not allowed to do this."""


class Missing(BucketError):
    """There is no such object, or no such local file."""


class Conflict(BucketError):
    """The condition of a write did not hold."""


class Stored(NamedTuple):
    data: bytes
    version: Version
    time: float


class Listed(NamedTuple):
    key: str
    size: int
    time: float


class Transfer(NamedTuple):
    key: str
    path: Path
    size: int


class Bucket:
    """Any thread may call it. `timeout` is for one small request, and `patience` for `patiently`, both in seconds."""

    def __init__(self, url: str, *, timeout: float, patience: float) -> None:
        if importlib.util.find_spec("obstore") is None:
            raise DetrainError(f"{url} needs the extra `cloud`", _INSTALL)
        self.url, self.patience = url, patience
        self._command = [sys.executable, str(Path(__file__).with_name("worker.py")), url, str(timeout)]
        # As they are now: the script may set other credentials for its data.
        self._environment = {name: value for name, value in os.environ.items() if "DETRAIN" not in name}
        self._clock_offset = 0.0
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[bytes] | None = None
        self._reader: threading.Thread | None = None
        self._is_closed = False
        self._waiting: dict[int, Future[Any]] = {}

    def now(self) -> float:
        """Return the time by the bucket's clock, once `probe` has read that; else by this machine's."""
        return time.time() + self._clock_offset

    def get(self, key: str) -> Stored | None:
        return self.get_all([key])[0]

    def get_all(self, keys: Iterable[str]) -> list[Stored | None]:
        found = self._each("get", [[key] for key in keys])
        return [None if isinstance(each, Missing) else Stored(each[0].encode("latin-1"), *each[1:]) for each in found]

    def put(self, key: str, data: bytes) -> None:
        self._call("put", key, data.decode("latin-1"), "overwrite")

    def swap(self, key: str, data: bytes, version: Version | None) -> Version:
        """Replace that version of an object, or with None create it. Raises `Conflict` if somebody was quicker."""
        return dict(self._call("put", key, data.decode("latin-1"), version or "create"))

    def delete(self, keys: Iterable[str]) -> None:
        keys = sorted(keys)
        # Only S3 goes on past a key that is not there.
        batches = [keys] if keys and self.url.startswith("s3:") else [[key] for key in keys]
        self._each("delete", [[batch] for batch in batches])

    def objects(self, prefix: str) -> list[Listed]:
        return [Listed(*each) for each in self._call("objects", prefix)]

    def folders(self, prefix: str) -> list[str]:
        return list(self._call("folders", prefix))

    def upload(self, transfers: Sequence[Transfer], done: Callable[[Transfer], None]) -> None:
        """Call `done` for each that arrives, also when others fail. A file that has gone is passed over."""
        requests = [[key, str(path), size] for key, path, size in transfers]
        self._each("upload", requests, lambda index: done(transfers[index]))

    def download(self, transfers: Sequence[Transfer], done: Callable[[Transfer], None]) -> None:
        """Likewise, into files that exist already."""
        requests = [[key, str(path), size] for key, path, size in transfers]
        self._each("download", requests, lambda index: done(transfers[index]))

    def abort_uploads(self, prefix: str, *, really: bool) -> int:
        return int(self._call("abort_uploads", prefix, really))

    def probe(self) -> None:
        """Raise unless we may write, read and delete, and the server heeds conditions. Read its clock on the way."""
        key = f"notices/probe-{disk.token()}"
        self.put(key, b"probe")
        try:
            if stored := self.get(key):
                self._clock_offset = stored.time - time.time()
            for version in (None, {"e_tag": '"0"', "version": "1"}):
                with debug.suppress(Conflict):
                    self._call("put", key, "probe", version or "create")
                    raise BucketError(
                        f"the server of {self.url} ignores conditional writes, which keep two machines off one run",
                        "upgrade it, or use another",
                    )
        finally:
            self.delete([key])

    def patiently(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until the bucket answers, or has failed to for `patience` seconds."""
        deadline, pause = None, 0.2
        while True:
            try:
                return attempt()
            except Unavailable as error:
                debug.swallowed()
                if deadline is None and self.patience:
                    messages.say(f"{error}; waiting up to {self.patience:.0f} s")
                deadline = deadline or time.monotonic() + self.patience
                if time.monotonic() >= deadline:
                    raise Unavailable(str(error), "try again later, or allow more seconds by DETRAIN_WAIT") from None
            time.sleep(pause)
            pause = min(2 * pause, 5.0)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._worker:
                self._worker.kill()
        if self._reader:
            self._reader.join()

    def forget(self) -> None:
        """In a forked child, whose copy of the pipe would keep the worker of a dead parent alive."""
        worker, self._worker, self._reader = self._worker, None, None
        self._lock, self._waiting, self._is_closed = threading.Lock(), {}, True
        if worker and worker.stdin and worker.stdout:
            worker.returncode = 0
            worker.stdin.close()
            worker.stdout.close()

    def _call(self, request: str, *arguments: Any) -> Any:
        [answer] = self._each(request, [list(arguments)])
        if isinstance(answer, Missing):
            raise BucketError(f"the bucket of {self.url} does not exist", "create it, or mend CKPT_DIR")
        return answer

    def _each(self, request: str, calls: list[list[Any]], done: Callable[[int], None] | None = None) -> list[Any]:
        """Make the calls at once. `Missing` is an answer; any other error is raised when all have ended."""
        futures = [self._send(request, arguments) for arguments in calls]
        answers = []
        for index, future in enumerate(futures):
            answers.append(future.result())
            if done and not isinstance(answers[-1], BucketError):
                done(index)
        for answer in answers:
            if isinstance(answer, BucketError) and not isinstance(answer, Missing):
                debug.log(f"{request} failed: {answer}")
                if isinstance(answer, Denied):
                    self._send("forget_credentials", []).result()
                raise answer
        return answers

    def _send(self, request: str, arguments: list[Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            worker, number = self._worker or self._start(), next(self._numbers)
            self._waiting[number] = future
            assert worker.stdin
            with debug.suppress(OSError):  # The worker has died, and its reader is about to answer for it.
                disk.write_all(worker.stdin.fileno(), json.dumps([number, request, arguments]).encode() + b"\n")
        return future

    def _start(self) -> subprocess.Popen[bytes]:
        if self._is_closed:
            raise BucketError(f"{self.url} has been closed")
        try:
            worker = subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environment,
                start_new_session=True,
            )
            self._reader = threading.Thread(target=self._read, args=(worker,), name="detrain-bucket", daemon=True)
            self._reader.start()
        except (OSError, RuntimeError) as error:
            raise Unavailable(f"the process that talks to {self.url} cannot be started ({error})") from None
        debug.log(f"process {worker.pid} talks to {self.url}")
        self._worker = worker
        return worker

    def _read(self, worker: subprocess.Popen[bytes]) -> None:
        assert worker.stdin and worker.stdout
        unread = b""
        while data := os.read(worker.stdout.fileno(), 1 << 20):
            *lines, unread = (unread + data).split(b"\n")
            for number, value, failure in map(json.loads, lines):
                self._waiting.pop(number).set_result(self._error(failure) if failure else value)
        with self._lock:
            orphans, self._waiting, self._worker = self._waiting, {}, None
            worker.stdin.close()
            worker.stdout.close()
        worker.wait()
        for future in orphans.values():
            future.set_result(Unavailable(f"the process that talks to {self.url} has ended"))

    def _error(self, failure: dict[str, Any]) -> BucketError:
        name, status, code = failure["class"], failure["status"], failure["code"]
        detail = f"{status} {code or ''}".strip() if status else self._without_secrets(failure["text"])
        if name in ("AlreadyExistsError", "PreconditionError"):
            return Conflict(f"another process has changed {self.url}")
        if code in ("NoSuchBucket", "ContainerNotFound"):
            return BucketError(f"the bucket of {self.url} does not exist", "create it, or mend CKPT_DIR")
        if name == "FileNotFoundError":
            return Missing(detail)
        if code in _EXPIRED:
            return Denied(f"the credentials for {self.url} have expired ({detail})", "renew them")
        if status in (401, 403) or code in _UNKNOWN_KEY:
            return Denied(
                f"{self.url} refused the credentials ({detail})", "check that they are current and may use it"
            )
        if name == "ModuleNotFoundError":
            return BucketError(f"{self.url} needs the extra `cloud` ({detail})", _INSTALL)
        if status and status < 500 and status not in _PASSING_STATUSES and code != "RequestTimeout":
            return BucketError(f"{self.url} refused a request ({detail})", "check the bucket's region and endpoint")
        if status or name == "GenericError":
            return Unavailable(f"{self.url} is not available ({detail})")
        if name == "OSError":
            return BucketError(f"a local copy of {self.url} failed ({detail})", "free some space, or set DETRAIN_SPOOL")
        return Denied(f"{self.url} cannot be opened ({detail})", "check that cloud's credentials and variables")

    def _without_secrets(self, text: str) -> str:
        return credentials.without_secrets(text, [], self._environment)[:300]

"""The program that talks to the cloud for `client.Bucket`, with one JSON line for each request and each answer.

It is a process of its own because obstore hangs in a forked child once the parent has used it, and because botocore
draws from Python's global RNG. It is run by its path, and imports nothing of the package.
"""

from __future__ import annotations

import json
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

_CHUNK = 16 << 20
_STREAMS = 8
_MOST_PARTS = 9000  # S3 takes 10,000.
_TRANSFER_SECONDS = 300
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
# The names that Azure's own tools read, and the fields of its connection strings, as obstore spells them.
_AZURE_VARIABLES = {"AZURE_STORAGE_ACCOUNT": "account_name", "AZURE_STORAGE_KEY": "account_key"}
_AZURE_FIELDS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


class Cloud:
    """Each public method is a request. Keys are relative to the URL, and small contents are Latin-1 text."""

    def __init__(self, url: str, timeout: float) -> None:
        self._scheme, _, rest = url.partition("://")
        self._name, _, self._prefix = rest.partition("/")
        self._timeout = timeout
        self._stores: dict[bool, Any] = {}
        self._lock = threading.Lock()

    def get(self, key: str) -> tuple[str, dict[str, Any], float]:
        result = self._store().get(key)
        meta = result.meta
        version = {"e_tag": meta["e_tag"], "version": meta["version"]}
        return bytes(result.bytes()).decode("latin-1"), version, meta["last_modified"].timestamp()

    def put(self, key: str, text: str, mode: Any) -> Any:
        if isinstance(mode, dict):
            mode = {name: value for name, value in mode.items() if value is not None}
        return self._store().put(key, text.encode("latin-1"), mode=mode, use_multipart=False)

    def delete(self, keys: list[str]) -> None:
        self._store().delete(keys)

    def objects(self, prefix: str) -> list[tuple[str, int, float]]:
        found = self._store().list(prefix).collect()
        return [(each["path"], each["size"], each["last_modified"].timestamp()) for each in found]

    def folders(self, prefix: str) -> list[str]:
        return [each.rpartition("/")[2] for each in self._store().list_with_delimiter(prefix)["common_prefixes"]]

    def upload(self, key: str, path: str, size: int) -> None:
        os.stat(path)  # So that a file which has gone is not taken for a bucket which has.
        chunk = max(_CHUNK, size // _MOST_PARTS)
        self._store(bulk=True).put(key, Path(path), chunk_size=chunk, max_concurrency=_STREAMS)

    def download(self, key: str, path: str, size: int) -> None:
        store = self._store(bulk=True)

        def fetch(start: int) -> None:
            data = store.get_range(key, start=start, end=min(start + _CHUNK, size))
            with open(path, "r+b") as file:
                file.seek(start)
                file.write(data)

        if size <= _CHUNK:
            Path(path).write_bytes(store.get(key).bytes())
        else:
            with ThreadPoolExecutor(_STREAMS) as pool:
                list(pool.map(fetch, range(0, size, _CHUNK)))

    def abort_uploads(self, prefix: str, really: bool) -> int:
        """Count, and end, the multipart uploads that were never completed. obstore has no call for it."""
        if self._scheme != "s3":
            return 0
        client, count = _aws_session().create_client("s3", region_name=_aws_region()), 0
        where = {"Bucket": self._name, "Prefix": f"{self._prefix}/{prefix}/".lstrip("/")}
        for page in client.get_paginator("list_multipart_uploads").paginate(**where):
            for upload in page.get("Uploads", ()):
                count += 1
                if really:
                    client.abort_multipart_upload(Bucket=self._name, Key=upload["Key"], UploadId=upload["UploadId"])
        return count

    def forget_credentials(self) -> None:
        """Have them read again: somebody may have logged in anew."""
        self._stores.clear()

    def _store(self, *, bulk: bool = False) -> Any:
        from obstore import store

        with self._lock:
            if (found := self._stores.get(bulk)) is None:
                seconds = timedelta(seconds=_TRANSFER_SECONDS if bulk else self._timeout)
                classes: dict[str, Any] = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}
                found = self._stores[bulk] = classes[self._scheme](
                    self._name,
                    prefix=self._prefix or None,
                    # The clouds' own endpoints are HTTPS. Plain HTTP happens only where the user names such a one.
                    client_options={"allow_http": True, "timeout": seconds},
                    retry_config={
                        "max_retries": 10 if bulk else 5,
                        "retry_timeout": timedelta(seconds=60 if bulk else self._timeout),
                        "backoff": {
                            "init_backoff": timedelta(seconds=0.1),
                            "max_backoff": timedelta(seconds=self._timeout / 4),
                            "base": 2,
                        },
                    },
                    **(_aws_options() if self._scheme == "s3" else _azure_options() if self._scheme == "az" else {}),
                )
            return found


def _aws_session() -> Any:
    import botocore.session

    return botocore.session.get_session()


def _aws_region() -> str | None:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")


def _aws_options() -> dict[str, Any]:
    """obstore reads only variables. Profiles, SSO and the files in ~/.aws come through botocore, which is slow."""
    if os.environ.get("AWS_ACCESS_KEY_ID") and _aws_region():
        return {}
    session = _aws_session()
    source = session.get_credentials()
    if source is None:
        raise PermissionError("no AWS credentials were found")

    def credentials() -> dict[str, Any]:
        now = source.get_frozen_credentials()
        soon = datetime.now(timezone.utc) + timedelta(minutes=10)
        return {
            "access_key_id": now.access_key,
            "secret_access_key": now.secret_key,
            "token": now.token,
            "expires_at": soon,
        }

    profile, options = session.get_scoped_config(), {"credential_provider": credentials}
    if profile.get("region") and not _aws_region():
        options["region"] = profile["region"]
    if profile.get("endpoint_url") and not any(name.startswith("AWS_ENDPOINT") for name in os.environ):
        options["endpoint"] = profile["endpoint_url"]
    return options


def _azure_options() -> dict[str, Any]:
    fields = dict(each.partition("=")[::2] for each in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    options = {ours: os.environ[name] for name, ours in _AZURE_VARIABLES.items() if os.environ.get(name)}
    return options | {ours: fields[name] for name, ours in _AZURE_FIELDS.items() if name in fields}


def _describe(error: BaseException) -> dict[str, Any]:
    """obstore gives the server's status and code only inside its text. The rest of a reply may repeat a credential."""
    text = str(error)
    status, code = _STATUS.search(text), _CODE.search(text)
    found = {"status": status and int(status[1]), "code": code and code[1]}
    if isinstance(reply := getattr(error, "response", None), dict):  # botocore's.
        found = {"status": reply["ResponseMetadata"].get("HTTPStatusCode"), "code": reply["Error"].get("Code")}
    first_line = "" if found["status"] else re.sub(r"\?\S+", "", text.partition("\n")[0].rpartition(" - ")[2])
    return {"class": type(error).__name__, "text": first_line, **found}


def main() -> None:
    # A scheduler signals every process of the job, and the last upload comes after that.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    answers, lock = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)  # A credential helper may print.
    cloud = Cloud(sys.argv[1], float(sys.argv[2]))

    def serve(number: int, request: str, arguments: list[Any]) -> None:
        try:
            answer = [number, getattr(cloud, request)(*arguments), None]
        except BaseException as error:  # A panic in obstore is no `Exception`.
            answer = [number, None, _describe(error)]
        with lock:
            print(json.dumps(answer), file=answers, flush=True)

    # Renewing the lease never queues behind a transfer, and only a few large files are in memory at once.
    others, small, large = ThreadPoolExecutor(16), ThreadPoolExecutor(16), ThreadPoolExecutor(2)
    for line in sys.stdin:
        number, request, arguments = json.loads(line)
        pool = others if request not in ("upload", "download") else large if arguments[2] > _CHUNK else small
        pool.submit(serve, number, request, arguments)
    os._exit(0)  # The parent has gone, or is done.


if __name__ == "__main__":
    main()

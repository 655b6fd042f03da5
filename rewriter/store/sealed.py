"""JSON files that carry their format's version and a checksum of their own bytes."""

import json
import re
from pathlib import Path
from typing import Any

import xxhash

from rewriter import debug
from rewriter.store.problems import Damaged, NewerFormat

FORMAT = 2

# Every version of the format starts like this, so that an old release can tell a newer file from a broken one.
_OPENING = re.compile(rb'\{"format": (\d{1,9}), "checksum": "([0-9a-f]{32})",')


def digest(data: bytes | memoryview) -> str:
    # Before xxhash 4 only `update` lets other threads run, and training must go on meanwhile.
    hasher = xxhash.xxh3_128()
    hasher.update(data)
    return hasher.hexdigest()


def seal(body: dict[str, Any], *, indent: int | None = None) -> bytes:
    """Return the file's bytes. `body` must not be empty."""
    rest = json.dumps(body, indent=indent, separators=(",", ": " if indent else ":")).encode()[1:] + b"\n"
    return b'{"format": %d, "checksum": "%s",' % (FORMAT, _checksum(FORMAT, rest)) + rest


def unseal(data: bytes, path: Path) -> dict[str, Any]:
    """Return what was sealed, or raise `Damaged` or `NewerFormat`."""
    opening = _OPENING.match(data)
    rest = data[opening.end() :] if opening else b""
    sealed_as = next((each for each in range(FORMAT, 0, -1) if opening and opening[2] == _checksum(each, rest)), None)
    if opening and sealed_as:
        # The checksum covers the version, so here any other number is a flipped bit and not a later release.
        if opening[1] == b"%d" % sealed_as:
            return loose(b"{" + rest)
    else:
        version = loose(data).get("format")
        if isinstance(version, int) and version > FORMAT:
            raise NewerFormat(
                f"{path} is in checkpoint format {version}, and this release reads up to format {FORMAT}; "
                "upgrade detrain-rewrite to use it"
            )
    raise Damaged(f"{path} does not match its checksum")


def loose(data: bytes) -> dict[str, Any]:
    """Parse without checking anything; empty if this is no JSON object."""
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        debug.swallowed()
        return {}
    return body if isinstance(body, dict) else {}


def _checksum(version: int, rest: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(rest, seed=version).encode()

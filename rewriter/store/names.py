"""The names of the files in a run's folder. In `checkpoints`, a file with any other name is not ours."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from rewriter import debug
from rewriter.store import disk

RUNS = "runs"
RUN = re.compile(r"\d{8}-\d{6}-.+")
# Without its record no checkpoint of a run can be found, so there are two copies.
RECORD_NAMES = ("run.json", "run.spare.json")
JOURNAL = "journal"
# What the script itself put in the run's folder. `prune` removes these only when they are asked for by name.
USERS_FOLDERS = ("logs", "models")
FOLDER = "checkpoints"

Kind = Literal["json", "pending", "aside", "safetensors"]
_NAME = re.compile(r"(\d{8,})\.rank(\d+)\.(?:(json|pending|aside)|[0-9a-f]{12}\.safetensors)")


class Entry(NamedTuple):
    """A manifest (committed, being written, or set aside) or a data file."""

    number: int
    rank: int
    kind: Kind
    name: str


def manifest(number: int, rank: int, kind: Kind = "json") -> str:
    return f"{number:08d}.rank{rank}.{kind}"


def new_data_file(number: int, rank: int) -> str:
    return f"{number:08d}.rank{rank}.{disk.token()}.safetensors"


def parse(name: str) -> Entry | None:
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    kind: Kind = match[3] or "safetensors"  # type: ignore[assignment]
    return Entry(int(match[1]), int(match[2]), kind, name)


def scan(folder: Path) -> list[Entry]:
    """Return our files in the folder, oldest checkpoint first."""
    try:
        found = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        debug.swallowed()
        return []
    return sorted(entry for entry in map(parse, found) if entry)
